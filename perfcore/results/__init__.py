"""Measurements and where they are kept: the store, run files and recordings."""
