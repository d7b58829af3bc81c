"""Pages of several experiments, and the pictures that some of those add to the shared view."""
