"""A call's time from the calibrated model: each step by the model that suits its kernel."""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import (
    DecodeAttention,
    Effects,
    Elementwise,
    FusedAttention,
    Gemm,
    Timing,
)
from perfcore.costmodel.roofline import Ceilings, Cost, Prediction, Step, predict
from perfcore.costmodel.timing.attention import attention_timing, decode_timing
from perfcore.costmodel.timing.elementwise import elementwise_timing
from perfcore.costmodel.timing.gemm import gemm_timing

# What a model's code takes in Python for each kernel, over one bare operator's launch. It is the
# KV cache experiment's decoder's, and varies by half with the host.
MODEL_PYTHON_RATIO = 4


def _own_timing(step: Step, card: Card, effects: Effects) -> Timing:
    kernel, traffic_bytes = step.kernel, step.traffic_bytes
    if isinstance(kernel, Gemm):
        return gemm_timing(kernel, card, effects)
    if isinstance(kernel, Elementwise):
        return elementwise_timing(kernel, traffic_bytes, card, effects)
    if isinstance(kernel, FusedAttention):
        return attention_timing(kernel, step.unit, traffic_bytes, card, effects)
    if isinstance(kernel, DecodeAttention):
        return decode_timing(kernel, traffic_bytes, card, effects)
    memory_s = traffic_bytes / card.constants["dram_bytes_per_s"]
    return Timing("unmodelled", card.start_s(traffic_bytes), memory_s, True)


def step_timing(step: Step, card: Card, effects: Effects = Effects.MISALIGNMENT) -> Timing:
    """A kernel that is not described, or is far from its usual use, gets the card's ceilings."""
    timing = _own_timing(step, card, effects)
    compute_s = step.flops / card.constants[f"{step.unit}_flops_per_s"]
    if compute_s > timing.work_s and not isinstance(step.kernel, Gemm):
        return Timing("unmodelled", timing.launch_s, compute_s, False)
    return timing


def _power_capped_s(step: Step, card: Card) -> float:
    """The least that a step takes under sustained load, which only tensor cores draw enough for."""
    if step.unit == "fp32":
        return 0.0
    known = card.constants
    return step.flops / (known[f"{step.unit}_flops_per_s"] * known["sustained_share"])


def predict_on(
    cost: Cost,
    card: Card,
    *,
    python_s: float = 0.0,
    sustained: bool = False,
    effects: Effects = Effects.MISALIGNMENT,
) -> Prediction | None:
    """Its range is each step's, weighted by their times. None where the card lacks a dtype.

    `python_s` is what Python takes for each launch, where there is no CUDA graph.
    """
    launch_s = memory_s = compute_s = high_s = 0.0
    for step in cost.steps:
        if f"{step.unit}_flops_per_s" not in card.constants:
            return None
        family, starting_s, work_s, memory_bound = step_timing(step, card, effects)
        if sustained:
            work_s = max(work_s, _power_capped_s(step, card))
        launch_s += step.count * starting_s
        if memory_bound:
            memory_s += step.count * work_s
        else:
            compute_s += step.count * work_s
        high_s += step.count * (starting_s + work_s) * card.spreads[family]
    time_s = launch_s + memory_s + compute_s
    spread = high_s / time_s if time_s else 1.0
    if (host_s := cost.launches * python_s) > time_s:
        launch_s, time_s, spread = launch_s + host_s - time_s, host_s, card.spreads["unmodelled"]
    return Prediction(launch_s, memory_s, compute_s, time_s / spread, time_s * spread)


def predict_sustained(cost: Cost, ceilings: Ceilings, card: Card | None) -> Prediction | None:
    """The kernels of a card that never rests: by its calibration or, lacking one, its ceilings."""
    return predict_on(cost, card, sustained=True) if card else predict(cost, ceilings)
