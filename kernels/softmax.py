"""Fused softmax over the last dimension: y = exp(x − max x) / Σ exp(x − max x).

A program holds one whole row in registers, so each element is read once and written once, where
eager PyTorch makes 8 passes.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._rows import launch_rows


@triton.jit
def _softmax_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    cols = tl.arange(0, BLOCK)
    offsets = tl.program_id(0).to(tl.int64) * width + cols
    x = tl.load(x_ptr + offsets, mask=cols < width, other=-float("inf")).to(tl.float32)
    weights = tl.exp(x - tl.max(x, axis=0))
    y = weights * (1.0 / tl.sum(weights, axis=0))
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), mask=cols < width)


def softmax(x: torch.Tensor) -> torch.Tensor:
    """`x.softmax(-1)` for fp32, fp16 or bf16, with rows of at most 32,768 elements."""
    return launch_rows("softmax", _softmax_kernel, x)
