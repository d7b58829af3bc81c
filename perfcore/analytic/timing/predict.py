"""A call's time from the calibrated model: each step by the model that suits its kernel."""

from perfcore.analytic.roofline import Cost, Prediction, Step
from perfcore.analytic.timing.attention import attend_timing, decode_timing
from perfcore.analytic.timing.card import Card
from perfcore.analytic.timing.kernels import Attend, Decode, Product, Stream, Timing, Upto
from perfcore.analytic.timing.products import product_timing
from perfcore.analytic.timing.streams import stream_timing


def step_timing(step: Step, card: Card, upto: Upto = Upto.MISALIGNMENT) -> Timing:
    """A kernel that is not described gets its ceilings, and the widest range."""
    kernel, traffic_bytes = step.kernel, step.traffic_bytes
    if isinstance(kernel, Product):
        return product_timing(kernel, card, upto)
    if isinstance(kernel, Stream):
        return stream_timing(kernel, traffic_bytes, card, upto)
    if isinstance(kernel, Attend):
        return attend_timing(kernel, step.unit, traffic_bytes, card, upto)
    if isinstance(kernel, Decode):
        return decode_timing(kernel, traffic_bytes, card, upto)
    memory_s = traffic_bytes / card.constants["dram_bytes_per_s"]
    compute_s = step.flops / card.constants[f"{step.unit}_flops_per_s"]
    work_s = max(memory_s, compute_s)
    return Timing("unmodelled", card.start_s(traffic_bytes), work_s, memory_s >= compute_s)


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
    eager: bool = False,
    sustained: bool = False,
    upto: Upto = Upto.MISALIGNMENT,
) -> Prediction | None:
    """Its range is each step's, weighted by their times. None where the card lacks a dtype."""
    launch_s = memory_s = compute_s = high_s = 0.0
    for step in cost.steps:
        if f"{step.unit}_flops_per_s" not in card.constants:
            return None
        family, starting_s, work_s, memory_bound = step_timing(step, card, upto)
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
    if eager and (host_s := cost.launches * card.constants["eager_launch_s"]) > time_s:
        launch_s, time_s, spread = launch_s + host_s - time_s, host_s, card.spreads["unmodelled"]
    return Prediction(launch_s, memory_s, compute_s, time_s / spread, time_s * spread)
