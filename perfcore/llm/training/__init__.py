"""Training: the memory and time of one step, and the cost of a whole run."""
