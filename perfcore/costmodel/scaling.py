"""One card's constants carried over to another, by their datasheets or measured ceilings."""

import math
from dataclasses import replace

from perfcore.costmodel.card import BACKENDS, Card
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.hardware.catalogue import Datasheet

_MMA_SHARE = 0.9  # of the matmul rate: the most that an attention kernel before Hopper reaches
# Added to each range, as log ratios. Between Hopper cards the error is measured; across
# generations it is a guess, since no such card has been run.
_SAME_GENERATION_SPREAD = 0.06
_OTHER_GENERATION_SPREAD = 0.4


def _boost_clock_hz(sheet: Datasheet) -> float:
    """Datasheets give the fp32 peak at the boost clock: an FMA in each lane, every cycle."""
    return sheet.peak_flops_per_s["fp32"] / (2 * fp32_lanes(sheet.capability) * sheet.sm_count)


def rescaled(
    origin: Card,
    card: Card,
    clock_ratio: float,
    bandwidth_bytes_per_s: float,
    flops_per_s: dict[str, float],
) -> Card:
    """`card`, with `origin`'s constants at this bandwidth and these matmul rates.

    What is counted in cycles stays, so it follows the clock and the number of SMs.
    """
    new = {k: v for k, v in origin.constants.items() if not k.endswith("_flops_per_s")}
    new |= {f"{dtype}_flops_per_s": rate for dtype, rate in flops_per_s.items()}
    sm_ratio = clock_ratio * card.sm_count / origin.sm_count
    new["clock_hz"] *= clock_ratio
    new["dram_read_bytes_per_s"] *= bandwidth_bytes_per_s / new["dram_bytes_per_s"]
    new["dram_bytes_per_s"] = bandwidth_bytes_per_s
    new["l2_bytes_per_s"] = max(new["l2_bytes_per_s"] * sm_ratio, bandwidth_bytes_per_s)
    if origin.has_tma and not card.has_tma:
        # Every backend then has only the older matrix instruction, which flash uses anyway.
        rate_ratio = flops_per_s["fp16"] / origin.flops_per_s["fp16"]
        for direction in ("forward", "backward"):
            share = min(new[f"flash_{direction}_share"] * sm_ratio / rate_ratio, _MMA_SHARE)
            new |= {f"{backend}_{direction}_share": share for backend in BACKENDS}
    return replace(card, constants=new, spreads=origin.fit.spreads, fit=origin.fit)


def scaled(origin: Card, card: Card, *, by_ceilings: bool) -> Card:
    """`card`, taken to reach the same shares of its datasheet as `origin` does, with wider ranges.

    If `by_ceilings`, its measured rates take the place of those shares.
    """
    theirs, sheet = origin.sheet, card.sheet
    assert theirs and sheet, "only catalogued cards can be compared"
    shares = {
        dtype: rate / theirs.peak_flops_per_s[dtype]
        for dtype, rate in origin.flops_per_s.items()
        if dtype in theirs.peak_flops_per_s
    }
    rates = {d: peak * shares.get(d, shares["fp16"]) for d, peak in sheet.peak_flops_per_s.items()}
    bandwidth_share = origin.constants["dram_bytes_per_s"] / theirs.bandwidth_bytes_per_s
    bandwidth = bandwidth_share * sheet.bandwidth_bytes_per_s
    if by_ceilings and card.ceilings:
        rates |= card.ceilings.peak_flops_per_s
        bandwidth = card.ceilings.bandwidth_bytes_per_s
    clock_ratio = _boost_clock_hz(sheet) / _boost_clock_hz(theirs)
    same = sheet.capability == theirs.capability and sheet.sm_count == theirs.sm_count
    more = _SAME_GENERATION_SPREAD if same else _OTHER_GENERATION_SPREAD
    spreads = {name: math.exp(math.hypot(math.log(s), more)) for name, s in origin.spreads.items()}
    return replace(rescaled(origin, card, clock_ratio, bandwidth, rates), spreads=spreads)
