"""The TMA matmul of matmul.py, with three more ways to keep every SM busy.

- Split-K. Where there are fewer tiles than SMs, several programs share a tile's sum along k. Each
  stores its part in fp32, and a second kernel adds them: 8·m·n more bytes through L2 for each part.
- Narrow tiles. A tensor-core instruction has 64 rows but can have few columns. So a tile of 16 or
  32 rows is computed as Cᵀ = Bᵀ @ Aᵀ, and shared memory holds more of B instead of zeros.
- Widths between the powers of two. A 1536 × 1536 result is 144 tiles of 128 × 128, which is two
  waves on 132 SMs, but 120 tiles of 128 × 160. Such a tile is two blocks that share their A.

plans.py chooses among them.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents
from triton.tools.tensor_descriptor import TensorDescriptor

from perfcore.kernels._output_tiles import store_tile, tile_origin
from perfcore.kernels._padding import padded, tma_ready
from perfcore.kernels._split_sum import add_up, partial_sums, starts_early
from perfcore.kernels.plans import WGMMA_ROWS, Plan, widths

_WGMMA_ROWS = tl.constexpr(WGMMA_ROWS)


@triton.jit
def _load_b(
    b_desc: tl.tensor_descriptor, start: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    return b_desc.load([col, start]).T if TRANSPOSED else b_desc.load([start, col])


@triton.jit(do_not_specialize=["m", "steps", "split"])
def _matmul_planned_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    c: tl.tensor,  # a descriptor; or a pointer, to ragged rows or to (split, m, n) partial sums
    b_rest_desc: tl.tensor_descriptor,  # the same two for a tile's second block, if it has one
    c_rest: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,  # along k, for each program
    split: tl.tensor,
    B_TRANSPOSED: tl.constexpr,
    SUM_STARTS_EARLY: tl.constexpr,
    SM_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    REST_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    SWAPPED: tl.constexpr = BLOCK_M < _WGMMA_ROWS
    if SUM_STARTS_EARLY:
        gdc_launch_dependents()
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N + REST_N)
    stored_unit = tl.program_id(0) - SM_COUNT
    # Flattened, a loop with two accumulators has each of its tensor-core instructions waited for.
    for unit in tl.range(tl.program_id(0), tiles * split, SM_COUNT, flatten=not REST_N):
        row, col = tile_origin(unit % tiles, m, n, BLOCK_M, BLOCK_N + REST_N)
        first_step = unit // tiles * steps
        acc = tl.zeros((BLOCK_N, BLOCK_M) if SWAPPED else (BLOCK_M, BLOCK_N), tl.float32)
        if REST_N:
            rest = tl.zeros((BLOCK_M, REST_N), tl.float32)
        for step in range(steps):  # the last part may run past k, where TMA gives zeros
            start = (first_step + step) * BLOCK_K
            a, b = a_desc.load([row, start]), _load_b(b_desc, start, col, B_TRANSPOSED)
            if REST_N:
                b_rest = _load_b(b_rest_desc, start, col + BLOCK_N, B_TRANSPOSED)
            acc = tl.dot(b.T, a.T, acc) if SWAPPED else tl.dot(a, b, acc)
            if REST_N:
                rest = tl.dot(a, b_rest, rest)

        stored_unit += SM_COUNT
        out_row, out_col = tile_origin(stored_unit % tiles, m, n, BLOCK_M, BLOCK_N + REST_N)
        out = c + (stored_unit // tiles).to(tl.int64) * m * n if isinstance(c, tl.tensor) else c
        store_tile(out, acc.T if SWAPPED else acc, out_row, out_col, m, n)
        if REST_N:
            store_tile(c_rest, rest, out_row, out_col + BLOCK_N, m, n)


def launch_planned(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, plan: Plan, sms: int) -> None:
    (m, k), n, (tile, split) = a.shape, b.shape[1], plan
    transposed = b.stride(0) == 1 and not tma_ready(b)
    b, out = padded(b.T if transposed else b), partial_sums(c, split)

    def b_and_c(width: int) -> tuple[object, object]:
        if not width:
            return None, None
        b_desc = TensorDescriptor.from_tensor(b, [width, tile.k] if transposed else [tile.k, width])
        by_tma = split == 1 and tma_ready(c)
        return b_desc, TensorDescriptor.from_tensor(c, [tile.m, width]) if by_tma else out

    first, rest = widths(tile)
    units = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n) * split
    _matmul_planned_kernel[(min(sms, units),)](
        TensorDescriptor.from_tensor(padded(a), [tile.m, tile.k]),
        *(*b_and_c(first), *b_and_c(rest), m, n, triton.cdiv(k, split * tile.k), split),
        *(transposed, split > 1 and starts_early(c), sms, tile.m, first, rest, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    add_up(out, c)
