"""The Python API. Import its names from `perfcore`, where they are stable."""
