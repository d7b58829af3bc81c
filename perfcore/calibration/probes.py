"""What calibration measures, and the card that it fits to the results."""

from collections import defaultdict
from collections.abc import Sequence

from perfcore.analysis.rows import Row
from perfcore.calibration.fitting import fit_card
from perfcore.costmodel.card import Card
from perfcore.costmodel.fits import fit_for
from perfcore.costmodel.predict import predict
from perfcore.costmodel.scaling import reference, rescaled
from perfcore.experiments import registry
from perfcore.hardware.device import Device
from perfcore.results.types import Point

_LONGEST_CALL_S = 4e-3  # at the ceilings. Longer ones take time and reach the power cap
_LARGEST_SHARE = 0.2  # of the card's memory
_MOST_CAPPED_SHARE = 0.1  # of the probes, which are then left out
_MOST_LOST_SHARE = 0.25  # of the probes of any one kind


def sustained_point(device: Device) -> Point:
    params = registry.find("ceilings").resolve({}, device)
    return Point("ceilings", params, ("fp16" if device.lacks("bf16") else "bf16",), "sustained")


def is_quick(row: Row, card: Card) -> bool:
    """On a slow or small card, the largest probes are left out."""
    small = row.cost.footprint_bytes <= _LARGEST_SHARE * row.case.device.memory_bytes
    plain = predict(row.cost.kernels, card)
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


def fit(rows: Sequence[Row], card: Card, clock_hz: float | None) -> Card:
    """`clock_hz` is the card's highest, where NVML gives it: only a place to start."""
    ceilings = card.ceilings
    assert ceilings is not None, "they are measured first"
    usual = reference(fit_for(card.device.capability))
    clock_ratio = clock_hz / usual.constants["clock_hz"] if clock_hz else 1.0
    bandwidth, rates = ceilings.bandwidth_bytes_per_s, dict(ceilings.peak_flops_per_s)
    start = rescaled(usual, card, clock_ratio, bandwidth, rates)
    direct = {"eager_launch_s": ceilings.eager_launch_s}
    samples, undisturbed = [], []
    for row in rows:
        if row.measurement and row.time_s and row.load == "sustained":
            burst = ceilings.peak_flops_per_s[row.cost.unit]
            direct["sustained_share"] = min(row.cost.flops / row.time_s / burst, 1.0)
        elif row.measurement and row.time_s:
            samples.append((row.cost, row.time_s))
            if not row.measurement.throttle:
                undisturbed.append(samples[-1])
    return fit_card(start.with_constants(direct), samples if flaws(rows) else undisturbed)
