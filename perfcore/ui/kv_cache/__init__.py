"""The KV cache page: a small decoder that is timed, or the cache of any model."""
