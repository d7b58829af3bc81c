"""Tiled matrix product: C[m, n] = A[m, k] @ B[k, n], accumulated in fp32.

2·m·n·k FLOPs over at least (m·k + k·n + m·n) elements of DRAM traffic. A program owns one tile
of C and walks along k, so each element that it loads is reused across the tile's width.

On Hopper, fp16 and bf16 go to the CUDA C++ kernel in _matmul_hopper.cu. The two Triton kernels here
take the rest, and are the simpler steps of the ladder.

Hopper's is a persistent grid, one program per SM, that loads through the tensor memory accelerator
(TMA). TMA cannot read rows that are not a multiple of 16 bytes. Copying them into padded rows first
costs far less than the narrow loads that cuBLAS falls back to. Other cards, and plain fp32, load
through pointers.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from perfcore.kernels._launch import DTYPE_NAMES, FLOATS, hardware, launching
from perfcore.kernels._matmul_hopper import launch_hopper
from perfcore.kernels._output_tiles import store_tile, tile_origin
from perfcore.kernels._padding import by_columns, padded, tma_ready
from perfcore.kernels.plans import RULES, Plan, best_plan, why_no_plan
from perfcore.kernels.tiles import WITHOUT_TMA, Tile, matmul_tile, shaped_tile, uses_tma

_MAX_SIZE = 2**31 - 256  # row and column numbers are 32-bit, to the end of the last tile


@triton.jit(do_not_specialize=["m", "n", "k"])
def _matmul_tma_kernel(
    a_desc: tl.tensor_descriptor,
    b_desc: tl.tensor_descriptor,
    c: tl.tensor,  # a descriptor; or a pointer, where TMA cannot address the rows
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    B_TRANSPOSED: tl.constexpr,
    SM_COUNT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tiles = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    steps = tl.cdiv(k, BLOCK_K)
    # The store counts tiles for itself, so the next tile's loads can be issued ahead of it.
    stored_tile = tl.program_id(0) - SM_COUNT
    for tile in tl.range(tl.program_id(0), tiles, SM_COUNT, flatten=True):
        row, col = tile_origin(tile, m, n, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):  # TMA fills what lies past an edge with zeros: no masks
            a = a_desc.load([row, step * BLOCK_K])
            if B_TRANSPOSED:
                b = b_desc.load([col, step * BLOCK_K]).T
            else:
                b = b_desc.load([step * BLOCK_K, col])
            acc = tl.dot(a, b, acc)
        stored_tile += SM_COUNT
        out_row, out_col = tile_origin(stored_tile, m, n, BLOCK_M, BLOCK_N)
        store_tile(c, acc, out_row, out_col, m, n)


@triton.jit(do_not_specialize=["m"])
def _matmul_pointer_kernel(
    a_ptr: tl.tensor,
    b_ptr: tl.tensor,
    c_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row_stride: tl.tensor,
    a_col_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_col_stride: tl.tensor,
    FACTORS: tl.constexpr,  # of n, k and three strides. Triton itself notes only a factor of 16
    PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # The same numbers, in a form that proves rows to be whole 16-byte vectors.
    if FACTORS is not None:
        n, k = n // FACTORS[0] * FACTORS[0], k // FACTORS[1] * FACTORS[1]
        a_row_stride = a_row_stride // FACTORS[2] * FACTORS[2]
        b_row_stride = b_row_stride // FACTORS[3] * FACTORS[3]
        b_col_stride = b_col_stride // FACTORS[4] * FACTORS[4]
    row, col = tile_origin(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    rows = (row + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    cols = (col + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = (start + tl.arange(0, BLOCK_K)).to(tl.int64)
        a_ptrs = a_ptr + rows * a_row_stride + inner[None, :] * a_col_stride
        b_ptrs = b_ptr + inner[:, None] * b_row_stride + cols * b_col_stride
        a = tl.load(a_ptrs, mask=(rows < m) & (inner[None, :] < k), other=0.0)
        b = tl.load(b_ptrs, mask=(inner[:, None] < k) & (cols < n), other=0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    store_tile(c_ptr, acc, row, col, m, n)


def _launch_tma(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, tile: Tile, sms: int) -> None:
    (m, k), n = a.shape, b.shape[1]
    transposed = by_columns(b)
    b_block = [tile.n, tile.k] if transposed else [tile.k, tile.n]
    _matmul_tma_kernel[(min(sms, triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n)),)](
        TensorDescriptor.from_tensor(padded(a), [tile.m, tile.k]),
        TensorDescriptor.from_tensor(padded(b.T if transposed else b), b_block),
        TensorDescriptor.from_tensor(c, [tile.m, tile.n]) if tma_ready(c) else c,
        *(m, n, k, transposed, sms, tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def _launch_pointers(
    a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, tile: Tile, precision: str
) -> None:
    (m, k), n = a.shape, b.shape[1]
    sizes, vector = (n, k, a.stride(0), *b.stride()), 16 // a.element_size()
    factors = tuple(vector if size % 16 and size % vector == 0 else 1 for size in sizes)
    _matmul_pointer_kernel[(triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n),)](
        *(a, b, c, m, n, k, *a.stride(), *b.stride(), factors if vector in factors else None),
        *(precision, tile.m, tile.n, tile.k),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def matmul(
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    tf32: bool = False,
    tile: tuple[int, int] | None = None,
    tma: bool = True,
    sms: int | None = None,
    plan: str | Plan | None = None,
) -> torch.Tensor:
    """`a @ b` for two matrices of any strides, as a contiguous matrix. fp8 inputs give bf16.

    `tf32` lets fp32 inputs use the tensor cores, with a 10-bit mantissa. `tile` replaces the
    rule's choice of tile shape. `tma=False` takes the path of cards without TMA. `sms` is the
    number of SMs to fit the tile and the grid to, on a stream that has only some of the card's.

    `plan` is "triton", a rule of plans.py, or a `Plan`. Left out, it is the last rule wherever that
    can run and `tile` is left out too, and otherwise "triton".
    """
    got = f"got {tuple(a.shape)}, {tuple(b.shape)}"
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul needs (m, k) and (k, n), {got}")
    if max(*a.shape, *b.shape) > _MAX_SIZE:
        raise ValueError(f"matmul needs m, n and k of at most {_MAX_SIZE:,}, {got}")
    if not (plan in (None, "triton", *RULES) or isinstance(plan, Plan)):
        raise ValueError(f"the plan must be triton, {', '.join(RULES)} or a Plan, got {plan!r}")
    if sms is not None and sms < 1:
        raise ValueError(f"matmul needs at least one SM, got {sms}")
    with launching("matmul", a, b, dtypes=DTYPE_NAMES):
        (m, k), n = a.shape, b.shape[1]
        dtype = "tf32" if tf32 and a.dtype == torch.float32 else DTYPE_NAMES[a.dtype]
        sm_count, capability = hardware(a)
        sms = sms or sm_count
        if dtype == "fp8" and capability < (8, 9):
            raise ValueError("matmul needs compute capability 8.9 for fp8")
        reason = why_no_plan(dtype, capability) if tma else "a plan's kernel needs TMA"
        capability = capability if tma else WITHOUT_TMA
        if plan is None:
            plan = "triton" if reason or tile is not None or not a.is_cuda else RULES[-1]
        elif plan != "triton" and (reason or tile is not None):
            raise ValueError(reason or "matmul takes a tile or a plan, which has a tile of its own")
        if tile is None:
            chosen = matmul_tile(m, n, dtype, sms, capability)
        else:
            chosen = shaped_tile((*tile,) if isinstance(tile, list) else tile, n, dtype, capability)
        c = a.new_empty(m, n, dtype=a.dtype if a.dtype in FLOATS else torch.bfloat16)
        if 0 in (m, n, k):
            return c.zero_()
        if isinstance(plan, Plan):
            launch_hopper(a, b, c, plan, sms)
        elif plan != "triton":
            launch_hopper(a, b, c, best_plan(plan, (m, n, k), by_columns(b), sms), sms)
        elif uses_tma(dtype, capability):
            _launch_tma(a, b, c, chosen, sms)
        else:
            _launch_pointers(a, b, c, chosen, "ieee" if dtype == "fp32" else "tf32")
        return c
