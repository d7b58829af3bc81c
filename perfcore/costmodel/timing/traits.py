"""What is true of a family of kernels on any card, in cycles and ratios.

These describe code, where a `Card`'s constants describe hardware, so calibration leaves them
alone. `scripts/fit_traits.py` fits them, and writes `fitted.py`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


class Path(NamedTuple):
    """A family of matmul kernels. Shares are of the card's constant of that name."""

    latency_cycles: float  # filling the pipeline and draining it
    tile_cycles: float  # for each tile, besides its loads, arithmetic and stores
    math_share: float  # above 1 where SMs that are not all busy stay under the power limit
    load_share: float
    store_share: float
    overlap: float  # of a tile's arithmetic and loads, as `overlapped` takes it
    dram_overlap: float
    merge_cycles: float  # the kernel that adds up a split K
    merge_passes: float  # over the fp32 partial results


class Streaming(NamedTuple):
    family: str
    latency_cycles: float
    element_cycles: float  # of one SM
    bandwidth_share: float  # of a copy's
    row_cycles: float  # the least that a row takes, however short
    row_latency_cycles: float  # more latency, for each 4096 elements in a row


class Attending(NamedTuple):
    block: int  # rows that a program owns
    latency_cycles: float
    program_cycles: float  # its first loads and its last store, at a head size of 128
    score_cycles: float  # softmax's instructions, which partly overlap the products
    mask_cycles: float  # more for each score, where the length is not a whole number of blocks
    diagonal_keys: float  # that a causal row computes in vain
    tail_share: float  # of the last wave's idle time that counts
    alone_share: float  # the longest program's time when it has an SM to itself
    dram_overlap: float
    extra_passes: float  # the traffic of its helper kernels, as a share of its own


class Decoding(NamedTuple):
    latency_cycles: float
    program_cycles: float
    token_cycles: float
    element_cycles: float
    tail_share: float
    bandwidth_share: float
    dram_overlap: float
    merge_cycles: float
    split_cycles: float  # the merge's, for each split


@dataclass(frozen=True)
class Traits:
    paths: Mapping[str, Path]
    slower_loads: Mapping[int, float]  # by the bytes that rows are aligned to
    slower_stores: Mapping[int, float]
    slower_odd_n: float  # an observed slowdown of the 2-byte path where only N is odd
    streams: Mapping[str, Streaming]
    stream_overlap: float
    latency_overlap: float
    l2_kept_share: float  # the size of tensor, in L2s, of which half is still there
    first_miss_share: float  # of L2: where the timer's rotating inputs begin to miss it
    miss_span_share: float  # and how much further until they all do
    hit_saving: float  # of the DRAM latency, for such a tensor
    warm_saving: float  # of a kernel's own latency, where all of its data stays in L2
    attention: Mapping[str, Attending]
    decode: Mapping[str, Decoding]
    spreads: Mapping[str, float]  # as `Card.spreads`, on the card that these were fitted on
