"""What a device's predictions rest on: its own calibration, another's, or its ceilings alone."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from perfcore import units
from perfcore.costmodel.card import DTYPES, MEANINGS, TMA_GENERATIONS, Card, rescaled
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.costmodel.roofline import Ceilings
from perfcore.errors import InputError, quoted
from perfcore.hardware import catalogue
from perfcore.hardware.catalogue import Datasheet
from perfcore.hardware.device import Device
from perfcore.results import calibrations
from perfcore.results.calibrations import Calibration

# Added to each range, as log ratios. Between Hopper cards the error is measured; across
# generations it is a guess, since no such card has been run.
_SAME_GENERATION_SPREAD = 0.06
_OTHER_GENERATION_SPREAD = 0.4
_ASSUMED_L2_BYTES = 6 * 2**20


class Basis(NamedTuple):
    kind: str  # calibrated, shipped, file, uncalibrated or ceilings
    label: str  # completes "Predictions use ..."
    card: Card | None = None
    calibration: Calibration | None = None
    notes: tuple[str, ...] = ()

    def record(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "label": self.label,
            "notes": list(self.notes),
            "constants": self.card and dict(self.card.constants),
        }


def constant_records(card: Card) -> list[dict[str, str]]:
    endings: dict[str, Callable[[float], str]] = {
        "_flops_per_s": units.rate,
        "_bytes_per_s": units.bandwidth,
        "_s": units.duration,
        "_share": units.percent,
        "_hz": lambda hz: f"{hz / 1e9:.2f} GHz",
        "_cycle": lambda amount: f"{units.number(amount)} B/cycle",
    }
    return [
        {"constant": name, "value": shown(card.constants[name]), "meaning": meaning}
        for name, meaning in MEANINGS.items()
        if name in card.constants
        for shown in [next(f for ending, f in endings.items() if name.endswith(ending))]
    ]


def named(name: str) -> Calibration:
    """A shipped calibration, or a file."""
    key, shipped = name.strip().lower(), calibrations.shipped_gpus()
    if key in shipped and (calibration := calibrations.shipped(key)):
        return calibration
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user
    if os.path.exists(path) or ".json" in key:  # noqa: PTH110 - and for a name that is too long
        return replace(calibrations.read(path), file_name=path.name)
    raise InputError(f"no calibration {quoted(name)}; give a .json file, or {', '.join(shipped)}")


def _clock_hz(sheet: Datasheet) -> float:
    """Datasheets give the fp32 peak at the boost clock: an FMA in each lane, every cycle."""
    lanes = fp32_lanes(sheet.capability)
    return sheet.peak_flops_per_s["fp32"] / (2 * lanes * sheet.sm_count)


def _blank_card(device: Device, sheet: Datasheet | None) -> Card:
    l2_bytes = device.l2_bytes or (sheet and sheet.l2_bytes) or _ASSUMED_L2_BYTES
    return Card(device.sm_count, l2_bytes, device.capability[0] in TMA_GENERATIONS, {})


def with_ceilings(card: Card, device: Device, ceilings: Ceilings, clock_ratio: float) -> Card:
    """`card` carried over to a device whose bandwidth and rates have been measured."""
    bandwidth_ratio = ceilings.bandwidth_bytes_per_s / card.constants["dram_bytes_per_s"]
    return rescaled(
        card,
        _blank_card(device, None),
        bandwidth_ratio=bandwidth_ratio,
        clock_ratio=clock_ratio,
        rates_flops_per_s=ceilings.peak_flops_per_s,
    )


def _scaled(calibration: Calibration, device: Device, sheet: Datasheet, ceilings: Ceilings) -> Card:
    card, origin = calibration.card, catalogue.identify(calibration.device)
    if origin is None:
        raise InputError(f"{calibration.device.name} has no datasheet to scale its calibration by")
    clock_ratio = _clock_hz(sheet) / _clock_hz(origin)
    if ceilings.origin == "measured" and "fp16" in ceilings.peak_flops_per_s:
        scaled = with_ceilings(card, device, ceilings, clock_ratio)
    else:
        shares = {
            dtype: card.constants[name] / origin.peak_flops_per_s[dtype]
            for dtype in DTYPES
            if (name := f"{dtype}_flops_per_s") in card.constants
            and dtype in origin.peak_flops_per_s
        }
        scaled = rescaled(
            card,
            _blank_card(device, sheet),
            bandwidth_ratio=sheet.bandwidth_bytes_per_s / origin.bandwidth_bytes_per_s,
            clock_ratio=clock_ratio,
            rates_flops_per_s={
                dtype: peak * shares.get(dtype, shares["fp16"])
                for dtype, peak in sheet.peak_flops_per_s.items()
            },
        )
    same = sheet.capability == origin.capability and sheet.sm_count == origin.sm_count
    more = _SAME_GENERATION_SPREAD if same else _OTHER_GENERATION_SPREAD
    spreads = {name: math.exp(math.hypot(math.log(s), more)) for name, s in card.spreads.items()}
    return replace(scaled, spreads=spreads)


def _notes(calibration: Calibration, versions: Mapping[str, str]) -> tuple[str, ...]:
    changed = [
        f"{name} {then} (now {versions[name]})"
        for name, then in calibration.versions.items()
        if versions.get(name, then) != then
    ]
    notes = [f"That calibration is flawed: {flaw}." for flaw in calibration.flaws]
    return (*notes, *([f"It was made under {', '.join(changed)}."] if changed else []))


def from_calibration(
    calibration: Calibration,
    device: Device,
    sheet: Datasheet | None,
    ceilings: Ceilings | None,
    versions: Mapping[str, str],
) -> Basis:
    """`calibration` as it is for its own card or model, and scaled for any other."""
    theirs, date = calibration.device, calibration.created_at[:10]
    notes = _notes(calibration, versions)
    own = bool(device.uuid) and theirs.uuid == device.uuid
    origin = catalogue.identify(theirs)
    if calibration.file_name and (own or (sheet and origin == sheet)):
        label = f"the calibration in {calibration.file_name}, of {date}"
        return Basis("file", label, calibration.card, calibration, notes)
    if own:
        label = f"this card's calibration of {date}"
        return Basis("calibrated", label, calibration.card, calibration, notes)
    if sheet and origin == sheet:
        label = f"the {sheet.label} calibration of {date}"
        return Basis("shipped", label, calibration.card, calibration, notes)
    if sheet is None or ceilings is None:
        raise InputError(f"{device.name} has no datasheet to scale a calibration by")
    card = _scaled(calibration, device, sheet, ceilings)
    if not (device.l2_bytes or sheet.l2_bytes):
        notes += (f"Its L2 is not catalogued, and is assumed to be {units.size(card.l2_bytes)}.",)
    label = f"an uncalibrated model, scaled from the {origin.label if origin else theirs.name}'s"
    return Basis("uncalibrated", label, card, calibration, notes)


def usual(
    device: Device,
    sheet: Datasheet | None,
    ceilings: Ceilings | None,
    versions: Mapping[str, str],
    *,
    live: bool,
) -> Basis:
    """The card's own calibration; else its model's; else a scaled one; else its ceilings."""
    notes: tuple[str, ...] = ()
    try:
        calibration = calibrations.own(device) if live and device.is_gpu else None
    except InputError as error:
        calibration, notes = None, (f"This card's own is ignored: {error}.",)
    if calibration is None and sheet:
        calibration = calibrations.shipped(sheet.key) or calibrations.shipped(catalogue.DEFAULT_GPU)
    if calibration is None:
        label = (
            f"{ceilings.origin} ceilings alone"
            if ceilings
            else "nothing until the ceilings are measured"
        )
        return Basis("ceilings", label, notes=notes)
    basis = from_calibration(calibration, device, sheet, ceilings, versions)
    return basis._replace(notes=notes + basis.notes)
