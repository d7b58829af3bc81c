"""How decode attention splits a context among programs, by rule.

Free of torch and Triton: the cost model asks the same rule that the launcher does.
"""

from functools import lru_cache

MAX_SPLITS = 64
QUERY_BLOCK = 16  # query heads that one program serves: the fewest rows that tensor cores take
_SHORTEST_SPLIT = 256  # tokens; merging a shorter one costs more than sharing it out saves
_START_TOKENS = 165  # what a program could have read in the time that it takes to start and end


@lru_cache(maxsize=1024)
def decode_splits(batch: int, heads: int, kv_heads: int, context: int, sm_count: int) -> int:
    """The number of splits whose waves of programs finish soonest."""
    programs = batch * kv_heads * -(-heads // kv_heads // QUERY_BLOCK)

    def duration(splits: int) -> float:
        waves, merges = -(-programs * splits // sm_count), splits > 1
        return waves * context / splits + (waves + merges) * _START_TOKENS

    return min(range(1, max(1, min(MAX_SPLITS, context // _SHORTEST_SPLIT)) + 1), key=duration)
