"""What PyTorch's fused attention backends allocate besides their results."""

from perfcore.analytic.attention import AttentionShape
from perfcore.analytic.matmul import ceil_div, round_up

_CUDNN_FIXED_BYTES = 256


def _flash_splits(shape: AttentionShape, sm_count: int) -> int:
    """How many ways FlashAttention-2 splits the keys when the queries alone cannot fill the SMs.

    It takes the fewest splits that fill their waves at least 85% as well as the best choice does.
    """
    programs, slots = shape.batch * shape.heads * ceil_div(shape.seq, 64), 2 * sm_count
    if programs >= 0.8 * slots:
        return 1
    key_block = 256 if shape.head_dim <= 64 else 128 if shape.head_dim <= 128 else 64
    blocks = ceil_div(shape.seq, key_block)
    filled = {
        splits: programs * splits / round_up(programs * splits, slots)
        for splits in range(1, min(128, slots, blocks) + 1)
        if splits == 1 or ceil_div(blocks, splits) != ceil_div(blocks, splits - 1)
    }
    return next(splits for splits, share in filled.items() if share >= 0.85 * max(filled.values()))


def flash_workspace_bytes(shape: AttentionShape, sm_count: int, *, backward: bool) -> int:
    padded_dim = round_up(shape.head_dim, 32 if shape.head_dim <= 128 else 64)
    if backward:
        padded_rows = shape.batch * shape.heads * round_up(shape.seq, 128)
        fp32_bytes = 4 * padded_rows * (padded_dim + 1)  # the dQ accumulator and each row's O·dO
        transposed = 2 * shape.query_bytes if shape.heads > 1 and shape.seq > 1 else 0  # O and dO
        per_query_head = 2 * shape.query_bytes if shape.grouped else 0  # dK and dV before summing
        return fp32_bytes + transposed + per_query_head
    splits = _flash_splits(shape, sm_count)
    partial_bytes = 4 * splits * shape.query_rows * (padded_dim + 1) if splits > 1 else 0
    return 4 * shape.query_rows + partial_bytes  # each row's log-sum-exp, and the splits' results


def cudnn_workspace_bytes(shape: AttentionShape, *, backward: bool) -> int:
    if not backward:
        return _CUDNN_FIXED_BYTES
    per_query_head = 2 * shape.query_bytes if shape.grouped else 0
    return _CUDNN_FIXED_BYTES + 4 * shape.query_rows * (shape.head_dim + 1) + per_query_head
