"""Each architecture's prompt and output format."""
