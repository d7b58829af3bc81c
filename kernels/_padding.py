"""Copying a matrix into rows that the tensor memory accelerator (TMA) can address."""

import torch
import triton
import triton.language as tl

from perfcore.kernels.tiles import PADDED_ROW_BYTES, TMA_ALIGNMENT_BYTES

_BLOCK_ROWS, _BLOCK_COLS = 8, 256


@triton.jit(do_not_specialize=["rows", "cols", "row_stride", "padded_stride"])
def _pad_kernel(
    x_ptr: tl.tensor,
    padded_ptr: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    padded_stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLS: tl.constexpr,
) -> None:
    across = tl.cdiv(cols, BLOCK_COLS)
    row = tl.program_id(0) // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    col = tl.program_id(0) % across * BLOCK_COLS + tl.arange(0, BLOCK_COLS)[None, :]
    inside = (row < rows) & (col < cols)
    x = tl.load(x_ptr + row.to(tl.int64) * row_stride + col.to(tl.int64) * col_stride, mask=inside)
    tl.store(padded_ptr + row.to(tl.int64) * padded_stride + col, x, mask=inside)


def tma_ready(x: torch.Tensor) -> bool:
    """TMA wants contiguous rows that each start on a 16-byte boundary."""
    row_bytes = x.stride(0) * x.element_size()
    return (
        x.stride(1) == 1
        and x.stride(0) >= x.shape[1]
        and row_bytes % TMA_ALIGNMENT_BYTES == 0
        and x.data_ptr() % TMA_ALIGNMENT_BYTES == 0
    )


def by_columns(b: torch.Tensor) -> bool:
    """Whether B is better read as its transpose, as a linear layer's weights are."""
    return b.stride(0) == 1 and not tma_ready(b)


def padded(x: torch.Tensor) -> torch.Tensor:
    """x itself if TMA can read it, else a copy. The padding is outside its shape, so never read."""
    if tma_ready(x):
        return x
    (rows, cols), multiple = x.shape, PADDED_ROW_BYTES // x.element_size()
    copy = x.new_empty(rows, triton.cdiv(cols, multiple) * multiple)[:, :cols]
    _pad_kernel[(triton.cdiv(rows, _BLOCK_ROWS) * triton.cdiv(cols, _BLOCK_COLS),)](
        x, copy, rows, cols, *x.stride(), copy.stride(0), _BLOCK_ROWS, _BLOCK_COLS
    )
    return copy
