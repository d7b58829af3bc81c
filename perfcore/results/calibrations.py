"""Calibrations as files: one for each of the user's cards, and those that ship."""

import json
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from perfcore.analytic.timing.card import MEANINGS, TMA_GENERATIONS, Card
from perfcore.analytic.timing.fitted import TRAITS
from perfcore.errors import InputError, PerfcoreError
from perfcore.hardware.device import Device
from perfcore.results import store

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("shipped_calibrations")
_MAX_BYTES = 5_000_000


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

    @property
    def card(self) -> Card:
        device, spreads = self.device, {**TRAITS.spreads, **self.spreads}
        has_tma = device.capability[0] in TMA_GENERATIONS
        return Card(device.sm_count, device.l2_bytes, has_tma, self.constants, spreads)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and value > 0


def _parse(document: Any) -> Calibration:
    if document["format_version"] > FORMAT_VERSION:
        raise ValueError("a newer version of perfcore wrote it")
    device = Device(**document["device"] | {"capability": (*document["device"]["capability"],)})
    given: dict[str, Any] = {field.name: document[field.name] for field in fields(Calibration)}
    read = replace(Calibration(**given), device=device)
    needed = [
        n for n in MEANINGS if not n.endswith("_flops_per_s") or n.startswith(("fp32", "fp16"))
    ]
    numbers = {**dict.fromkeys(needed), **read.constants, **read.spreads}
    numbers |= {"sm_count": device.sm_count, "l2_bytes": device.l2_bytes}
    if bad := [name for name, value in numbers.items() if not _is_positive(value)]:
        raise ValueError(f"{bad[0]} is not a positive number")
    if not all(
        isinstance(text, str) for text in (read.created_at, *read.flaws, *read.versions.values())
    ):
        raise ValueError("its date, flaws and versions are not text")
    return read


@lru_cache(maxsize=32)
def _read(path: Path, size_bytes: int, modified_ns: int) -> Calibration:
    if size_bytes > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES // 10**6} MB")
    return _parse(json.loads(path.read_bytes()))


def read(path: Path) -> Calibration:
    try:
        status = path.stat()
        return _read(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror}") from error
    except KeyError as error:
        raise InputError(f"{path} is not a calibration: it has no {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is not a usable calibration: {error}") from error


def shipped_gpus() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.json"))


def shipped(gpu: str) -> Calibration | None:
    """It stands for its model of card, so it belongs to no one card."""
    if not (path := SHIPPED / f"{gpu}.json").exists():
        return None
    calibration = read(path)
    return replace(calibration, device=replace(calibration.device, uuid=""))


def own_path(device: Device) -> Path:
    return store.default_path().with_name("calibrations") / f"{device.uuid}.json"


def own(device: Device) -> Calibration | None:
    path = own_path(device)
    return read(path) if path.exists() else None


def save(calibration: Calibration) -> Path:
    """Whole or not at all. A file that cannot be read is set aside, not overwritten."""
    path = own_path(calibration.device)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            with Path(scratch, path.name).open("w", encoding="utf-8") as file:
                file.write(calibration.to_json())
                file.flush()
                os.fsync(file.fileno())
            try:
                own(calibration.device)
            except InputError:
                path.rename(path.with_suffix(f".unreadable-{path.stat().st_mtime_ns}"))
            Path(file.name).replace(path)
    except OSError as error:
        raise PerfcoreError(f"cannot write the calibration {path}: {error.strerror}") from error
    return path
