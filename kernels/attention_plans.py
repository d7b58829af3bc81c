"""How attention's Hopper kernels divide their work, by rule.

Free of torch and Triton: the cost model asks the same rules that the launchers do.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple

STRIP = 64  # the rows of one warpgroup's product


class ForwardTile(NamedTuple):
    keys: int  # at each step
    strips: int  # of queries, one for each consumer warpgroup


# By the padded head size. Three consumers hide softmax best, where their registers allow it.
FORWARD_TILES = {64: ForwardTile(128, 3), 128: ForwardTile(80, 3), 256: ForwardTile(80, 2)}
# The keys that a block of the backward pass owns, and the queries that it takes at each step.
BACKWARD_TILES = {64: (128, 128), 128: (128, 64), 256: (64, 64)}
# As the queries that such a block gets through in the same time:
_START_ROWS = 128  # its first loads and its last stores
_SUM_ROWS = 128  # adding its dK and dV to those of other blocks
_SUM_LAUNCH_ROWS = 512  # starting the kernel that does so
_TAIL_SHARE = 0.3  # of the longest block: what unequal ones leave idle at the end


def why_not_specialized(dtype: str, head_dim: int, capability: tuple[int, int]) -> str | None:
    if capability != (9, 0):
        return "its warpgroup instructions need a Hopper GPU, such as an H100"
    if dtype not in ("fp16", "bf16") or head_dim % 8:
        return "it takes fp16 and bf16, with a head_dim that is a multiple of 8"
    return None


def width(head_dim: int) -> int:
    """The size that a head is padded to."""
    return next(size for size in FORWARD_TILES if size >= head_dim)


def forward_tiles(heads: int, group: int, seq: int, head_dim: int) -> int:
    """`heads` counts query heads across the batch. Those of one KV head share tiles."""
    strips = -(-seq // STRIP) * group
    return heads // group * -(-strips // FORWARD_TILES[width(head_dim)].strips)


@lru_cache(maxsize=1024)
def shared_heads(heads: int, group: int, seq: int, head_dim: int, causal: bool, sms: int) -> int:
    """How many of a KV head's query heads one block of the backward pass takes.

    With fewer than all, each part has a dK and a dV of its own, to be summed afterwards. With too
    many, there are too few blocks to keep every SM busy to the end.
    """
    blocks = heads * -(-seq // BACKWARD_TILES[width(head_dim)][0])

    def duration(share: int) -> float:
        waves, longest = blocks / share / sms, share * seq + _START_ROWS
        summing = (_SUM_LAUNCH_ROWS + waves * _SUM_ROWS) * (share < group)
        if not causal:
            return ceil(waves) * longest + summing
        return max(waves * (longest - share * seq / 2) + _TAIL_SHARE * longest, longest) + summing

    return min((share for share in range(1, group + 1) if group % share == 0), key=duration)
