"""Fused RMSNorm over the last dimension: y = x / √(mean(x²) + ε) · weight.

A program holds one whole row in registers, so each element is read once and written once, where
eager PyTorch makes 7 passes. Every row reads the same weights, so they come from cache.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._rows import launch_rows


@triton.jit
def _rmsnorm_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + cols
    x = tl.load(x_ptr + offsets, mask=cols < width, other=0.0).to(tl.float32)
    y = x * tl.rsqrt(tl.sum(x * x, axis=0) / width + eps)
    y *= tl.load(weight_ptr + cols, mask=cols < width).to(tl.float32)
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=cols < width)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """`F.rms_norm` over the last dimension, with rows of at most 32,768 elements."""
    if weight.shape != x.shape[-1:]:
        raise ValueError(
            "rmsnorm needs one weight for each element of a row, "
            f"got {tuple(x.shape)} and {tuple(weight.shape)}"
        )
    if not isinstance(eps, int | float):
        raise ValueError(f"rmsnorm needs eps as a number, got {eps!r}")
    return launch_rows("rmsnorm", _rmsnorm_kernel, x, weight.contiguous(), float(eps))
