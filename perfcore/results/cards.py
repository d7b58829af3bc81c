"""The card that a device's predictions use: calibrated, its architecture's fit, or its ceilings."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from perfcore import units
from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.scaling import from_fit, scaled
from perfcore.errors import InputError
from perfcore.findings import listed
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
    if ceilings is None:
        return Card(device, sheet, label="nothing until the ceilings are measured")
    label = f"{ceilings.origin} ceilings alone"
    return Card(device, sheet, ceilings, device.l2_bytes or 1, label=label, basis=ceilings.origin)


def _uncalibrated(card: Card, notes: tuple[str, ...]) -> Card:
    assert card.sheet
    if not (l2_bytes := card.device.l2_bytes or card.sheet.l2_bytes):
        l2_bytes = _ASSUMED_L2_BYTES
        notes += (f"Its L2 is not catalogued, and is assumed to be {units.size(l2_bytes)}.",)
    return replace(card, l2_bytes=l2_bytes, kind="uncalibrated", notes=notes)


def with_fit(card: Card, *, by_ceilings: bool) -> Card:
    """A catalogued card that has no calibration to use or to scale."""
    card = from_fit(_uncalibrated(card, ()), by_ceilings=by_ceilings)
    timed = listed([by_key(gpu).label for gpu in card.fit.cards], "and")
    if "public" in card.bases.values():
        label = f"an uncalibrated model, fitted to public timings of the {card.device.name}"
    elif card.bases:
        label = f"an uncalibrated model, scaled from public timings of the {timed}"
    else:
        label = f"an uncalibrated model, from its datasheet and the kernels of the {timed}"
    return replace(card, label=label)


def with_calibration(
    card: Card, calibration: Calibration, versions: Mapping[str, str], *, by_ceilings: bool
) -> Card:
    """`calibration` as it is for its own card or model, and scaled for any other.

    It is scaled by the datasheets or, if `by_ceilings`, by what `card` was measured to do.
    """
    device, sheet, origin = card.device, card.sheet, calibration.card
    notes, date = _notes(calibration, versions), calibration.created_at[:10]
    own = bool(device.uuid) and origin.device.uuid == device.uuid
    shared = sheet and sheet.calibration and sheet.calibration.name == calibration.file_name
    if own or shared or (sheet and origin.sheet == sheet):
        card = replace(origin, device=device, sheet=sheet, ceilings=card.ceilings)
        if calibration.file_name:
            kind, label = "file", f"the calibration in {calibration.file_name}, of {date}"
        elif sheet and not own:
            kind, label = "shipped", f"the {sheet.label} calibration of {date}"
        else:
            kind, label = "calibrated", f"this card's calibration of {date}"
        basis = "recorded" if sheet and not own else "measured"
        bases = {  # vLLM's layers are never among the probes
            family: "public" if sheet and sheet.key == gpu else "sibling"
            for gpu, timed in card.fit.cards.items()
            for family in timed.families
            if family.endswith("layer")
        }
        return replace(card, kind=kind, label=label, notes=notes, basis=basis, bases=bases)
    if sheet is None:
        raise InputError(f"{device.name} has no datasheet to scale a calibration by")
    if origin.sheet is None:
        raise InputError(f"{origin.device.name} has no datasheet to scale its calibration by")
    label = f"an uncalibrated model, scaled from the {origin.sheet.label}'s"
    return scaled(origin, replace(_uncalibrated(card, notes), label=label), by_ceilings=by_ceilings)


@lru_cache
def catalogued(sheet: Datasheet) -> Card:
    """A model of card with nothing measured here: its ceilings are its datasheet's."""
    card = with_ceilings(sheet.as_device(), sheet, Ceilings.stated(sheet))
    if calibration := for_model(sheet):
        return with_calibration(card, calibration, {}, by_ceilings=False)
    return with_fit(card, by_ceilings=False)
