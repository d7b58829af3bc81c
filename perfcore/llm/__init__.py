"""Language models: from a config to layers, and from layers to kernels."""
