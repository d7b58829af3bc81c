"""How decoding splits its work among programs, by rule: attention's context, and a matrix's rows.

Free of torch and Triton: the cost model asks the same rules that the launchers do.
"""

from functools import lru_cache
from typing import NamedTuple

MAX_SPLITS = 64
QUERY_BLOCK = 16  # query heads that one program serves: the fewest rows that tensor cores take
_SHORTEST_SPLIT = 256  # tokens; merging a shorter one costs more than sharing it out saves
_START_TOKENS = 165  # what a program could have read in the time that it takes to start and end

MATVEC_BUFFERS = 3
_SM_BLOCK_BYTES = 64 * 2**10  # three of them nearly fill a Hopper SM's shared memory
_FEWEST_COLUMNS = 1024


@lru_cache(maxsize=1024)
def decode_splits(batch: int, heads: int, kv_heads: int, context: int, sm_count: int) -> int:
    """The number of splits whose waves of programs finish soonest."""
    programs = batch * kv_heads * -(-heads // kv_heads // QUERY_BLOCK)

    def duration(splits: int) -> float:
        waves, merges = -(-programs * splits // sm_count), splits > 1
        return waves * context / splits + (waves + merges) * _START_TOKENS

    return min(range(1, max(1, min(MAX_SPLITS, context // _SHORTEST_SPLIT)) + 1), key=duration)


class MatvecBlock(NamedTuple):
    rows: int
    columns: int
    programs_per_sm: int  # 0 if not even one fits


def matvec_block(k: int, element_bytes: int, gated: bool) -> MatvecBlock:
    """Whole rows, for two programs on each SM, or for one where the rows are too long for that.

    They leave no room for another. Otherwise the next kernel's programs, which start early, would
    crowd onto the SMs that come free first, and leave the others idle.
    """
    columns = max(1 << (k - 1).bit_length(), _FEWEST_COLUMNS)
    rows_per_sm = _SM_BLOCK_BYTES // (columns * element_bytes)
    rows = max(rows_per_sm // 2, 1 + gated)
    return MatvecBlock(rows, columns, rows_per_sm // rows)
