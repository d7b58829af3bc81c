"""The card that a device's predictions use: calibrated, scaled from another's, or its ceilings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from perfcore import units
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.scaling import scaled
from perfcore.errors import InputError
from perfcore.hardware.catalogue import Datasheet, by_key
from perfcore.hardware.device import Device
from perfcore.results.calibrations import Calibration, for_model

_ASSUMED_L2_BYTES = 6 * 2**20


def _notes(calibration: Calibration, versions: Mapping[str, str]) -> tuple[str, ...]:
    changed = [
        f"{name} {then} (now {versions[name]})"
        for name, then in calibration.versions.items()
        if versions.get(name, then) != then
    ]
    notes = [f"That calibration is flawed: {flaw}." for flaw in calibration.flaws]
    return (*notes, *([f"It was made under {', '.join(changed)}."] if changed else []))


def with_ceilings(device: Device, sheet: Datasheet | None, ceilings: Ceilings | None) -> Card:
    """A device that has no calibration."""
    label = "nothing until the ceilings are measured"
    if ceilings:
        label = f"{ceilings.origin} ceilings alone"
    return Card(device, sheet, ceilings, device.l2_bytes or 1, label=label)


def with_calibration(
    card: Card, calibration: Calibration, versions: Mapping[str, str], *, by_ceilings: bool
) -> Card:
    """`calibration` as it is for its own card or model, and scaled for any other.

    It is scaled by the datasheets or, if `by_ceilings`, by what `card` was measured to do.
    """
    device, sheet, origin = card.device, card.sheet, calibration.card
    notes, date = _notes(calibration, versions), calibration.created_at[:10]
    own = bool(device.uuid) and origin.device.uuid == device.uuid
    if own or (sheet and origin.sheet == sheet):
        card = replace(origin, device=device, sheet=sheet, ceilings=card.ceilings)
        if calibration.file_name:
            kind, label = "file", f"the calibration in {calibration.file_name}, of {date}"
        elif sheet and not own:
            kind, label = "shipped", f"the {sheet.label} calibration of {date}"
        else:
            kind, label = "calibrated", f"this card's calibration of {date}"
        return replace(card, kind=kind, label=label, notes=notes)
    if sheet is None:
        raise InputError(f"{device.name} has no datasheet to scale a calibration by")
    if origin.sheet is None:
        raise InputError(f"{origin.device.name} has no datasheet to scale its calibration by")
    if not (l2_bytes := device.l2_bytes or sheet.l2_bytes):
        l2_bytes = _ASSUMED_L2_BYTES
        notes += (f"Its L2 is not catalogued, and is assumed to be {units.size(l2_bytes)}.",)
    label = f"an uncalibrated model, scaled from the {origin.sheet.label}'s"
    card = replace(card, l2_bytes=l2_bytes, kind="uncalibrated", label=label, notes=notes)
    return scaled(origin, card, by_ceilings=by_ceilings)


@lru_cache
def _catalogued(key: str) -> Card:
    sheet = by_key(key)
    card = with_ceilings(sheet.as_device(), sheet, Ceilings.stated(sheet))
    return with_calibration(card, for_model(key), {}, by_ceilings=False)


def catalogued(sheet: Datasheet) -> Card:
    """A model of card with nothing measured here: its ceilings are its datasheet's."""
    return _catalogued(sheet.key)
