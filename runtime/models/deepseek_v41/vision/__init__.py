"""V4.1's image encoder: its file, and its forward pass."""
