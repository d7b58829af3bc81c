"""The launcher of the branching kernel in _branching.cu."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._thread_shapes import THREADS


def branch(x: torch.Tensor, branches: int, together: int, steps: int) -> torch.Tensor:
    """`steps` times x ← x · (1 − (path + 1)/256) + 1, where path = index // together % branches."""
    y, blocks = torch.empty_like(x), -(-len(x) // THREADS)
    numbers = len(x), branches, together, steps
    _nvrtc.launch("_branching.cu", "branching_kernel", blocks, THREADS, x, y, *numbers)
    return y
