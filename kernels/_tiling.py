"""The launcher of the register-tiled matmul in _tiling.cu."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._thread_shapes import BLOCK_EDGE


def tiled_matmul(a: torch.Tensor, b: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """a @ b for contiguous square matrices of under 2³¹ elements."""
    c, size = torch.empty_like(a), len(a)
    blocks = -(-size // (BLOCK_EDGE * rows)) * -(-size // (BLOCK_EDGE * cols))
    name = f"tiled_kernel<{_nvrtc.TYPES[a.dtype]}, {rows}, {cols}>"
    _nvrtc.launch("_tiling.cu", name, blocks, BLOCK_EDGE**2, a, b, c, size)
    return c
