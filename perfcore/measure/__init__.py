"""Checking, timing and profiling. Runs only inside worker processes."""
