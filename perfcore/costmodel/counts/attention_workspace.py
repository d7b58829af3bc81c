"""What PyTorch's fused attention backends allocate besides their results."""

from functools import lru_cache

from perfcore.costmodel.counts.attention import AttentionShape
from perfcore.costmodel.counts.matmul import ceil_div, round_up

_CUDNN_FIXED_BYTES = 256


def _padded_dim(head_dim: int) -> int:
    return round_up(head_dim, 32 if head_dim <= 128 else 64)


@lru_cache(maxsize=4096)
def flash_splits(programs: int, keys: int, head_dim: int, sm_count: int) -> int:
    """How many ways FlashAttention-2 splits the keys when the queries alone cannot fill the SMs.

    It takes the fewest splits that fill their waves at least 85% as well as the best choice does.
    """
    slots = 2 * sm_count
    if programs >= 0.8 * slots:
        return 1
    blocks = ceil_div(keys, 256 if head_dim <= 64 else 128 if head_dim <= 128 else 64)
    filled = {
        splits: programs * splits / round_up(programs * splits, slots)
        for splits in range(1, min(128, slots, blocks) + 1)
        if splits == 1 or ceil_div(blocks, splits) != ceil_div(blocks, splits - 1)
    }
    enough = 0.85 * max(filled.values())
    return next(splits for splits, share in filled.items() if share >= enough)


def flash_forward_bytes(heads: int, queries: int, keys: int, head_dim: int, sm_count: int) -> int:
    """Each query's log-sum-exp, and the splits' partial results. `heads` spans the batch."""
    splits = flash_splits(heads * ceil_div(queries, 64), keys, head_dim, sm_count)
    partial = splits * (_padded_dim(head_dim) + 1) if splits > 1 else 0
    return 4 * heads * queries * (1 + partial)


def flash_workspace_bytes(shape: AttentionShape, sm_count: int, *, backward: bool) -> int:
    heads = shape.batch * shape.heads
    if not backward:
        return flash_forward_bytes(heads, shape.seq, shape.seq, shape.head_dim, sm_count)
    # In fp32, the dQ accumulator and each row's O·dO.
    fp32_bytes = 4 * heads * round_up(shape.seq, 128) * (_padded_dim(shape.head_dim) + 1)
    transposed = 2 * shape.query_bytes if shape.heads > 1 and shape.seq > 1 else 0  # O and dO
    per_query_head = 2 * shape.query_bytes if shape.grouped else 0  # dK and dV before summing
    return fp32_bytes + transposed + per_query_head


def cudnn_workspace_bytes(shape: AttentionShape, *, backward: bool) -> int:
    if not backward:
        return _CUDNN_FIXED_BYTES
    per_query_head = 2 * shape.query_bytes if shape.grouped else 0
    return _CUDNN_FIXED_BYTES + 4 * shape.query_rows * (shape.head_dim + 1) + per_query_head
