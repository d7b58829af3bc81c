"""How decode attention splits a context among programs, by rule.

Free of torch and Triton: the cost model asks the same rule that the launcher does.
"""

from functools import lru_cache

MAX_SPLITS = 64
QUERY_BLOCK = 16  # query heads that one program serves: the fewest rows that tensor cores take
_SHORTEST_SPLIT = 256  # tokens; merging a shorter one costs more than sharing it out saves


@lru_cache(maxsize=1024)
def decode_splits(batch: int, heads: int, kv_heads: int, context: int, sm_count: int) -> int:
    """The fewest splits that fill their waves of programs nearly as well as any number does."""
    programs = batch * kv_heads * -(-heads // kv_heads // QUERY_BLOCK)
    most = max(1, min(MAX_SPLITS, context // _SHORTEST_SPLIT))
    filled = {n: programs * n / -(-programs * n // sm_count) for n in range(1, most + 1)}
    return next(n for n, sms in filled.items() if sms >= 0.95 * max(filled.values()))
