"""Sizes that the thread-level kernels are built around.

Free of torch: the cost models read the same ones that the launchers do.
"""

WARP = 32
THREADS = 256  # in a block

VECTOR_BYTES = 16  # what a thread of the re-reading kernel loads at once
KEPT_EVERY = 251  # of so many of its blocks, one writes its sums
LOADS_IN_FLIGHT = 8  # of one thread, there and in the strided kernel

NODE_BYTES = 128  # one link of a pointer chain for each cache line
SHARED_BYTES = 32 * 1024  # the longest chain in shared memory

BLOCK_EDGE = 16  # the tiled matmul's threads form a square
PATHS = 32  # that the branching kernel has
