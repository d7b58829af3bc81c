"""The one pricer: from a list of kernels and a card to a time and its range."""

from collections.abc import Iterable
from dataclasses import dataclass

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import (
    DecodeAttention,
    Effects,
    Elementwise,
    FusedAttention,
    Gemm,
    ImplicitGemm,
    Int4Linear,
    KernelCall,
    Matvec,
    Timing,
)
from perfcore.costmodel.timing.attention import attention_timing, decode_timing
from perfcore.costmodel.timing.convolution import convolution_timing
from perfcore.costmodel.timing.elementwise import elementwise_timing
from perfcore.costmodel.timing.gemm import gemm_timing
from perfcore.costmodel.timing.int4 import int4_timing
from perfcore.costmodel.timing.matvec import matvec_timing

# What a model's code takes in Python for each kernel, over one bare operator's launch. It is the
# KV cache experiment's decoder's, and varies by half with the host.
MODEL_PYTHON_RATIO = 4
# The share of a launch's cost that lies between kernels, where a profiler does not count it.
GAP_SHARE = 0.4


@dataclass(frozen=True)
class Prediction:
    """A time, split by what the kernels wait for."""

    launch_s: float
    memory_s: float  # spent in memory-bound kernels
    compute_s: float  # spent in compute-bound kernels
    # A modelled card's 90% range. With ceilings alone: launch, traffic and arithmetic all
    # overlapping, and none of them.
    low_s: float
    high_s: float
    idle_s: float = 0.0  # the part of `launch_s` in which no kernel runs
    basis: str = "datasheet"  # what most of its time rests on: a key of `card.BASES`

    @property
    def time_s(self) -> float:
        return self.launch_s + self.memory_s + self.compute_s

    @property
    def kernel_time_s(self) -> float:
        """The sum of the kernels' durations, as a profiler gives it."""
        return self.time_s - self.idle_s

    @property
    def parts_s(self) -> dict[str, float]:
        return {"memory": self.memory_s, "compute": self.compute_s, "launch": self.launch_s}

    @property
    def limit(self) -> str:
        return max(("launch", "memory", "compute"), key=self.parts_s.__getitem__)


def can_price(call: KernelCall, card: Card) -> bool:
    """Whether the card has the rates that this kernel needs.

    One that is elementwise, or has no arithmetic, is memory-bound and needs no fp32 rate.
    """
    if not (card.modelled or card.ceilings):
        return False
    memory_bound = isinstance(call.kernel, Elementwise) or not call.flops
    return call.unit in card.flops_per_s or (memory_bound and call.unit == "fp32")


def gap_s(card: Card) -> float:
    """Between one kernel's end and the next one's start."""
    return GAP_SHARE * (card.constants["launch_s"] if card.modelled else card.launch_s)


def _compute_s(call: KernelCall, card: Card) -> float:
    return call.flops / rate if (rate := card.flops_per_s.get(call.unit)) else 0.0


def kernel_timing(call: KernelCall, card: Card, effects: Effects = Effects.MISALIGNMENT) -> Timing:
    """One launch on a modelled card.

    A kernel that is not described, or is far from its usual use, gets the card's best rates.
    """
    kernel, traffic_bytes = call.kernel, call.traffic_bytes
    if isinstance(kernel, Gemm):
        return gemm_timing(kernel, card, effects)
    if isinstance(kernel, Elementwise):
        timing = elementwise_timing(kernel, traffic_bytes, card, effects)
    elif isinstance(kernel, Int4Linear):
        timing = int4_timing(kernel, traffic_bytes, card, effects)
    elif isinstance(kernel, Matvec):
        timing = matvec_timing(traffic_bytes, card)
    elif isinstance(kernel, ImplicitGemm):
        timing = convolution_timing(kernel, call.unit, traffic_bytes, card, effects)
    elif isinstance(kernel, FusedAttention):
        timing = attention_timing(kernel, call.unit, traffic_bytes, card, effects)
    elif isinstance(kernel, DecodeAttention):
        timing = decode_timing(kernel, traffic_bytes, card, effects)
    else:
        memory_s = traffic_bytes / card.constants["dram_bytes_per_s"]
        timing = Timing("unmodelled", card.start_s(traffic_bytes), memory_s, True)
    if (compute_s := _compute_s(call, card)) > timing.work_s:
        return Timing("unmodelled", timing.launch_s, compute_s, False)
    return timing


def predict(
    kernels: Iterable[KernelCall],
    card: Card,
    *,
    python_s: float = 0.0,
    sustained: bool = False,
    effects: Effects = Effects.MISALIGNMENT,
) -> Prediction | None:
    """The kernels run one after another. None where the card lacks a rate that one needs.

    `python_s` is what Python takes for each launch, where there is no CUDA graph: the call cannot
    end before they are all issued. `sustained` is for a card that never rests, and so runs at its
    power cap. The range is each kernel's, weighted by their times.
    """
    launch_s = memory_s = compute_s = low_s = high_s = host_s = gaps_s = 0.0
    resting_s = {card.basis: 0.0}
    for call in kernels:
        if not can_price(call, card):
            return None
        if card.modelled:
            family, start_s, work_s, memory_bound = kernel_timing(call, card, effects)
            if sustained and call.unit != "fp32":  # only tensor cores draw enough power
                whole_card_s = _compute_s(call, card) * card.sm_share
                work_s = max(work_s, whole_card_s / card.constants["sustained_share"])
            high_s += call.count * (start_s + work_s) * card.spreads[family]
            basis = card.basis_of(family)
            resting_s[basis] = resting_s.get(basis, 0) + call.count * (start_s + work_s)
        else:
            assert card.ceilings is not None
            moving_s = call.traffic_bytes / card.ceilings.bandwidth_bytes_per_s
            start_s, computing_s = card.launch_s, _compute_s(call, card)
            work_s, memory_bound = max(moving_s, computing_s), moving_s >= computing_s
            low_s += call.count * max(start_s, work_s)
            high_s += call.count * (start_s + moving_s + computing_s)
        launch_s += call.count * start_s
        gaps_s += call.count * gap_s(card)
        host_s += call.count * python_s
        if memory_bound:
            memory_s += call.count * work_s
        else:
            compute_s += call.count * work_s

    kernels_s = launch_s + memory_s + compute_s
    time_s = max(kernels_s, host_s)
    if not card.modelled:
        low_s, high_s = max(low_s, host_s), high_s + host_s
    elif time_s:
        spread = card.spreads["unmodelled"] if host_s > kernels_s else high_s / kernels_s
        low_s, high_s = time_s / spread, time_s * spread
    waiting_s = time_s - kernels_s
    idle_s, basis = gaps_s + waiting_s, max(resting_s, key=resting_s.__getitem__)
    return Prediction(launch_s + waiting_s, memory_s, compute_s, low_s, high_s, idle_s, basis)
