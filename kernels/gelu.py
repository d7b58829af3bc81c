"""Fused tanh GeLU: y = x/2 · (1 + tanh(u)), with u = √(2/π) · (x + 0.044715·x³).

One read and one write of each element, where the same formula in eager PyTorch makes 22 passes.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._pointwise import launch_pointwise


@triton.jit
def _gelu_kernel(x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside).to(tl.float32)
    u = 0.7978845608028654 * x * (1.0 + 0.044715 * x * x)
    y = x / (1.0 + tl.exp(-2.0 * u))  # (1 + tanh(u)) / 2 is sigmoid(2u): one exponential
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=inside)


def gelu(x: torch.Tensor) -> torch.Tensor:
    """`F.gelu(x, approximate="tanh")` for fp32, fp16 or bf16 of any shape."""
    return launch_pointwise("gelu", _gelu_kernel, x, bytes_per_thread=32)  # two loads in flight
