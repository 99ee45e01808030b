"""One folder for each architecture. The rest of the engine sees only the interfaces beside them."""
