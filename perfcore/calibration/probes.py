"""What calibration measures, and the card that it fits to the results."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from random import Random

from perfcore.analysis import mixes
from perfcore.analysis.rows import Row
from perfcore.calibration.basis import with_ceilings
from perfcore.costmodel.card import Card
from perfcore.costmodel.roofline import Ceilings, predict
from perfcore.costmodel.timing import fitted
from perfcore.costmodel.timing.fitting import Sample, fit_card
from perfcore.experiments import registry
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

_LONGEST_CALL_S = 4e-3  # at the ceilings. Longer ones take time and reach the power cap
_LARGEST_SHARE = 0.2  # of the card's memory
_MOST_CAPPED_SHARE = 0.1  # of the probes, which are then left out
_MOST_LOST_SHARE = 0.25  # of the probes of any one kind

_MATMULS: list[tuple[mixes.Mix, int]] = [(mixes.llm, 45), (mixes.aligned, 45), (mixes.ragged, 45)]
_MATMULS += [
    (partial(mixes.products, dtype=dtype, layout="nt"), 8)
    for dtype in ("fp32", "tf32", "fp16", "fp8")
]


def _cases() -> Iterator[tuple[str, Params, tuple[str, ...]]]:
    rng = Random("calibration")
    for mix, count in _MATMULS:
        yield from (("matmul", mix(rng), ("torch",)) for _ in range(count))
    for dtype, size in (("fp32", 3072), ("tf32", 6144), ("fp16", 6144), ("fp8", 8192)):
        yield "matmul", dict.fromkeys("mnk", size) | {"dtype": dtype}, ("torch",)
    for power in range(10, 29, 2):  # 3 · 2ⁿ, so that users' usual sizes stay unseen
        yield "fusion", {"elements": 3 * 2**power}, ("eager", "builtin", "copy")
        yield "fusion", {"op": "softmax", "elements": 3 * 2 ** max(power, 12)}, ("builtin",)
    # One head size and no mask, so that Triton compiles four kernels at most.
    backends = ("flash", "cudnn", "triton")
    for batch, seq in ((10, 896), (3, 2304), (1, 5376), (2, 3328)):
        shape = {"batch": batch, "heads": 20, "seq": seq}
        yield "attention", shape, backends
        if seq < 3000:
            yield "attention", shape | {"direction": "backward"}, backends


def probe_points(device: Device) -> list[Point]:
    return [
        Point(name, registry.find(name).resolve(given, device), variants)
        for name, given, variants in _cases()
    ]


def sustained_point(device: Device) -> Point:
    params = registry.find("ceilings").resolve({}, device)
    return Point("ceilings", params, ("fp16" if device.lacks("bf16") else "bf16",), "sustained")


def is_quick(row: Row, ceilings: Ceilings) -> bool:
    """On a slow or small card, the largest probes are left out."""
    small = row.cost.footprint_bytes <= _LARGEST_SHARE * row.case.device.memory_bytes
    plain = predict(row.cost, ceilings)
    return row.measurable and small and plain is not None and plain.time_s <= _LONGEST_CALL_S


def flaws(rows: Sequence[Row]) -> list[str]:
    """Why these results do not show the card at its best."""
    measured = [row.measurement for row in rows if row.measurement and row.time_s]
    bursts, found = [each for each in measured if each.load == "burst"], []
    if shared := sum(bool(each.contended) for each in measured):
        found.append(f"another process was computing on the GPU during {shared} of its timings")
    reasons = {reason for each in bursts for reason in each.throttle or ()}
    slowed = sum(bool(each.throttle) for each in bursts)
    if reasons - {"power cap"} or slowed > _MOST_CAPPED_SHARE * len(bursts):
        found.append(
            f"the card was throttled ({', '.join(sorted(reasons))}) in {slowed} of its timings"
        )
    kinds = defaultdict(list)
    for row in rows:
        if row.status != "unsupported":
            kinds[row.experiment.name, row.variant, row.load].append(row)
    for (experiment, variant, _), alike in kinds.items():
        if len(lost := [row for row in alike if not row.time_s]) > _MOST_LOST_SHARE * len(alike):
            found.append(f"its {variant} {experiment} probes failed: {lost[0].reason}")
            break
    return found


def fit(rows: Sequence[Row], device: Device, ceilings: Ceilings, clock_hz: float | None) -> Card:
    """`clock_hz` is the card's highest, where NVML gives it: only a place to start."""
    reference = Card(fitted.SM_COUNT, device.l2_bytes, True, fitted.CONSTANTS)
    clock_ratio = clock_hz / reference.constants["clock_hz"] if clock_hz else 1.0
    start = with_ceilings(reference, device, ceilings, clock_ratio)
    direct = {"eager_launch_s": ceilings.eager_launch_s}
    samples, undisturbed = [], []
    for row in rows:
        if row.measurement and row.time_s and row.load == "sustained":
            burst = ceilings.peak_flops_per_s[row.cost.unit]
            direct["sustained_share"] = min(row.cost.flops / row.time_s / burst, 1.0)
        elif row.measurement and row.time_s:
            samples.append(Sample(row.cost, row.time_s))
            if not row.measurement.throttle:
                undisturbed.append(samples[-1])
    start = replace(start, constants={**start.constants, **direct})
    return fit_card(start, samples if flaws(rows) else undisturbed)
