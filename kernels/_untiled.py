"""The launcher of the untiled matmul in _untiled.cu."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._thread_shapes import BLOCK_EDGE


def untiled_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """a @ b. A transposed b is copied first, so that neighbouring threads read neighbours."""
    (m, k), n = a.shape, b.shape[1]
    c, blocks = a.new_empty(m, n), -(-m // BLOCK_EDGE) * -(-n // BLOCK_EDGE)
    name = f"untiled_kernel<{_nvrtc.TYPES[a.dtype]}>"
    operands = a.contiguous(), b.contiguous()
    _nvrtc.launch("_untiled.cu", name, blocks, BLOCK_EDGE**2, *operands, c, m, n, k)
    return c
