"""The `perfcore` command: thin wrappers over the calls that pages make."""
