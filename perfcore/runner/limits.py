"""What a worker refuses, and how long it may work or idle. A URL can carry any value."""

import math
import os

from perfcore import units
from perfcore.errors import InputError, quoted
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.results.types import LOADS, Point

HOST_SHARE = 0.75  # of the host's memory, which a worker may hold whatever was predicted

_FAR_BEYOND = 1.25  # times the free memory; predictions of peak memory are closer than that
_POINT_S = 300.0
_SETUP_MARGIN = 3  # times the set-up that a variant declares as typical
_IDLE_S = 300.0
_RANK_S = 30.0
_LONGEST_SETTING_S = 10**6


def _setting_s(name: str, default_s: float) -> float:
    text = os.environ.get(name, "").strip()
    try:
        value_s = float(text or default_s)
    except ValueError:
        value_s = math.nan
    if not 0 < value_s <= _LONGEST_SETTING_S:
        raise InputError(
            f"{name} must be a number of seconds above 0 and up to {_LONGEST_SETTING_S}, "
            f"got {quoted(text)}"
        )
    return value_s


def idle_s() -> float:
    """How long a worker keeps its process, and so its CUDA context, without work."""
    return _setting_s("PERFCORE_IDLE_S", _IDLE_S)


def rank_s() -> float:
    """How long the ranks of a collective may be silent."""
    return _setting_s("PERFCORE_RANK_LIMIT_S", _RANK_S)


def point_s(point: Point | None = None) -> float:
    """The wall time that a point may take, compiling included."""
    variants = map(registry.find(point.experiment).variant, point.variants) if point else ()
    setup_s = sum(variant.setup_s for variant in variants)
    return _setting_s("PERFCORE_POINT_LIMIT_S", _POINT_S) + _SETUP_MARGIN * setup_s


def validate(point: Point, device: Device) -> None:
    """Raise unless the point is one that its experiment declares."""
    experiment = registry.find(point.experiment)
    if point.load not in LOADS:
        raise InputError(f"load must be one of {', '.join(LOADS)}, got {quoted(point.load)}")
    if experiment.choose_variants(point.variants) != tuple(point.variants):
        raise InputError(f"variants must be named once each, got {quoted(point.variants)}")
    for name, value in experiment.resolve(point.params, device).items():
        if point.params.get(name) != value:
            got = quoted(point.params[name]) if name in point.params else "none"
            raise InputError(f"{experiment.name} needs a value of {name} like {value}, got {got}")


def gpu_room_bytes(free_bytes: int, held_bytes: int, unified: bool) -> int:
    """What a process may hold on a card, given CUDA's free figure and what it holds already.

    With unified memory, CUDA counts the page cache as used and knows of no cgroup, and the host
    needs a share for itself.
    """
    return held_bytes + (int(HOST_SHARE * host.available_bytes()) if unified else free_bytes)


def refusal(point: Point, variant: str, device: Device, room_bytes: int) -> tuple[str, str] | None:
    """The status and reason of a variant that must not be tried in `room_bytes` of memory.

    A GPU is sent what is predicted to miss narrowly: its capped allocator refuses safely, which
    tests the prediction.
    """
    experiment, case = registry.find(point.experiment), Case(point.params, variant, device)
    if reason := experiment.why_unsupported(case) or experiment.cannot_run(case):
        return "unsupported", reason
    needed_bytes = experiment.cost(case).footprint_bytes
    if needed_bytes <= room_bytes * (_FAR_BEYOND if device.is_gpu else 1):
        return None
    needed, room = units.size(needed_bytes), units.size(room_bytes)
    where = "GPU" if device.is_gpu else "host"
    return "out_of_memory", f"it would need {needed}, and this {where} can spare {room}"
