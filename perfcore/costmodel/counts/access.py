"""How threads meet an SM and its memory: lanes, sectors, caches and register tiles."""

from perfcore.costmodel.counts.matmul import ceil_div

SECTOR_BYTES = 32  # the least that L2 hands to an SM
FETCH_BYTES = 64  # what DRAM hands to L2 by default

# L1 and shared memory together, from the CUDA programming guide. The rest have 128 KiB.
_L1_KIB = {(7, 5): 96, (8, 0): 192, (9, 0): 256, (10, 0): 256}
# A cache answers everything up to the first share of its size, and nothing from the second.
# Large cards keep a copy of a line in each half of L2, so its edge begins early.
_L1_EDGE, _L2_EDGE = (0.75, 1.1), (0.5, 1.2)


def blocks_touched(count: int, stride_bytes: int, block_bytes: int) -> int:
    """How many aligned blocks hold the starts of `count` elements that lie a stride apart."""
    return min(count, (count - 1) * stride_bytes // block_bytes + 1)


def l1_bytes(capability: tuple[int, int]) -> int:
    return _L1_KIB.get(capability, 128) * 1024


def fp32_lanes(capability: tuple[int, int]) -> int:
    """The multiply-adds that one SM does in a cycle."""
    return 64 if capability <= (8, 0) else 128


def _hit_share(sizes: float, edge: tuple[float, float]) -> float:
    return min(max((edge[1] - sizes) / (edge[1] - edge[0]), 0.0), 1.0)


def l1_hit_share(working_set_bytes: int, capability: tuple[int, int]) -> float:
    return _hit_share(working_set_bytes / l1_bytes(capability), _L1_EDGE)


def l2_hit_share(working_set_bytes: int, l2_bytes: int) -> float:
    return _hit_share(working_set_bytes / l2_bytes, _L2_EDGE)


def thread_intensity(rows: int, cols: int, k: int, element_bytes: int) -> float:
    """FLOPs for each byte that a thread loads or stores, for a tile of rows × cols results."""
    return 2 * k * rows * cols / (element_bytes * ((rows + cols) * k + rows * cols))


def busiest_sm_blocks(size: int, block_rows: int, block_cols: int, sm_count: int) -> int:
    return ceil_div(ceil_div(size, block_rows) * ceil_div(size, block_cols), sm_count)
