"""Experiments that the shared view draws from their declarations, one effect each."""
