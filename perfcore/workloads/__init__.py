"""The torch side of each experiment: inputs, the call per variant and the reference."""
