"""Fused y = sin²(x) + cos²(x).

One read and one write of each element, where eager PyTorch makes 11 passes. Both functions are
really evaluated, so in 16-bit types arithmetic can outlast the memory traffic.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._pointwise import launch_pointwise


@triton.jit
def _sincos_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    x = tl.load(x_ptr + offsets, mask=inside).to(tl.float32)
    sine, cosine = tl.sin(x), tl.cos(x)
    y = sine * sine + cosine * cosine
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=inside)


def sincos(x: torch.Tensor) -> torch.Tensor:
    """`x.sin() ** 2 + x.cos() ** 2` for fp32, fp16 or bf16 of any shape."""
    # Each element's sin and cos are long inline routines: two loads a thread run 40% slower.
    return launch_pointwise("sincos", _sincos_kernel, x, bytes_per_thread=16)
