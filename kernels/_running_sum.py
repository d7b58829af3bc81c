"""Column sums that are rounded to the accumulator's format after every addition.

Each element is read once, whatever that format is.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._launch import launching

_BLOCK = 256


@triton.jit
def _running_sum_kernel(
    x_ptr: tl.tensor, sums_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr
) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, row_ptr = offsets < columns, x_ptr + offsets
    total = tl.zeros([BLOCK], sums_ptr.dtype.element_ty)
    for _ in tl.range(rows, loop_unroll_factor=16):
        term = tl.load(row_ptr, mask=inside).to(tl.float32)
        total = (total.to(tl.float32) + term).to(total.dtype)
        row_ptr += columns
    tl.store(sums_ptr + offsets, total, mask=inside)


def running_sum(x: torch.Tensor, accumulator: torch.dtype) -> torch.Tensor:
    """The sum of a contiguous matrix's rows, from first to last."""
    with launching("running_sum", x):
        sums = x.new_empty(x.shape[1], dtype=accumulator)
        _running_sum_kernel[(triton.cdiv(x.shape[1], _BLOCK),)](
            x, sums, *x.shape, _BLOCK, num_warps=2, enable_fp_fusion=False
        )
        return sums
