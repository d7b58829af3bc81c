"""How the int4 layer on Hopper divides its work: a tile, and who shares its sum along k.

Free of torch and Triton: the cost model asks the same rule that the launcher does.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from perfcore.kernels.groups import GROUP

STEP = 2 * GROUP  # along k
WARP_ROWS = 16
FEW_TOKENS = 4  # the most that _int4_few_tokens.cu takes
_FEW_TOKENS_WARPS = 32  # on an SM, at 64 registers a thread


class Int4Tile(NamedTuple):
    tokens: int
    rows: int
    ways: int  # teams of warps in a block, which take the steps in turn
    stages: int
    blocks_per_sm: int

    @property
    def warps(self) -> int:
        return self.ways * self.rows // WARP_ROWS

    @property
    def shared_bytes(self) -> int:
        """Each warp's sums, or else the stages with their barriers."""
        if not self.stages:
            return self.warps * self.tokens * self.rows * 4
        return self.stages * (STEP * (self.rows // 2 + 2 * self.tokens) + 16) + 8

    def needed(self, m: int, n: int) -> int:
        return -(-m // self.tokens) * -(-n // self.rows)


# Of _int4_many_tokens.cu. Each width has tiles for layers of few, some and many rows.
TILES = (
    *(Int4Tile(16, 64, 2, 6, 2), Int4Tile(16, 128, 1, 4, 2), Int4Tile(16, 192, 1, 4, 1)),
    *(Int4Tile(32, 64, 2, 4, 2), Int4Tile(32, 128, 1, 3, 2), Int4Tile(32, 192, 1, 4, 1)),
    *(Int4Tile(64, 64, 2, 4, 1), Int4Tile(64, 64, 1, 2, 2), Int4Tile(64, 192, 1, 3, 1)),
    *(Int4Tile(128, 128, 1, 2, 1), Int4Tile(128, 192, 1, 2, 1)),
)


class Load(NamedTuple):
    """What the busiest SM does. Each count has its cost in cycles."""

    steps: float  # of all its warps
    waits: float  # the steps of those that run one after another
    rounds: float  # of blocks, each of which starts with empty stages and ends with its stores
    merges: float  # of 64 rows of split sums


# By a tile's tokens. Fitted to the times of rival plans on an H200, for ranking them only.
_CYCLES = {
    16: Load(110, 240, 4700, 680),
    32: Load(120, 260, 5100, 780),
    64: Load(130, 800, 5500, 1800),
    128: Load(290, 330, 6800, 2700),
}


class Int4Plan(NamedTuple):
    tile: Int4Tile
    split: int = 1  # blocks in a cluster

    def busiest_blocks(self, m: int, n: int, sm_count: int) -> int:
        """A cluster stays within one GPC, so clusters of 4 or 8 reach only 120 of 132 SMs."""
        reached = sm_count if self.split <= 2 else max(1, sm_count * 10 // 11)
        return -(-self.tile.needed(m, n) * self.split // reached)

    def load(self, m: int, n: int, k: int, sm_count: int) -> Load:
        (tile, split), blocks = self, self.busiest_blocks(m, n, sm_count)
        steps, rounds = -(-k // (STEP * split)), -(-blocks // tile.blocks_per_sm)
        waits, merges = rounds * -(-steps // tile.ways), rounds * (split > 1) * tile.rows / 64
        return Load(blocks * steps * tile.rows / WARP_ROWS, waits, rounds, merges)


def why_simple(bits: int, dtype: str, capability: tuple[int, int]) -> str | None:
    """Why `linear` has only its Triton kernels for a layer, if so."""
    if bits != 4 or dtype not in ("fp16", "bf16"):
        return "the CUDA C++ kernels take 4-bit weights with fp16 or bf16 inputs"
    return None if capability == (9, 0) else "the CUDA C++ kernels need Hopper"


def _few_tokens_plan(n: int, k: int, sm_count: int) -> Int4Plan:
    """As many warps as let every block run at once, but for those that would save no step."""
    steps, blocks = -(-k // STEP), -(-n // (WARP_ROWS * sm_count))
    each = -(-steps // max(1, _FEW_TOKENS_WARPS // blocks))
    warps = -(-steps // each)
    return Int4Plan(Int4Tile(FEW_TOKENS, WARP_ROWS, warps, 0, _FEW_TOKENS_WARPS // warps))


def many_tokens_plans(m: int, k: int) -> Iterator[Int4Plan]:
    """The narrowest tiles that hold the tokens, or any from 64 tokens up.

    Teams add their parts with the instructions of a cluster, so they need two blocks or more.
    """
    width = next((each for each in (16, 32, 64) if m <= each), None)
    for tile in TILES:
        if tile.tokens == width or (width is None and tile.tokens >= 64):
            splits = [split for split in (1, 2, 4, 8) if tile.ways <= split <= -(-k // STEP)]
            yield from (Int4Plan(tile, split) for split in splits)


@lru_cache(maxsize=4096)
def int4_plan(m: int, n: int, k: int, sm_count: int) -> Int4Plan:
    if m <= FEW_TOKENS and n >= WARP_ROWS and k % GROUP == 0:
        return _few_tokens_plan(n, k, sm_count)

    def cycles(plan: Int4Plan) -> float:
        counts = zip(plan.load(m, n, k, sm_count), _CYCLES[plan.tile.tokens], strict=True)
        return sum(count * each for count, each in counts)

    return min(many_tokens_plans(m, k), key=cycles)
