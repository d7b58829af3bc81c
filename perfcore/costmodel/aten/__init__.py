"""The FLOPs and least traffic of torch operators, from the arguments that a profile records."""
