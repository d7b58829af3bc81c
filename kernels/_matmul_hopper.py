"""The launcher of the matmul in _matmul_hopper.cu."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._nvrtc import TensorMap
from perfcore.kernels._padding import by_columns, tma_ready
from perfcore.kernels.plans import STEP, Plan, layout
from perfcore.kernels.tiles import PADDED_ROW_BYTES

FILE = "_matmul_hopper.cu"
_COPY_THREADS = 256
_PIECE = 512  # of a row, that one warp of _padding.cu copies


def _padded(a: torch.Tensor, b: torch.Tensor, dependent: bool) -> list[torch.Tensor]:
    """Each itself if TMA can read it, else a copy. One launch makes both copies."""
    operands, warps = [], 0
    arguments: list[torch.Tensor | int] = []
    for x in (a, b):
        x = x if x.stride(1) == 1 else x.clone(memory_format=torch.contiguous_format)
        (rows, cols), copy, pieces = x.shape, x, 0
        if not tma_ready(x):
            copy = x.new_empty(rows, cols + -cols % (PADDED_ROW_BYTES // 2))[:, :cols]
            pieces = rows * -(-cols // _PIECE)
        operands.append(copy)
        arguments += [x, copy, pieces, cols, x.stride(0), copy.stride(0)]
        warps += pieces
    if warps:
        grid = -(-32 * warps // _COPY_THREADS), _COPY_THREADS
        _nvrtc.launch("_padding.cu", "pad_kernel", *grid, *arguments, dependent=dependent)
    return operands


def kernel_name(dtype: str, plan: Plan, transposed: bool, ragged: bool) -> str:
    major = "K_MAJOR" if transposed else "MN_MAJOR"
    epilogue = "SPLIT_SUM" if plan.split > 1 else "RAGGED_STORE" if ragged else "TMA_STORE"
    sizes = f"{plan.rows}, {plan.cols}, {plan.stages}, {plan.resident}"
    return f"matmul_kernel<{dtype}, {sizes}, {str(plan.swapped).lower()}, {major}, {epilogue}>"


def launch_hopper(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor, plan: Plan, sms: int) -> None:
    (m, k), n, dtype = a.shape, b.shape[1], _nvrtc.TYPES[a.dtype]
    transposed, ragged = by_columns(b), n % 8 != 0
    if not plan.swapped and (ragged or not transposed or plan.split > 1):
        raise ValueError("only a swapped plan takes a split, an untransposed B or a ragged N")
    a, b = _padded(a, b.T if transposed else b, plan.dependent)
    x, y = (b, a) if plan.swapped else (a, b)
    rows, cols, parts, part_steps, clusters, *schedule = layout(plan, (m, n, k), sms)
    x_box = (plan.rows // plan.wide, STEP) if transposed else (STEP // plan.wide, 64)
    y_rows = min(plan.cols // plan.high, cols)  # the rest would only reach results past the edge
    x_map = c_map = TensorMap(x, x_box)
    if plan.split == 1 and not ragged:
        c_map = TensorMap(c, (16, 64)) if plan.swapped else TensorMap(c, (64, 16), 32)
    partial = None
    if plan.split > 1 and not plan.in_cluster:
        partial = c.new_empty(parts, m, n + -n % 8, dtype=torch.float32)
    _nvrtc.launch(
        FILE,
        kernel_name(dtype, plan, transposed, ragged),
        (plan.pair, parts, clusters),
        128 + 2 * plan.rows,
        *(x_map, TensorMap(y, (y_rows, STEP)), c_map, c, partial, rows, cols, k, part_steps),
        *(2 * STEP * (plan.rows + y_rows * plan.high), plan.high, plan.wide, *schedule),
        shared_bytes=plan.shared_bytes,
        cluster=(plan.pair, parts if plan.in_cluster else 1, 1),
        dependent=plan.dependent,
    )
    if partial is not None:
        grid = -(-m * partial.shape[2] // (4 * _COPY_THREADS)), _COPY_THREADS
        name = f"add_parts_kernel<{dtype}>"
        _nvrtc.launch(FILE, name, *grid, partial, c, m, n, parts, dependent=plan.dependent)
