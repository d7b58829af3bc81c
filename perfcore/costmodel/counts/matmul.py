"""Matrix products: work, traffic, alignment, and how tiles fall onto SMs."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from perfcore.costmodel.kernels import Cost, Elementwise, Gemm, KernelCall
from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.kernels.plans import Plan, layout

PADDING = "padding copy"  # the name of one kernel that makes every padded copy


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def output_bytes_per_element(dtype: str) -> int:
    return DTYPE_BYTES[DTYPES[dtype].result]


def operand_bytes(elements: int, dtype: str) -> int:
    """With the scales of its blocks, if the dtype has them."""
    return math.ceil(elements * (DTYPES[dtype].bytes + DTYPES[dtype].scale_bytes))


def gemm_call(name: str, gemm: Gemm, count: int = 1) -> KernelCall:
    """A multiply and an add per (m, n, k); both operands read once, the result written once."""
    m, n, k, dtype, _, batch, *_ = gemm
    traffic_bytes = operand_bytes(m * k + k * n, dtype) + m * n * output_bytes_per_element(dtype)
    return KernelCall(name, 2 * batch * m * n * k, batch * traffic_bytes, dtype, count, gemm)


def matmul_call(name: str, m: int, n: int, k: int, dtype: str, count: int = 1) -> KernelCall:
    return gemm_call(name, Gemm(m, n, k, dtype), count)


def gemm_cost(gemm: Gemm) -> Cost:
    call = gemm_call("matmul", gemm)
    output_bytes = gemm.batch * gemm.m * gemm.n * output_bytes_per_element(gemm.dtype)
    return Cost(
        call.flops, call.unit, (call,), int(call.traffic_bytes) - output_bytes, output_bytes
    )


def matmul_cost(m: int, n: int, k: int, dtype: str) -> Cost:
    return gemm_cost(Gemm(m, n, k, dtype))


def with_plan(cost: Cost, gemm: Gemm, plan: Plan, sm_count: int) -> Cost:
    """`cost` of one matmul, run by our CUDA C++ kernel."""
    memory_bytes = cost.memory_bytes
    if plan.split > 1 and not plan.in_cluster:
        memory_bytes += 4 * layout(plan, gemm[:3], sm_count).parts * gemm.m * round_up(gemm.n, 8)
    calls = (replace(cost.kernels[0], kernel=gemm._replace(plan=plan)),)
    return replace(cost, kernels=calls, memory_bytes=memory_bytes)


def with_padding(cost: Cost, operands: Mapping[str, tuple[int, int]], padded_bytes: int) -> Cost:
    """`cost` after copying operands, each (rows, columns), into rows of whole `padded_bytes`."""
    if not operands:
        return cost
    calls, memory_bytes = list(cost.kernels), cost.memory_bytes
    for name, (rows, cols) in operands.items():
        row_bytes = cols * DTYPE_BYTES[cost.unit]
        calls.append(
            KernelCall(
                f"pad {name}", 0, 2 * rows * row_bytes, kernel=Elementwise("pad", rows * cols)
            )
        )
        memory_bytes += rows * round_up(row_bytes, padded_bytes)
    if isinstance(gemm := calls[0].kernel, Gemm) and gemm.plan:  # one launch, as fast as a copy
        copy = Elementwise("copy", sum(map(math.prod, operands.values())))
        copied_bytes = sum(call.traffic_bytes for call in calls[1:])
        calls[1:] = [KernelCall(PADDING, 0, copied_bytes, kernel=copy)]
    return replace(cost, kernels=tuple(calls), memory_bytes=memory_bytes)


def alignment(*sizes: int) -> int:
    """The largest power of two that divides every size."""
    return min(size & -size for size in sizes)


@dataclass(frozen=True)
class Tiling:
    """An m × n output cut into tiles, with one tile on each SM at a time."""

    m: int
    n: int
    tile_m: int
    tile_n: int
    sm_count: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.m, self.tile_m) * ceil_div(self.n, self.tile_n)

    @property
    def waves(self) -> int:
        return ceil_div(self.tiles, self.sm_count)

    @property
    def last_wave_tiles(self) -> int:
        return self.tiles - (self.waves - 1) * self.sm_count

    @property
    def utilisation(self) -> float:
        """The share of SM time that goes into real elements, not padding or idle SMs."""
        return self.m * self.n / (self.waves * self.sm_count * self.tile_m * self.tile_n)

    def slots(self, first_wave: int = 0) -> Iterator[tuple[int, int, float]]:
        """(wave, SM, filled share of its tile) in row-major tile order; an idle SM has 0."""
        tiles_across = ceil_div(self.n, self.tile_n)
        for slot in range(first_wave * self.sm_count, self.waves * self.sm_count):
            row, col = divmod(slot, tiles_across)
            height = max(0, min(self.tile_m, self.m - row * self.tile_m))
            width = min(self.tile_n, self.n - col * self.tile_n)
            yield *divmod(slot, self.sm_count), height * width / (self.tile_m * self.tile_n)


def wave_boundaries(first: Tiling, last: Tiling) -> list[tuple[int, int]]:
    """Each (m, n) that needs more waves than the size before it, as m, n or both grow."""
    grows_m, grows_n = last.m > first.m, last.n > first.n
    start, stop = (first.m, last.m) if grows_m else (first.n, last.n)
    edge = math.gcd(
        first.tile_m, first.tile_n
    )  # the tile count changes only just past a tile's edge
    boundaries, waves = [], first.waves
    for size in range(round_up(start, edge) + 1, stop + 1, edge):
        m, n = size if grows_m else first.m, size if grows_n else first.n
        now = Tiling(m, n, first.tile_m, first.tile_n, first.sm_count).waves
        if now > waves:
            boundaries.append((m, n))
        waves = now
    return boundaries
