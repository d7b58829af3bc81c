"""The launcher of the CUDA C++ GeLU in gelu.cu."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._launch import aligned, launching

_THREADS = 128
_BYTES_PER_THREAD = 16


def gelu_cuda(x: torch.Tensor) -> torch.Tensor:
    """`F.gelu(x, approximate="tanh")` for fp32, fp16 or bf16 of any shape."""
    if not x.is_cuda:
        raise ValueError(f"gelu_cuda needs a CUDA tensor, got {x.device}")
    with launching("gelu_cuda", x):
        x = aligned(x)
        y = torch.empty_like(x)
        if x.numel():
            blocks = -(-x.nbytes // (_THREADS * _BYTES_PER_THREAD))
            name = f"gelu_kernel<{_nvrtc.TYPES[x.dtype]}>"
            _nvrtc.launch("gelu.cu", name, blocks, _THREADS, x, y, x.numel())
        return y
