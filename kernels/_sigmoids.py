"""y = sigmoid(sigmoid(sigmoid(x))) and its gradient, each as one kernel.

Storing the two inner results makes 8 passes over memory: x in and three tensors out, then three in
and dx out. Recomputing them from x makes 5: x in and y out, then x and dy in and dx out.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._launch import launching

_BLOCK = 2048


@triton.jit
def _sigmoids_kernel(
    x_ptr: tl.tensor,
    y_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    count: tl.tensor,
    STORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    first = tl.sigmoid(tl.load(x_ptr + offsets, mask=inside).to(tl.float32))
    second = tl.sigmoid(first)
    if STORE:
        tl.store(first_ptr + offsets, first, mask=inside)
        tl.store(second_ptr + offsets, second, mask=inside)
    tl.store(y_ptr + offsets, tl.sigmoid(second), mask=inside)


@triton.jit
def _sigmoids_backward_kernel(
    dy_ptr: tl.tensor,
    dx_ptr: tl.tensor,
    first_ptr: tl.tensor,  # x itself, unless STORE
    second_ptr: tl.tensor,
    count: tl.tensor,
    STORE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < count
    first = tl.load(first_ptr + offsets, mask=inside).to(tl.float32)
    if STORE:
        second = tl.load(second_ptr + offsets, mask=inside).to(tl.float32)
    else:
        first = tl.sigmoid(first)
        second = tl.sigmoid(first)
    y, dy = tl.sigmoid(second), tl.load(dy_ptr + offsets, mask=inside).to(tl.float32)
    dx = dy * y * (1 - y) * second * (1 - second) * first * (1 - first)
    tl.store(dx_ptr + offsets, dx, mask=inside)


def sigmoids(
    x: torch.Tensor, dy: torch.Tensor, *, store: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """y and dx, for flat contiguous tensors."""
    with launching("sigmoids", x, dy):
        y, dx = torch.empty_like(x), torch.empty_like(x)
        saved = (torch.empty_like(x), torch.empty_like(x)) if store else (x, x)
        grid, rest = (triton.cdiv(len(x), _BLOCK),), (*saved, len(x), store, _BLOCK)
        _sigmoids_kernel[grid](x, y, *rest, num_warps=8, enable_fp_fusion=True)
        _sigmoids_backward_kernel[grid](dy, dx, *rest, num_warps=8, enable_fp_fusion=True)
        return y, dx
