"""Plans for the matmul in _matmul_hopper.cu: a tile, and how blocks work together on tiles.

A rule estimates the time of each plan that it may use, and takes the shortest. Free of torch: the
cost model asks the same rule that the launcher does, and prices a plan with the same estimate.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

STEP = 64  # of k, in one stage of the ring
# Each rule may do what the one before it does, and more.
RULES = ("specialised", "fitted", "split_k", "overlapped")

# Rows by columns of wgmma. Each tile that a rule may choose is another kernel to compile.
_PLAIN = ((128, 256), (128, 128), (64, 128), (64, 64))
_SWAPPED = (
    *((64, cols) for cols in (16, 32, 64, 96, 128)),
    *((128, cols) for cols in (16, 32, 64, 80, 96, *range(128, 257, 16))),
    *((192, cols) for cols in (128, 160, 192)),
)
_UNSWAPPED = ((64, 48), (64, 96), *((128, cols) for cols in (96, 112, 144, 160, 176, 224)))
_SPLIT = (*product((64, 128), (16, 32, 64, 128)), (128, 192), (128, 256), (192, 128))

_SHARED_BYTES = 228 * 1024  # of an SM, of which each block loses 1024
# A cluster must fit in one GPC. By its blocks, the share of an H200's SMs that clusters can fill.
_FILLED = {2: 1, 3: 117 / 132, 4: 120 / 132, 6: 102 / 132, 8: 120 / 132}
_BAND = 2048  # columns: about the side of the square that one wave covers
_MOST_PARTS = 32
_DRAM_BYTES_PER_CYCLE = 1900

Shape = tuple[int, int, int]  # m, n and k


class Plan(NamedTuple):
    rows: int  # 64 for each consumer warpgroup
    cols: int  # a multiple of 16
    swapped: bool = True  # rows run along n, and columns along m
    high: int = 1  # 2 pairs each tile with the one below it
    wide: int = 1  # or with the one beside it
    split: int = 1  # blocks that share a tile's sum along k
    in_cluster: bool = False  # they add up their parts themselves, with no second kernel
    resident: int = 1  # blocks that fit on an SM
    dependent: bool = False  # it starts while the kernel before it ends

    @property
    def tile(self) -> tuple[int, int]:
        """Along m and n."""
        return (self.cols, self.rows) if self.swapped else (self.rows, self.cols)

    @property
    def pair(self) -> int:
        return self.high * self.wide

    @property
    def _stage_bytes(self) -> int:
        return 2 * STEP * (self.rows + self.cols) + 16  # with its two barriers

    @property
    def _result_bytes(self) -> int:
        """The two chunks of each warpgroup."""
        chunk_cols = 32 if self.rows > 128 or self.cols <= 64 else 64
        return 0 if self.split > 1 else 2 * 2 * self.rows * chunk_cols

    @property
    def stages(self) -> int:
        room_bytes = _SHARED_BYTES // self.resident - 1024 - self._result_bytes
        return min(room_bytes // self._stage_bytes, 16)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self._stage_bytes + self._result_bytes


class Layout(NamedTuple):
    """A plan laid onto one product, in the kernel's terms."""

    rows: int
    cols: int
    parts: int  # the split, less any parts that would be empty
    part_steps: int
    clusters: int
    down: int
    across: int
    band: int
    last_row: int
    last_col: int


@lru_cache(maxsize=2**14)
def layout(plan: Plan, shape: Shape, sm_count: int) -> Layout:
    (m, n, k), (tile_m, tile_n) = shape, plan.tile
    last_m, last_n = max(m - tile_m, 0), max(n - tile_n, 0)
    last_n += -last_n % 8  # TMA needs a box to start on a 16-byte boundary
    rows, cols, *last = (n, m, last_n, last_m) if plan.swapped else (m, n, last_m, last_n)
    down, across = -(-rows // (plan.rows * plan.high)), -(-cols // (plan.cols * plan.wide))
    part_steps = -(-k // (STEP * plan.split))
    parts, clusters = -(-k // (STEP * part_steps)), down * across
    if plan.split == 1:  # a persistent grid
        clusters = min(clusters, max(sm_count // plan.pair, 1))
    band = -(-across // max(round(cols / _BAND), 1))
    # L2 serves neighbouring blocks' reads of the same rows as one. So in a single wave, tiles are
    # taken down the columns if a block loads more of Y than of X.
    if down * across * plan.pair <= sm_count and plan.cols / plan.high > plan.rows / plan.wide:
        band = 1
    return Layout(rows, cols, parts, part_steps, clusters, down, across, band, *last)


class Rates(NamedTuple):
    """A card, in its SMs' cycles. The rules assume one between an H100 and an H200."""

    sm_count: int
    dram_cycles: float  # for the product's bytes
    products_per_cycle: float = 1500  # of one SM, in the card's best matmul
    sm_share: float = 1.0  # of the SMs that the power limit is for
    peak_per_cycle: float = 2048  # the products of one SM, with no such limit


class Costs(NamedTuple):
    """The kernel's own, which scripts/fit_plans.py fits to timings."""

    math_share: float = 1.05  # of the card's best rate, which includes some waiting
    idle_gain: float = 0.298  # of that, if no other SM drew any power
    sm_bytes_per_cycle: float = 100  # into one SM
    l2_bytes_per_cycle: float = 8000  # to all of them
    split_traffic: float = 1.22  # L2 merges fewer requests, as neighbours read other parts of k
    line_slowdown: float = 1.44  # of loads, where rows start inside a cache line
    sector_slowdown: float = 2.07  # or inside a 32-byte sector
    step_cycles: float = 249  # the least, however small the tile
    load_cycles: float = 2310  # a load's latency, which the ring's stages share
    step_overlap: float = 4.84
    dram_overlap: float = 3.65
    dram_passes: float = 1.03
    reread_passes: float = 0.603  # more, over an operand that several clusters read
    crowded_passes: float = 1.2  # more, where only some blocks of a dependent launch start early
    start_cycles: float = 2720
    gap_cycles: float = 2860  # between kernels, which a dependent launch hides
    alone_cycles: float = 902  # where a block leaves the next kernel's no room to start in
    pair_cycles: float = 650
    tile_cycles: float = 985
    store_cycles: float = 0.0773  # for each result of the last tile
    ragged_cycles: float = 0.144  # for each result of every tile
    cluster_cycles: float = 1710  # a split that is added up in its cluster
    cluster_sum_cycles: float = 0.313  # for each result of its tile
    second_kernel_cycles: float = 3010  # one that is added up by a second kernel
    spill_cycles: float = 0.322  # for each result of its tile
    partial_cycles: float = 0.00118  # for each partial sum of the whole product


def _overlapped(power: float, *times: float) -> float:
    """Their sum at a power of 1, tending to the longest as the power grows."""
    return float(sum([each**power for each in times]) ** (1 / power))


def cycles(
    plan: Plan,
    shape: Shape,
    rates: Rates,
    costs: Costs,
    padded: bool = True,
    whole: bool = True,
    misaligned: bool = True,
) -> tuple[float, float]:
    """The fixed latencies, and the work: the busiest SM's steps along k, or DRAM's bytes.

    The flags count whole tiles, whole waves and rows that start inside a cache line.
    """
    (m, n, k), area, sms = shape, plan.rows * plan.cols, rates.sm_count
    laid = layout(plan, shape, sms)
    cols = min(plan.cols, laid.cols)
    blocks: float = laid.down * laid.across * plan.pair * laid.parts
    steps: float = laid.part_steps
    if not padded:
        blocks, steps = m * n * laid.parts / (plan.rows * cols), k / (STEP * laid.parts)
    waves = -(-blocks // sms) if whole else blocks / sms
    busy, rate = blocks / waves, rates.products_per_cycle * costs.math_share
    rate *= 1 + costs.idle_gain * (1 - rates.sm_share * busy / sms)
    row_bytes = 2.0 * STEP
    if misaligned and k % 8 == 0 and k % STEP:  # any other k is copied into whole lines
        row_bytes *= costs.sector_slowdown if k % 16 else costs.line_slowdown
    l2_bytes = busy * row_bytes * (plan.rows / plan.wide + cols / plan.high)
    step = _overlapped(
        costs.step_overlap,
        area * STEP / min(rate, rates.peak_per_cycle),
        row_bytes * (plan.rows + cols) / costs.sm_bytes_per_cycle,
        l2_bytes / costs.l2_bytes_per_cycle * (costs.split_traffic if plan.split > 1 else 1),
        costs.step_cycles,
        costs.load_cycles / plan.stages,
    )
    fixed = costs.start_cycles + (plan.pair - 1) * costs.pair_cycles
    fixed += (plan.resident == 1) * costs.alone_cycles if plan.dependent else costs.gap_cycles
    tile, ending = 0.0, plan.rows * cols
    if plan.split == 1:
        tile = costs.tile_cycles + (misaligned and n % 8 > 0) * ending * costs.ragged_cycles
        merge = ending * costs.store_cycles
    elif plan.in_cluster:
        fixed, merge = fixed + costs.cluster_cycles, ending * costs.cluster_sum_cycles
    else:
        fixed += costs.second_kernel_cycles + (not plan.dependent) * costs.gap_cycles
        merge = ending * costs.spill_cycles + laid.parts * m * n * costs.partial_cycles
    # L2 merges the reads of neighbouring blocks, and not always those of blocks further apart.
    x_readers = laid.across if plan.pair > 1 else -(-laid.across // 2)
    x_again, y_again = laid.rows * (1 - 1 / x_readers), laid.cols * (1 - 1 / laid.down)
    passes = costs.dram_passes + costs.reread_passes * (x_again + y_again) / (m + n)
    if plan.dependent and plan.resident == 1 and (plan.in_cluster or plan.split == 1):
        passes += costs.crowded_passes * (1 - busy / sms) ** 2 * (sms < 2 * blocks < 2 * sms)
    dram = rates.dram_cycles * passes
    return fixed, _overlapped(costs.dram_overlap, waves * (steps * step + tile), dram) + merge


def _tiles(rule: str, m: int, n: int, transposed: bool) -> Iterator[Plan]:
    if rule == RULES[0]:
        yield from (Plan(*tile) for tile in _PLAIN)
        return
    for rows, cols in _SWAPPED:
        fits = (rows == 64 or rows < 2 * n) and (cols == 16 or cols < 2 * m)
        if fits and not (n % 8 and rows * cols > 128 * 256):  # a ragged store needs registers
            yield Plan(rows, cols)
    if transposed and n % 8 == 0:
        yield from (Plan(*tile, False) for tile in _UNSWAPPED if tile[0] <= m and tile[1] <= n)


def _splits(plan: Plan, shape: Shape, sm_count: int) -> Iterator[Plan]:
    """A split serves to fill one wave, so it never makes two."""
    laid = layout(plan, shape, sm_count)
    blocks = laid.down * laid.across * plan.pair
    most = min(sm_count // blocks, laid.part_steps // 2, _MOST_PARTS)
    for split in range(2, min(most, 8) + 1):
        if blocks * split <= sm_count * _FILLED.get(plan.pair * split, 0):
            yield plan._replace(split=split, in_cluster=True)
    if most > 1 and plan.resident == 1:
        yield plan._replace(split=most)


def plans(rule: str, shape: Shape, transposed: bool, sm_count: int) -> Iterator[Plan]:
    """Those that a rule chooses from. `transposed` says that B is stored as (n, k)."""
    (m, n, _), dependent = shape, rule == "overlapped"
    for tile in _tiles(rule, m, n, transposed):
        rows, cols = (n, m) if tile.swapped else (m, n)
        ways = [tile]
        if sm_count > 1 and rows > tile.rows and cols >= tile.cols:
            ways.append(tile._replace(high=2))
        if sm_count > 1 and cols > tile.cols:
            ways.append(tile._replace(wide=2))
        if dependent and tile.rows + tile.cols <= 160 and tile.swapped:
            ways.append(tile._replace(resident=2))
        for way in ways:
            yield (plan := way._replace(dependent=dependent))
            if rule in RULES[2:] and tile.swapped and tile[:2] in _SPLIT:
                yield from _splits(plan, shape, sm_count)


def assumed_rates(shape: Shape, sm_count: int) -> Rates:
    m, n, k = shape
    traffic_bytes, share = 2 * (m * k + n * k + m * n), min(sm_count / 132, 1)
    return Rates(sm_count, traffic_bytes / _DRAM_BYTES_PER_CYCLE, sm_share=share)


def ranked_plans(rule: str, shape: Shape, transposed: bool, sm_count: int) -> list[Plan]:
    """From the shortest estimate to the longest."""
    given = shape, assumed_rates(shape, sm_count), Costs()
    return sorted(plans(rule, shape, transposed, sm_count), key=lambda p: sum(cycles(p, *given)))


@lru_cache(maxsize=4096)
def best_plan(rule: str, shape: Shape, transposed: bool, sm_count: int) -> Plan:
    return ranked_plans(rule, shape, transposed, sm_count)[0]


def why_no_plan(dtype: str, capability: tuple[int, int]) -> str | None:
    if capability != (9, 0):
        return "this kernel is built on wgmma, an instruction that only Hopper has"
    if dtype not in ("fp16", "bf16"):
        return f"this kernel takes fp16 and bf16, not {dtype}"
    return None
