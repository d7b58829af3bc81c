"""What is true of each family of kernels on one architecture, in cycles and ratios.

These numbers describe code, where a card's constants describe hardware, so calibration leaves
them alone. `scripts/fit_kernels.py` writes one file here for each architecture. A number that the
timings do not call for is left out, and takes its default below. `scripts/fit_operators.py` writes
operators.toml, for PyTorch's and cuDNN's operators, which all architectures share.
"""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FOLDER = Path(__file__).parent
_STAND_IN = "hopper"  # for an architecture that has no file
OPERATORS = FOLDER / "operators.toml"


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


class AlignmentFit(NamedTuple):
    """How much longer a tile's loads and stores take, where rows are aligned to so many bytes."""

    load_slowdown: float = 1
    store_slowdown: float = 1


class ElementwiseFit(NamedTuple):
    latency_cycles: float = 0
    element_cycles: float = 0  # of one SM
    bandwidth_share: float = 1  # of a copy's
    row_cycles: float = 0  # the least that a row takes, however short
    row_latency_cycles: float = 0  # more latency, for each 4096 elements in a row
    step_cycles: float = 0  # of one SM, for each step of an inner loop


class ConvolutionFit(NamedTuple):
    """A family of cuDNN's implicit GEMMs. Shares are of the card's constant of that name."""

    latency_cycles: float = 0
    tile_cycles: float = 0
    slice_cycles: float = 0  # finding the addresses of a tile's next slice of K
    math_share: float = 1
    load_share: float = 1
    store_share: float = 1
    bandwidth_share: float = 1
    overlap: float = 3  # of a tile's arithmetic and loads
    dram_overlap: float = 3


class AttentionFit(NamedTuple):
    latency_cycles: float = 0
    program_cycles: float = 0  # its first loads and its last store, at a head size of 128
    score_cycles: float = 0  # softmax's instructions, which partly overlap the products
    mask_cycles: float = 0  # more for each score, where the length is not a whole number of blocks
    diagonal_keys: float = 0  # that a causal row computes in vain
    tail_share: float = 1  # of the last wave's idle time that counts
    alone_share: float = 1  # the longest program's time when it has an SM to itself
    dram_overlap: float = 3
    extra_passes: float = 0  # the traffic of its helper kernels, as a share of its own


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


class MemoryFit(NamedTuple):
    """What all elementwise kernels share: how they meet L2, and hide their waits."""

    overlap: float = 3  # of their traffic and their instructions
    latency_overlap: float = 3
    l2_kept_share: float = 1  # the size of tensor, in L2s, of which half is still there
    first_miss_l2s: float = 0  # where the timer's rotating inputs begin to miss L2
    miss_span_share: float = 1  # and how much further, in L2s, until they all do
    hit_saving: float = 0  # of the DRAM latency, for a tensor that is still in L2
    warm_saving: float = 0  # of a kernel's own latency, where all of its data stays in L2


TABLES: Mapping[str, Any] = {
    "gemm": GemmFit,
    "alignment": AlignmentFit,
    "elementwise": ElementwiseFit,
    "attention": AttentionFit,
    "scores": ScoreFit,
    "convolution": ConvolutionFit,
    "decode": DecodeFit,
    "memory": MemoryFit,
}


@dataclass(frozen=True)
class Fit:
    gpu: str  # the catalogue's key of the card whose `constants` calibrations start from
    capability: tuple[int, int]
    constants: Mapping[str, float]
    spreads: Mapping[str, float]  # as `Card.spreads`
    gemm: Mapping[str, GemmFit]
    alignment: Mapping[str, AlignmentFit]
    elementwise: Mapping[str, ElementwiseFit]
    attention: Mapping[str, AttentionFit]
    scores: Mapping[str, ScoreFit]
    convolution: Mapping[str, ConvolutionFit]
    decode: Mapping[str, DecodeFit]
    memory: Mapping[str, MemoryFit]  # one entry, "all"


def parse(text: str) -> Fit:
    """An architecture's file, with the operators' entries where it has none of its own."""
    fields = tomllib.loads(text)
    for name, entries in tomllib.loads(OPERATORS.read_text("utf-8")).items():
        fields[name] = entries | fields.get(name, {})
    for name, entry in TABLES.items():
        fields[name] = {key: entry(**numbers) for key, numbers in fields.get(name, {}).items()}
    return Fit(**fields | {"capability": tuple(fields["capability"])})


@cache
def fit_for(capability: tuple[int, int]) -> Fit:
    paths = (path for path in FOLDER.glob("*.toml") if path != OPERATORS)
    fits = {path.stem: parse(path.read_text("utf-8")) for path in paths}
    return next((fit for fit in fits.values() if fit.capability == capability), fits[_STAND_IN])
