"""The command line, the server, benchmarks and model files."""
