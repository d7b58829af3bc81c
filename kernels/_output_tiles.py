"""Where a matmul's tile lies in the result, and how it is stored there."""

import triton
import triton.language as tl

_GROUP_M = tl.constexpr(16)


@triton.jit
def tile_origin(
    tile: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Walk down a band of tile rows before moving right: concurrent tiles then share operands in L2.
    tiles_per_band = _GROUP_M * tl.cdiv(n, BLOCK_N)
    first_row = tile // tiles_per_band * _GROUP_M
    band_rows = tl.minimum(tl.cdiv(m, BLOCK_M) - first_row, _GROUP_M)
    within = tile % tiles_per_band
    return (first_row + within % band_rows) * BLOCK_M, within // band_rows * BLOCK_N


@triton.jit
def store_tile(
    c: tl.tensor, acc: tl.tensor, row: tl.tensor, col: tl.tensor, m: tl.tensor, n: tl.tensor
) -> None:
    if isinstance(c, tl.tensor):
        rows, cols = tl.arange(0, acc.shape[0])[:, None], tl.arange(0, acc.shape[1])[None, :]
        pointers = c + (row.to(tl.int64) + rows) * n + (col + cols)
        tl.store(pointers, acc.to(c.dtype.element_ty), mask=(rows < m - row) & (cols < n - col))
    else:
        c.store([row, col], acc.to(c.dtype))
