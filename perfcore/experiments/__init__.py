"""One declaration per experiment: parameters, variants, cost and explanation."""
