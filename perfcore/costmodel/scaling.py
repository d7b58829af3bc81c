"""One card's constants carried over to another, by their datasheets or measured ceilings."""

import math
from dataclasses import replace

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.costmodel.fits import Fit, fit_for
from perfcore.hardware.catalogue import Datasheet, by_key

_MMA_SHARE = 0.9  # of the matmul rate: the most that attention reaches with the older instruction
_BEST_SHARE = 0.97  # of a datasheet's peak, where power is no limit
_BEST_WIDE_FP32_SHARE = 0.76  # an H100's: 128 fp32 lanes leave no issue slots for loads
# Added to a range, as log ratios. benchmarks/cards.py shows how many cases they hold.
_SIBLING_SPREAD = 0.06
_OTHER_CHIP_SPREAD = 0.15  # for a sibling with another number of SMs
_DATASHEET_SPREAD = 0.3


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
    if origin.device.capability[0] == 9 != card.device.capability[0]:
        # Flash has the older matrix instruction. Off Hopper so have our kernel, and cuDNN where
        # there is no TMA.
        rate_ratio = flops_per_s["fp16"] / origin.flops_per_s["fp16"]
        backends = ("flash", "triton") if card.has_tma else ("flash", "triton", "cudnn")
        for direction in ("forward", "backward"):
            share = min(new[f"flash_{direction}_share"] * sm_ratio / rate_ratio, _MMA_SHARE)
            new |= {f"{backend}_{direction}_share": share for backend in backends}
    return replace(card, constants=new, spreads=origin.fit.spreads, fit=origin.fit)


def _power_ratio(theirs: Datasheet, sheet: Datasheet, dtype: str) -> float:
    """How the share of the peak changes with the watts for each FLOP/s of that peak.

    Power goes with the clock and the voltage's square, and so with about the clock's square.
    """
    if not (theirs.power_w and sheet.power_w):
        return 1.0
    known = dtype if dtype in theirs.peak_flops_per_s else "fp16"
    peak_ratio = sheet.peak_flops_per_s[known] / theirs.peak_flops_per_s[known]
    return math.sqrt(sheet.power_w / theirs.power_w / peak_ratio)


def _rate(origin: Card, sheet: Datasheet, dtype: str) -> float:
    assert origin.sheet
    known = dtype if dtype in origin.flops_per_s else "fp16"
    share = origin.flops_per_s[known] / origin.sheet.peak_flops_per_s[known]
    wide = dtype == "fp32" and fp32_lanes(sheet.capability) > 64
    best = _BEST_WIDE_FP32_SHARE if wide else _BEST_SHARE
    powered = share * _power_ratio(origin.sheet, sheet, dtype)
    return sheet.peak_flops_per_s[dtype] * min(powered, best)


def _added_spread(card: Card, family: str, theirs: Datasheet) -> float:
    """As a log ratio, for a family that was timed on the card of `theirs`, if on any."""
    assert card.sheet
    if card.basis_of(family) == "datasheet":
        return _DATASHEET_SPREAD
    other_chip = _OTHER_CHIP_SPREAD * (card.sm_count != theirs.sm_count)
    power = math.log(_power_ratio(theirs, card.sheet, "fp16")) / 3
    return math.hypot(_SIBLING_SPREAD, other_chip, power)


def scaled(origin: Card, card: Card, *, by_ceilings: bool) -> Card:
    """`card`, at the shares of its datasheet that `origin` and the power limits suggest.

    If `by_ceilings`, its measured rates take the place of those shares. Its ranges are wider.
    """
    theirs, sheet = origin.sheet, card.sheet
    assert theirs and sheet, "only catalogued cards can be compared"
    rates = {dtype: _rate(origin, sheet, dtype) for dtype in sheet.peak_flops_per_s}
    bandwidth_share = origin.constants["dram_bytes_per_s"] / theirs.bandwidth_bytes_per_s
    bandwidth = bandwidth_share * sheet.bandwidth_bytes_per_s
    if by_ceilings and card.ceilings:
        rates |= card.ceilings.peak_flops_per_s
        bandwidth = card.ceilings.bandwidth_bytes_per_s
    card = rescaled(
        origin, card, _boost_clock_hz(sheet) / _boost_clock_hz(theirs), bandwidth, rates
    )

    # A card with power to spare keeps its rate under sustained load.
    power_ratio = _power_ratio(theirs, sheet, "fp16")
    peak_ratio = sheet.peak_flops_per_s["fp16"] / theirs.peak_flops_per_s["fp16"]
    spare = max(origin.flops_per_s["fp16"] * peak_ratio * power_ratio / rates["fp16"], 1)
    card = card.with_constants(
        {"sustained_share": min(origin.constants["sustained_share"] * spare, 1)}
    )

    timed_on = {f: by_key(gpu) for gpu, timed in origin.fit.cards.items() for f in timed.families}
    card = replace(card, basis="datasheet", bases={})
    if {sheet.capability, theirs.capability} <= {*origin.fit.capabilities}:
        basis = "datasheet" if origin.basis == "datasheet" else "sibling"
        card = replace(card, basis=basis, bases=dict.fromkeys(timed_on, "sibling"))
    spreads = {}
    for family, spread in origin.spreads.items():
        source = timed_on.get(family, theirs) if origin.basis == "datasheet" else theirs
        spreads[family] = math.exp(
            math.hypot(math.log(spread), _added_spread(card, family, source))
        )
    return replace(card, spreads=spreads)


def reference(fit: Fit) -> Card:
    """The card that a fit's constants describe."""
    sheet = by_key(fit.gpu)
    return Card(sheet.as_device(), sheet, None, 1, fit.constants, fit.spreads, fit)


def from_fit(card: Card, *, by_ceilings: bool, fit: Fit | None = None) -> Card:
    """`card` by its architecture's fit, with its own constants where public timings gave some."""
    sheet = card.sheet
    assert sheet, "a fit is scaled by the datasheet"
    fit = fit or fit_for(sheet.capability)
    card = replace(card, warm_activations=not by_ceilings)
    card = scaled(reference(fit), card, by_ceilings=by_ceilings)
    if not (timed := fit.cards.get(sheet.key)):
        return card
    return replace(
        card if by_ceilings else card.with_constants(timed.constants),
        bases={**card.bases, **dict.fromkeys(timed.families, "public")},
        spreads={**card.spreads, **{family: fit.spreads[family] for family in timed.families}},
    )
