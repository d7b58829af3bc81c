"""The kernels of each operation, with their FLOPs and bytes."""
