"""Known ways to lose time, each with its evidence in the trace and an estimate of the gain."""
