"""From the roofline to the predicted time, one cause after another."""

from dataclasses import replace

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.matmul import PADDING
from perfcore.costmodel.kernels import Cost, Effects, Elementwise, KernelCall
from perfcore.costmodel.predict import Prediction, predict

CAUSES = {
    "attainable ceiling": "The card's real rates are below its datasheet's",
    "launch": "Launching, and the latencies at a kernel's start and end",
    "served from L2": "A tensor that one kernel has just written is still in cache for the next",
    "kernel limits": "Loads from L2, instructions, and work beyond the useful",
    "tile padding": "Tiles that reach past an edge are computed whole",
    "partial wave": "SMs that are idle in the last wave",
    "misalignment": "Rows that do not start on a boundary take more or narrower loads, or a copy",
    "throttling": "A clock lowered by the power cap or by heat",
    "unexplained": "What the model misses, or overcounts",
}


def is_padding(call: KernelCall) -> bool:
    return call.name == PADDING or getattr(call.kernel, "kind", None) == "pad"


def _at_ceilings_s(cost: Cost, card: Card) -> float:
    written_bytes = min(cost.memory_bytes * cost.launches, cost.traffic_bytes / 2)
    memory_s = card.dram_s(cost.traffic_bytes - written_bytes, written_bytes)
    return max(cost.flops / card.flops_per_s[cost.unit], memory_s)


def modelled_causes_s(
    cost: Cost, card: Card, *, python_s: float, sustained: bool
) -> dict[str, float]:
    """Times that add up to the prediction. The first is the whole time at the attainable rates.

    Each later one is what the model gains when that cause is switched on, after those before it.
    """

    def predicted(of: Cost, effects: Effects, capped: bool = False) -> Prediction:
        prediction = predict(of.kernels, card, python_s=python_s, sustained=capped, effects=effects)
        assert prediction is not None, "only a predicted case has a waterfall"
        return prediction

    unpadded = replace(cost, kernels=tuple(call for call in cost.kernels if not is_padding(call)))
    even, padded, whole = (
        predicted(unpadded, effects) for effects in (Effects.KERNEL, Effects.PADDING, Effects.WAVES)
    )
    burst, final = (predicted(cost, Effects.MISALIGNMENT, capped) for capped in (False, sustained))
    ceiling_s, unpadded_s = _at_ceilings_s(cost, card), _at_ceilings_s(unpadded, card)
    # The ceiling has already counted a padding copy's bytes.
    misaligned_s = burst.time_s - whole.time_s - (ceiling_s - unpadded_s)
    own_s = even.time_s - even.launch_s - unpadded_s + min(misaligned_s, 0)
    reuses = any(isinstance(s.kernel, Elementwise) and s.kernel.reused_bytes for s in cost.kernels)
    cached_s = min(own_s, 0) if reuses else 0.0
    if card.warm_activations:
        cold = predict(unpadded.kernels, card.cold, python_s=python_s, effects=Effects.KERNEL)
        cached_s = min(cached_s, even.time_s - cold.time_s if cold else 0)
    return {
        "attainable ceiling": ceiling_s,
        "launch": even.launch_s,
        "served from L2": cached_s,
        "kernel limits": own_s - cached_s,
        "tile padding": padded.time_s - even.time_s,
        "partial wave": whole.time_s - padded.time_s,
        "misalignment": max(misaligned_s, 0),
        "throttling": final.time_s - burst.time_s,
    }
