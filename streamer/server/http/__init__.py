"""Reads request bodies and writes responses, in bounded memory and without hogging the GIL."""
