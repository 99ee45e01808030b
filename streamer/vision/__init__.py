"""From an image file to the rows that stand for it in a prompt."""
