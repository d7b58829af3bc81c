"""Plans for a matmul or an int4 layer: a tile, and how many programs share its sum along k.

A rule estimates the time of each plan that it may use, and takes the shortest. Free of torch and
Triton: the cost model asks the same rule that the launcher does.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from perfcore.kernels.groups import GROUP
from perfcore.kernels.tiles import Tile, uses_tma

WGMMA_ROWS = 64  # of one tensor-core instruction, whose columns can be as few as 8

# About as many stages as fit in shared memory beside the result. Small tiles step 128 along k,
# which halves the barriers that they wait at.
_USUAL = (
    Tile(128, 256, 64, 8, 3),
    Tile(128, 128, 64, 4, 5),
    Tile(64, 128, 128, 4, 4),
    Tile(64, 64, 128, 4, 6),
)
_NARROW = (Tile(32, 64, 128, 4, 8), Tile(16, 64, 128, 4, 8))
_BETWEEN = (
    Tile(128, 192, 64, 8, 4),
    Tile(128, 160, 64, 8, 5),
    Tile(128, 96, 64, 8, 6),
    Tile(64, 96, 128, 4, 5),
)
# Each of the matmul's rules has the tiles of the one before it, and more.
MATMUL_RULES = {
    "split_k": _USUAL,
    "narrow": _USUAL + _NARROW,
    "fitted": _USUAL + _NARROW + _BETWEEN,
}
# Tokens by rows of the weights. Several of these programs fit on one SM.
INT4_RULE = "tensor_cores"
RULES = MATMUL_RULES | {
    INT4_RULE: (Tile(16, 64, GROUP, 4, 5), Tile(32, 128, GROUP, 8, 4), Tile(64, 128, GROUP, 8, 4))
}


class Plan(NamedTuple):
    tile: Tile
    split: int = 1


class Costs(NamedTuple):
    """What the rules assume of an H100. benchmarks/kernel_plans.py tries other values on a card."""

    products_per_cycle: float = 1700  # of one SM, under the power limit
    load_bytes_per_cycle: float = 56  # into one SM
    dram_bytes_per_cycle: float = 1500
    dram_overlap: float = 2.5  # low where few busy SMs leave DRAM waiting
    l2_bytes_per_cycle: float = 3000  # for the partial sums
    sum_cycles: float = 3000  # the second launch
    tile_cycles: float = 500
    refill_cycles: float = 1500  # of the pipeline, for each further tile of two blocks
    unpacked_per_cycle: float = 40  # int4 weights, by one SM
    group_wait_cycles: float = 500  # in which an int4 program leaves its SM to the others


def widths(tile: Tile) -> tuple[int, int]:
    """Triton's blocks are powers of two, so 192 columns are a block of 128 and one of 64."""
    first = 1 << (tile.n.bit_length() - 1)
    return first, tile.n - first


def most_parts(tile: Tile) -> int:
    """A tile is split only if it is one block, whose fp32 sums can pass through shared memory."""
    return 1 if tile.m * tile.n > 128 * 128 or widths(tile)[1] else 16


def _tiles(tile: Tile, m: int, n: int) -> int:
    return -(-m // tile.m) * -(-n // tile.n)


def plans(rule: str, m: int, n: int, k: int, sm_count: int) -> Iterator[Plan]:
    """Splitting serves to fill a few waves of small tiles, and leaves no program without work."""
    tiles, most_programs = [*RULES[rule]], 3 * sm_count
    if rule == INT4_RULE:  # the smallest that holds the tokens, so that few are compiled
        tiles, most_programs = ([t for t in tiles if m <= t.m] or tiles[-1:])[:1], 8 * sm_count
    for tile in tiles:
        yield Plan(tile)
        steps, most = -(-k // tile.k), most_programs // max(_tiles(tile, m, n), 1)
        for split in range(2, min(most_parts(tile), most) + 1):
            if (split - 1) * -(-steps // split) < steps:
                yield Plan(tile, split)


def _overlapped(*times: float, power: float = 4) -> float:
    """Their sum at a power of 1, tending to the longest as the power grows."""
    return float(sum(each**power for each in times) ** (1 / power))


def cycles(rule: str, plan: Plan, m: int, n: int, k: int, sm_count: int, costs: Costs) -> float:
    """The busiest SM's steps along k or DRAM's bytes, and then the sum of the parts."""
    (tile, split), rest = plan, widths(plan.tile)[1]
    turns = -(-_tiles(tile, m, n) * split // sm_count)
    b_bytes = 0.5 if rule == INT4_RULE else 2
    columns = tile.n + (16 if rest == 32 else 0)  # so few wait for A to come from shared memory
    step = tile.k * _overlapped(
        tile.m * columns / costs.products_per_cycle,
        (2 * tile.m + b_bytes * tile.n) / costs.load_bytes_per_cycle,
        tile.n / costs.unpacked_per_cycle if rule == INT4_RULE else 0,
    )
    wait = step + costs.group_wait_cycles if rule == INT4_RULE else 0
    busiest = -(-k // (split * tile.k)) * _overlapped(turns * step, wait)
    busiest += turns * costs.tile_cycles + (turns - 1) * bool(rest) * costs.refill_cycles
    dram = (2 * m * (k + n) + b_bytes * k * n) / costs.dram_bytes_per_cycle
    summing = costs.sum_cycles + 8 * split * m * n / costs.l2_bytes_per_cycle
    return _overlapped(busiest, dram, power=costs.dram_overlap) + (split > 1) * summing


@lru_cache(maxsize=4096)
def best_plan(rule: str, m: int, n: int, k: int, sm_count: int) -> Plan:
    shape, costs = (m, n, k, sm_count), Costs()
    return min(plans(rule, *shape), key=lambda plan: cycles(rule, plan, *shape, costs))


def why_no_plan(rule: str, dtype: str, capability: tuple[int, int]) -> str | None:
    if dtype not in ("fp16", "bf16"):
        return f"this kernel takes fp16 and bf16, not {dtype}"
    if rule != INT4_RULE and not uses_tma(dtype, capability):
        return "this kernel loads through TMA, which our matmul does on Hopper only"
    return None


def chosen_plan(
    plan: str | Plan,
    rules: list[str],
    shape: tuple[int, int, int],
    dtype: str,
    sm_count: int,
    capability: tuple[int, int],
) -> Plan:
    """The choice of the rule that a caller names, or the caller's own plan once it is checked."""
    if not isinstance(plan, Plan):
        if plan not in rules:
            raise ValueError(f"the plan must be {', '.join(rules)} or a Plan, got {plan!r}")
    elif not 1 <= plan.split <= (most := most_parts(plan.tile)):
        raise ValueError(f"this tile takes a split of 1 to {most}, got {plan.split}")
    if reason := why_no_plan(rules[0], dtype, capability):
        raise ValueError(reason)
    return plan if isinstance(plan, Plan) else best_plan(plan, *shape, sm_count)
