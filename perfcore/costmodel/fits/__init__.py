"""What is true of each family of kernels on one architecture, in cycles and ratios.

These numbers describe code, where a card's constants describe hardware, so calibration leaves
them alone. A number that the timings do not call for is left out, and takes its default below.

Three files make Hopper's fit: hopper.toml (from `scripts/fit_kernels.py`), operators.toml
(`scripts/fit_operators.py`) and hopper-vllm.toml. `scripts/fit_architectures.py` writes the last,
and a file for each other architecture, which holds only what differs from Hopper's.
"""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
HOPPER = "hopper"
OPERATORS = FOLDER / "operators.toml"
# The compute capabilities of each architecture's cards.
ARCHITECTURES = {
    "volta": ((7, 0),),
    "turing": ((7, 5),),
    "ampere": ((8, 0),),
    "ada": ((8, 9),),
    HOPPER: ((9, 0),),
    "blackwell": ((10, 0), (10, 3)),
    "rtx-blackwell": ((12, 0), (12, 1)),
}
# The A10 and the GeForce 30s are Ampere by name, but their SMs and memory are built as Ada's are.
_BUILT_AS = {(8, 6): (8, 9), (8, 7): (8, 9)}


class GemmFit(NamedTuple):
    """A family of GEMM kernels. Shares are of the card's constant of that name."""

    latency_cycles: float = 2000  # filling the pipeline and draining it
    tile_cycles: float = 0  # for each tile, besides its loads, arithmetic and stores
    math_share: float = 1  # above 1 where SMs that are not all busy stay under the power limit
    load_share: float = 1
    store_share: float = 1
    overlap: float = 3  # of a tile's arithmetic and loads, as `overlapped` takes it
    dram_overlap: float = 3
    merge_cycles: float = 0  # the kernel that adds up a split K
    merge_passes: float = 0  # over the fp32 partial results
    slice_cycles: float = 0  # the least that loading a slice of K takes, however small the tile
    stall_cycles: float = 0  # the wait for each slice, where narrow loads are not pipelined
    transposed_slowdown: float = 1  # of B's loads, in tf32
    tail_share: float = 1  # of the last wave's idle time that counts
    bandwidth_share: float = 1
    paging_share: float = 0  # more DRAM time for each 128 rows that a tile reads at once
    power_overlap: float = 100  # of arithmetic and DRAM traffic, under the power limit
    reread_passes: float = 0  # over each wave's operands, where L2 cannot hold the smaller one
    l2_kept_share: float = 0  # the size of A and C, in L2s, of which half stays there when warm


class AlignmentFit(NamedTuple):
    """How much longer a tile's loads and stores take, where rows are aligned to so many bytes."""

    load_slowdown: float = 1
    store_slowdown: float = 1
    dram_slowdown: float = 1  # with TMA


class ElementwiseFit(NamedTuple):
    latency_cycles: float = 0
    element_cycles: float = 0  # of one SM
    bandwidth_share: float = 1  # of a copy's
    row_cycles: float = 0  # the least that a row takes, however short
    row_latency_cycles: float = 0  # more latency, for each 4096 elements in a row
    step_cycles: float = 0  # of one SM, for each step of an inner loop


class ConvolutionFit(NamedTuple):
    """A family of cuDNN's implicit GEMMs. Their arithmetic runs at the card's matmul rate."""

    latency_cycles: float = 0
    tile_cycles: float = 0  # filling its pipeline and storing its result
    slice_cycles: float = 0  # finding the addresses of a tile's next slice of K
    load_share: float = 1  # of the card's constant of that name
    bandwidth_share: float = 1
    dram_overlap: float = 3


class AttentionFit(NamedTuple):
    latency_cycles: float = 0
    program_cycles: float = 0  # its first loads and its last store, at a head size of 128
    score_cycles: float = 0  # softmax's instructions, which partly overlap the products
    mask_cycles: float = 0  # more for each score, where the length is not a whole number of blocks
    causal_cycles: float = 0  # and where it is causal
    diagonal_keys: float = 0  # that a causal row computes in vain
    tail_share: float = 1  # of the last wave's idle time that counts
    alone_share: float = 1  # the longest program's time when it has an SM to itself
    dram_overlap: float = 3
    extra_passes: float = 0  # the traffic of its helper kernels, as a share of its own
    group_passes: float = 0  # over each query head's dK and dV, where a group's are summed
    math_share: float = 1  # of the matmul rate, where no constant of the card gives it
    turn_cycles: float = 0  # for one block of keys to add to dQ, and pass the turn on


class ScoreFit(NamedTuple):
    """What a bias, dropout or a slower kernel adds to attention."""

    score_cycles: float = 0
    program_cycles: float = 0
    math_share: float = 1


class DecodeFit(NamedTuple):
    latency_cycles: float = 0
    program_cycles: float = 0
    token_cycles: float = 0
    element_cycles: float = 0
    tail_share: float = 1
    bandwidth_share: float = 1
    dram_overlap: float = 3
    merge_cycles: float = 0
    split_cycles: float = 0  # the merge's, for each split
    partial_cycles: float = 0  # to store and reload a program's result, at a head size of 128


class Int4Fit(NamedTuple):
    """Our int4 layer's tiles of one width. `int4_plans.Load` counts what the cycles are for."""

    latency_cycles: float = 0
    alone_cycles: float = 0  # more latency, where one block fills an SM
    warp_cycles: float = 0  # of one SM, for one warp's step along K
    wait_cycles: float = 0
    round_cycles: float = 0
    merge_cycles: float = 0
    dram_overlap: float = 3


class MemoryFit(NamedTuple):
    """What all elementwise kernels share: how they meet L2, and hide their waits."""

    overlap: float = 3  # of their traffic and their instructions
    latency_overlap: float = 3
    l2_kept_share: float = 1  # the size of tensor, in L2s, of which half is still there
    first_miss_l2s: float = 0  # where the timer's rotating inputs begin to miss L2
    miss_span_share: float = 1  # and how much further, in L2s, until they all do
    hit_saving: float = 0  # of the DRAM latency, for a tensor that is still in L2
    warm_saving: float = 0  # of a kernel's own latency, where all of its data stays in L2
    ragged_cycles: float = 0  # for a partly filled last block, which has no wide loads


TABLES: Mapping[str, Any] = {
    "gemm": GemmFit,
    "alignment": AlignmentFit,
    "elementwise": ElementwiseFit,
    "attention": AttentionFit,
    "scores": ScoreFit,
    "convolution": ConvolutionFit,
    "decode": DecodeFit,
    "int4": Int4Fit,
    "memory": MemoryFit,
}


class TimedCard(NamedTuple):
    """A card that public timings cover."""

    families: Sequence[str]  # as `Fit.spreads` names them
    constants: Mapping[str, float]  # those that were fitted to its timings


@dataclass(frozen=True)
class Fit:
    gpu: str  # the catalogue's key of the card whose `constants` calibrations start from
    architecture: str
    constants: Mapping[str, float]
    spreads: Mapping[str, float]  # as `Card.spreads`
    gemm: Mapping[str, GemmFit]
    alignment: Mapping[str, AlignmentFit]
    elementwise: Mapping[str, ElementwiseFit]
    attention: Mapping[str, AttentionFit]
    scores: Mapping[str, ScoreFit]
    convolution: Mapping[str, ConvolutionFit]
    decode: Mapping[str, DecodeFit]
    int4: Mapping[str, Int4Fit]
    memory: Mapping[str, MemoryFit]  # one entry, "all"
    cards: Mapping[str, TimedCard] = field(default_factory=dict)

    @property
    def capabilities(self) -> Sequence[tuple[int, int]]:
        return ARCHITECTURES[self.architecture]


def parse(*texts: str) -> Fit:
    """Each file adds its entries to those of the files before it."""
    fields: dict[str, Any] = {name: {} for name in (*TABLES, "spreads", "cards")}
    for layer in map(tomllib.loads, texts):
        fields |= layer | {
            name: fields[name] | layer.get(name, {}) for name in (*TABLES, "spreads")
        }
    for name, entry in {**TABLES, "cards": TimedCard}.items():
        fields[name] = {key: entry(**numbers) for key, numbers in fields[name].items()}
    return Fit(**fields)


@cache
def named(architecture: str) -> Fit:
    names = dict.fromkeys((OPERATORS.stem, HOPPER, "hopper-vllm", architecture))
    return parse(*((FOLDER / f"{name}.toml").read_text("utf-8") for name in names))


def fit_for(capability: tuple[int, int]) -> Fit:
    """A capability that no fit covers takes the nearest one before it."""
    capability = _BUILT_AS.get(capability, capability)
    earlier = [name for name, covered in ARCHITECTURES.items() if covered[0] <= capability]
    return named(earlier[-1] if earlier else "volta")
