"""What an engine keeps on disk: saved contexts, the prefix cache, and the list of hot experts."""
