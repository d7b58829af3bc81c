"""Following a variant without data, for its source, its compiled kernels and a script."""
