"""Users' own experiments, from the files that `--plugin` names. Only child processes run them."""
