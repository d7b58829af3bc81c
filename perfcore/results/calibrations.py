"""Calibrations as files: one for each of the user's cards, and those that ship."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from perfcore import files, units
from perfcore.costmodel import fits
from perfcore.costmodel.card import MEANINGS, Card
from perfcore.dtypes import DTYPES
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.hardware import catalogue
from perfcore.hardware.device import Device
from perfcore.results import store

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped_calibrations")
_MAX_BYTES = 5_000_000
_PLAUSIBLE = 1000  # how far a constant may be from that of the card which the model was built on


@dataclass(frozen=True)
class Calibration:
    device: Device
    versions: Mapping[str, str]
    created_at: str
    took_s: float
    flaws: Sequence[str]  # why it is not to be trusted; empty for a good one
    constants: Mapping[str, float]
    spreads: Mapping[str, float]
    probes: Sequence[Mapping[str, Any]]  # what it was fitted to; no prediction reads them
    # Whose kernels its constants suit. Files without it were all made with Hopper's.
    architecture: str = fits.HOPPER
    file_name: str = ""  # where the user named a file; not itself stored

    @cached_property
    def card(self) -> Card:
        device, fit = self.device, fits.named(self.architecture)
        sheet, spreads = catalogue.identify(device), {**fit.spreads, **self.spreads}
        constants = dict(self.constants)
        if not device.lacks("fp4"):  # it cannot be measured, and keeps its usual ratio to fp8
            usual = fits.fit_for(device.capability).constants
            ratio = usual["fp4_flops_per_s"] / usual["fp8_flops_per_s"]
            constants.setdefault("fp4_flops_per_s", ratio * constants["fp8_flops_per_s"])
        return Card(device, sheet, None, device.l2_bytes, constants, spreads, fit, basis="measured")

    def to_json(self) -> str:
        stored = {name: value for name, value in asdict(self).items() if name != "file_name"}
        return json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=1) + "\n"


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


@dataclass(frozen=True)
class _Versioned:
    format_version: int


def _check(calibration: Calibration) -> None:
    device, known = calibration.device, calibration.constants
    if min(device.sm_count, device.l2_bytes) <= 0:
        raise ValueError("its card has no SMs or no L2")
    if calibration.architecture not in fits.ARCHITECTURES:
        raise ValueError(f"its architecture is not one of {', '.join(fits.ARCHITECTURES)}")
    for name, usual in fits.named(fits.HOPPER).constants.items():
        dtype = name.removesuffix("_flops_per_s")
        if name in known and not usual / _PLAUSIBLE < known[name] < usual * _PLAUSIBLE:
            raise ValueError(f"{name} is {known[name]:.3g}, which no GPU comes near")
        if name not in known and not (dtype in DTYPES and device.lacks(dtype)):
            raise ValueError(f"it has no {name}")
    if not all(1 <= spread < _PLAUSIBLE for spread in calibration.spreads.values()):
        raise ValueError("its spreads are not ratios of 1 or more")


@lru_cache(maxsize=32)
def _read(path: Path, version: tuple[int, int]) -> Calibration:
    text = files.read_text(path, _MAX_BYTES)
    try:
        if msgspec.json.decode(text, type=_Versioned).format_version > FORMAT_VERSION:
            raise ValueError("a newer version of perfcore wrote it")
        calibration = msgspec.json.decode(text, type=Calibration)
        _check(calibration)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{path} is not a usable calibration: {error}") from error
    return calibration


def read(path: Path) -> Calibration:
    try:
        status = path.stat()
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror}") from error
    return _read(path, (status.st_size, status.st_mtime_ns))


def shipped_gpus() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


@cache
def shipped(gpu: str) -> Calibration | None:
    """It stands for its model of card, so it belongs to no one card."""
    if not (path := SHIPPED / f"{gpu}.json").exists():
        return None
    calibration = read(path)
    return replace(calibration, device=replace(calibration.device, uuid=""))


def for_model(sheet: catalogue.Datasheet) -> Calibration | None:
    """The one shipped for this model of card, or else for its architecture."""
    if sheet.calibration:  # the card is known by a calibration that someone shared
        return replace(read(sheet.calibration), file_name=sheet.calibration.name)
    return shipped(sheet.key) or shipped(fits.fit_for(sheet.capability).gpu)


def named(name: str) -> Calibration:
    """A shipped calibration, or a file."""
    key, gpus = name.strip().lower(), shipped_gpus()
    if key in gpus and (calibration := shipped(key)):
        return calibration
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - Path's raises for an unknown user
    if os.path.exists(path) or ".json" in key:  # noqa: PTH110 - and for a name that is too long
        return replace(read(path), file_name=path.name)
    raise InputError(f"no calibration {quoted(name)}; give a .json file, or {', '.join(gpus)}")


def own_path(device: Device) -> Path:
    return store.default_path().with_name("calibrations") / f"{device.uuid}.json"


def own(device: Device) -> Calibration | None:
    if not (path := own_path(device)).exists():
        return None
    if (calibration := read(path)).device.uuid != device.uuid:
        raise InputError(f"{path} is another card's")
    return calibration


def save(calibration: Calibration) -> Path:
    """Whole or not at all. A file that cannot be read is set aside, not overwritten."""
    path = own_path(calibration.device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            own(calibration.device)
        except InputError:
            path.rename(path.with_suffix(f".unreadable-{path.stat().st_mtime_ns}"))
    except OSError as error:
        raise PerfcoreError(f"cannot write the calibration {path}: {error.strerror}") from error
    files.write(path, calibration.to_json())
    return path
