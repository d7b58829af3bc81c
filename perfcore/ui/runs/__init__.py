"""The Runs page: the list of runs, uploads, and the comparison of two."""
