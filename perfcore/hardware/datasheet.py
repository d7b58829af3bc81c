"""A model of card, and the files that describe one: the catalogue's, a user's, or a calibration."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec

from perfcore import files
from perfcore.dtypes import DTYPES, dtype_named
from perfcore.errors import InputError, quoted
from perfcore.escapes import printable
from perfcore.hardware.device import Device

_MAX_FILE_BYTES = 2_000_000
_MOST_CHARS = 8000  # unless it is a calibration. Reading TOML can take the square of its length
_MIG_MEMORY_SLICES = 8

# The upper bounds catch a figure in the wrong unit, such as bytes for GiB.
_Amount = Annotated[float, msgspec.Meta(ge=0.01, le=1e6)]
_Memory = Annotated[float, msgspec.Meta(gt=1, le=4000)]
_Count = Annotated[int, msgspec.Meta(ge=1, le=2000)]
_Name = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w .+()/-]{0,79}\Z")]
_Major = Annotated[int, msgspec.Meta(ge=7, le=99)]  # nothing before Volta is modelled
_Minor = Annotated[int, msgspec.Meta(ge=0, le=9)]


@dataclass(frozen=True)
class Datasheet:
    key: str
    label: str
    names: tuple[str, ...]
    capability: tuple[int, int]
    sm_count: int
    memory_bytes: int  # as CUDA reports it, which is less than the label
    bandwidth_bytes_per_s: float
    peak_flops_per_s: Mapping[str, float] = field(hash=False)
    unconfirmed: tuple[str, ...]
    l2_bytes: int | None = None
    power_w: float | None = None  # the default power limit
    link_bytes_per_s: float = 32e9  # to the next card, one way, in the usual server
    has_nvlink: bool = False
    sources: tuple[str, ...] = ()
    parent: str | None = None  # the key of the card that this is a MIG slice of
    calibration: Path | None = None  # the shared calibration that describes it

    def as_device(self) -> Device:
        return Device("cuda", self.label, self.memory_bytes, self.sm_count, self.capability)


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    capability: tuple[_Major, _Minor]
    sm_count: _Count
    memory_gib: _Memory
    bandwidth_gb_per_s: _Amount
    peak_tflops_per_s: dict[str, Any]
    label: _Name | None = None
    names: tuple[_Name, ...] = ()
    l2_mib: Annotated[float, msgspec.Meta(ge=0.1, le=1000)] | None = None
    power_w: _Amount | None = None
    nvlink_gb_per_s: _Amount | None = None
    pcie_gb_per_s: _Amount = 32  # 4.0 x16
    mig: dict[_Name, tuple[_Count, _Memory]] = {}  # the SMs and memory of each profile
    sources: tuple[str, ...] = ()
    unconfirmed: tuple[_Name, ...] = ()


def _peaks(given: Mapping[str, Any], device: Device) -> dict[str, float]:
    """One for each dtype that the architecture has a unit for, so that none is borrowed."""
    peaks = {dtype_named(name): peak for name, peak in given.items()}
    needed = [dtype for dtype in DTYPES if not device.lacks(dtype)]
    for name in [*peaks, *needed]:
        if name not in needed or name not in peaks:
            raise ValueError(
                f"`peak_tflops_per_s` {'lacks' if name in needed else 'cannot have'} "
                f"{quoted(name)}: this compute capability has {', '.join(needed)}"
            )
        try:
            peaks[name] = msgspec.convert(peaks[name], _Amount)
        except msgspec.ValidationError as error:
            raise ValueError(f"{error} - at `peak_tflops_per_s.{name}`") from None
    return {name: peaks[name] * 1e12 for name in needed}


def _slice(whole: Datasheet, profile: str, sm_count: int, memory_gib: float) -> Datasheet:
    """Compute follows a slice's SMs. Bandwidth and L2 follow its eighths of the memory."""
    memory_bytes, compute = int(memory_gib * 2**30), sm_count / whole.sm_count
    eighths = max(round(_MIG_MEMORY_SLICES * memory_bytes / whole.memory_bytes), 1)
    memory = eighths / _MIG_MEMORY_SLICES
    return replace(
        whole,
        key=f"{whole.key}-mig-{profile}",
        label=f"{whole.label} MIG {profile}",
        names=tuple(f"{name} MIG {profile}" for name in whole.names),
        sm_count=sm_count,
        memory_bytes=memory_bytes,
        bandwidth_bytes_per_s=memory * whole.bandwidth_bytes_per_s,
        peak_flops_per_s={name: compute * peak for name, peak in whole.peak_flops_per_s.items()},
        l2_bytes=whole.l2_bytes and int(memory * whole.l2_bytes),
        power_w=whole.power_w and compute * whole.power_w,
        link_bytes_per_s=Datasheet.link_bytes_per_s,  # slices have no peer-to-peer access
        has_nvlink=False,
        parent=whole.key,
    )


def from_entry(key: str, fields: object) -> Iterator[Datasheet]:
    """The card, and then its MIG slices. A `ValueError` names the field that is wrong."""
    entry = msgspec.convert(fields, _Entry)
    label = entry.label or next(iter(entry.names), key)
    device = Device("cuda", label, int(entry.memory_gib * 2**30), entry.sm_count, entry.capability)
    whole = Datasheet(
        key,
        label,
        entry.names or (label,),
        entry.capability,
        entry.sm_count,
        device.memory_bytes,
        entry.bandwidth_gb_per_s * 1e9,
        _peaks(entry.peak_tflops_per_s, device),
        entry.unconfirmed,
        int(entry.l2_mib * 2**20) if entry.l2_mib else None,
        entry.power_w,
        (entry.nvlink_gb_per_s or entry.pcie_gb_per_s) * 1e9,
        entry.nvlink_gb_per_s is not None,
        entry.sources,
    )
    yield whole
    yield from (_slice(whole, profile, *size) for profile, size in entry.mig.items())


class _Calibration(msgspec.Struct):
    device: Device
    constants: dict[str, float]


def _measured_entry(fields: object) -> dict[str, Any]:
    """A calibration states no datasheet, so the rates that it measured stand in for one."""
    calibration = msgspec.convert(fields, _Calibration)
    device, constants = calibration.device, calibration.constants
    rates = {dtype: constants.get(f"{dtype}_flops_per_s") for dtype in DTYPES}
    if not device.lacks("fp4") and not rates["fp4"]:  # which calibration cannot measure
        rates["fp4"] = 2 * (rates["fp8"] or 0)
    return {
        "names": [device.name],
        "capability": device.capability,
        "sm_count": device.sm_count,
        "memory_gib": device.memory_bytes / 2**30,
        "l2_mib": device.l2_bytes / 2**20,
        "bandwidth_gb_per_s": constants.get("dram_read_bytes_per_s", 0) / 1e9,
        "peak_tflops_per_s": {dtype: rate / 1e12 for dtype, rate in rates.items() if rate},
        "unconfirmed": ["peaks and bandwidth (measured rates)"],
    }


def read(path: Path, key: str) -> list[Datasheet]:
    """The card that a TOML or JSON file describes, and then its MIG slices."""
    text = files.read_text(path, _MAX_FILE_BYTES)
    try:
        is_json = text.lstrip().startswith("{")
        if len(text) > _MOST_CHARS and not (is_json and '"constants"' in text):
            raise ValueError(f"it has more than the limit of {_MOST_CHARS:,} characters")
        fields = json.loads(text) if is_json else tomllib.loads(text)
        if "constants" in fields:
            return [replace(next(from_entry(key, _measured_entry(fields))), calibration=path)]
        if len(fields) == 1 and isinstance(entry := next(iter(fields.values())), dict):
            fields = entry  # under a heading, as in the catalogue
        return list(from_entry(key, fields))
    except (ValueError, RecursionError) as error:
        cause = printable(error).replace("`$.", "`")  # it can quote the file
        raise InputError(f"{path} is not a usable card: {cause}") from None
