"""The datasheet catalogue. A card that is not in it stays unknown."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.hardware.device import Device

DEFAULT_GPU = "h100-sxm"  # what is predicted for where no card is named or found

# One way, which is half of NVLink's advertised total.
_NVLINK_GB_PER_S = {"v100-sxm": 150, "a100-sxm": 300, "h100-sxm": 450, "h200-sxm": 450, "b200": 900}
_PCIE_GB_PER_S = 32  # 4.0 x16


@dataclass(frozen=True)
class Datasheet:
    key: str
    label: str
    names: tuple[str, ...]
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int
    bandwidth_bytes_per_s: float
    peak_flops_per_s: Mapping[str, float]
    unconfirmed: tuple[str, ...]
    l2_bytes: int | None = None
    power_w: float | None = None

    def as_device(self) -> Device:
        return Device("cuda", self.label, self.memory_bytes, self.sm_count, self.capability)


@cache
def catalogue() -> Mapping[str, Datasheet]:
    entries = tomllib.loads(Path(__file__).with_name("gpus.toml").read_text("utf-8"))
    return {
        key: Datasheet(
            key,
            entry["label"],
            tuple(entry["names"]),
            tuple(entry["capability"]),
            entry["sm_count"],
            int(entry["memory_gib"] * 2**30),
            entry["bandwidth_gb_per_s"] * 1e9,
            {dtype: peak * 1e12 for dtype, peak in entry["peak_tflops_per_s"].items()},
            tuple(entry.get("unconfirmed", ())),
            entry["l2_mib"] * 2**20 if "l2_mib" in entry else None,
            entry.get("power_w"),
        )
        for key, entry in entries.items()
    }


def by_key(key: str) -> Datasheet:
    try:
        return catalogue()[key.strip().lower()]
    except KeyError:
        raise InputError(f"unknown GPU {quoted(key)}; choose {', '.join(catalogue())}") from None


def usual_link_gb_per_s(sheet: Datasheet | None) -> int:
    """What a card can send to its neighbour. It depends on the server, so it is only a default."""
    key = sheet.key if sheet else ""
    known = (rate for start, rate in _NVLINK_GB_PER_S.items() if key.startswith(start))
    return next(known, _PCIE_GB_PER_S)


def identify(device: Device) -> Datasheet | None:
    """The datasheet whose whole name and SM count match. A MIG slice has fewer SMs, so none."""
    name = device.name.casefold().removeprefix("nvidia ").removeprefix("tesla ")
    for sheet in catalogue().values():
        if name in map(str.casefold, sheet.names) and sheet.sm_count == device.sm_count:
            return sheet
    return None
