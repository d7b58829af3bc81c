"""A card's ceilings beside its datasheet, what they allow, and the catalogue."""

from dataclasses import replace
from typing import Any

from perfcore import units
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.roofline import attainable_flops_per_s, ridge_flops_per_byte
from perfcore.dtypes import DTYPES
from perfcore.experiments.ceilings import from_measurements
from perfcore.findings import Finding
from perfcore.hardware import catalogue
from perfcore.results.export import Records
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.view import View


def card_of(view: View) -> Card:
    """On fewer SMs, its ceilings are predicted until they have been measured there."""
    card = view.focus[0].card
    if card.sm_share == 1:
        return card
    taken = [row.measurement for row in view.focus if row.measurement]
    ceilings = from_measurements(taken, card.device, view.measured, card.ceilings)
    return replace(card, ceilings=ceilings or card.ceilings)


def headline(card: Card, ceilings: Ceilings, dtype: str) -> list[Metric]:
    sheet, origin = card.sheet, ceilings.origin
    bandwidth, peak = ceilings.bandwidth_bytes_per_s, ceilings.peak_flops_per_s[dtype]
    notes = ["not measured" if origin == "datasheet" else "no datasheet figure"] * 3
    if sheet and origin != "datasheet" and (stated_peak := sheet.peak_flops_per_s.get(dtype)):
        stated = sheet.bandwidth_bytes_per_s
        notes = [
            f"{bandwidth / stated:.0%} of {units.bandwidth(stated)} on paper",
            f"{peak / stated_peak:.0%} of {units.rate(stated_peak)} on paper",
            f"{units.number(ridge_flops_per_byte(stated_peak, stated))} on paper",
        ]
    eager = f"{units.duration(ceilings.eager_launch_s)} from Python"
    ridge = f"{units.number(ridge_flops_per_byte(peak, bandwidth))} FLOP/byte"
    return [
        Metric(f"**Bandwidth**, {origin}", units.bandwidth(bandwidth), notes[:1]),
        Metric(f"**{dtype} peak**, {origin}", units.rate(peak), notes[1:2]),
        Metric(f"**Ridge**, {origin}", ridge, notes[2:], "Above it, work is compute-bound"),
        Metric(
            f"**Launch**, {'assumed' if origin == 'datasheet' else origin}",
            units.duration(ceilings.launch_s),
            [eager if card.device.is_gpu else "per operator"],
        ),
    ]


def limit(ceilings: Ceilings, dtype: str, intensity: int) -> Finding:
    peak, bandwidth = ceilings.peak_flops_per_s[dtype], ceilings.bandwidth_bytes_per_s
    ridge = ridge_flops_per_byte(peak, bandwidth)
    cause, advice = "compute", "Only a faster dtype or fewer FLOPs can speed it up."
    if intensity < ridge:
        cause, advice = "memory", "Reaching the peak takes the ridge's {ridge} FLOP/byte."
    return Finding(f"At {intensity:,} FLOP/byte, {dtype} work", cause).with_detail(
        "It can reach {attainable_flops_per_s}. " + advice,
        attainable_flops_per_s=attainable_flops_per_s(intensity, peak, bandwidth),
        ridge=ridge,
    )


def formulas(ceilings: Ceilings, dtype: str, intensity: int) -> list[str]:
    figures = limit(ceilings, dtype, intensity).figures
    peak, bandwidth = ceilings.peak_flops_per_s[dtype], ceilings.bandwidth_bytes_per_s
    return [
        "attainable = min(peak, intensity · bandwidth)",
        f"           = min({units.rate(peak)}, {intensity} · {units.bandwidth(bandwidth)}) "
        f"= {units.rate(figures['attainable_flops_per_s'])}",
        f"ridge      = peak / bandwidth = {units.number(figures['ridge'])} FLOP/byte",
    ]


def records(card: Card, intensity: int) -> Records:
    """A row for each dtype's roof: as attained, where it was, and on the datasheet."""
    ceilings, sheet = card.ceilings, card.sheet
    attained = ceilings if ceilings and ceilings.origin != "datasheet" else None
    rows = []
    for dtype in DTYPES:
        stated = sheet.peak_flops_per_s.get(dtype) if sheet else None
        for roof in (attained, sheet):
            if not (roof and (peak := roof.peak_flops_per_s.get(dtype))):
                continue
            bandwidth = roof.bandwidth_bytes_per_s
            row: dict[str, Any] = {
                "dtype": dtype,
                "source": attained.origin if attained and roof is attained else "datasheet",
                "peak_flops_per_s": peak,
                "bandwidth_bytes_per_s": bandwidth,
                "ridge_flops_per_byte": ridge_flops_per_byte(peak, bandwidth),
                "attainable_flops_per_s": attainable_flops_per_s(intensity, peak, bandwidth),
            }
            if sheet and stated and roof is attained:
                row["peak_share"] = peak / stated
                row["bandwidth_share"] = bandwidth / sheet.bandwidth_bytes_per_s
            if ceilings and (roof is attained or not attained):
                row |= {"launch_s": ceilings.launch_s, "eager_launch_s": ceilings.eager_launch_s}
            rows.append(row)
    return rows


def catalogue_records() -> Records:
    return [
        {"gpu": key, "device": sheet.as_device().name, "sms": sheet.sm_count}
        | {"bandwidth_bytes_per_s": sheet.bandwidth_bytes_per_s}
        | {f"{dtype}_flops_per_s": sheet.peak_flops_per_s.get(dtype) for dtype in DTYPES}
        for key, sheet in catalogue.catalogue().items()
    ]
