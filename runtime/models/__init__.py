"""One module or package for each architecture."""
