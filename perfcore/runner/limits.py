"""What a worker refuses, and how long a point may take. A URL can carry any value."""

from perfcore import units
from perfcore.errors import InputError, quoted
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.processes import time_limits
from perfcore.results.types import LOADS, Point

HOST_SHARE = 0.75  # of the host's memory, which a worker may hold whatever was predicted

_FAR_BEYOND = 1.25  # times the free memory; predictions of peak memory are closer than that
_SETUP_MARGIN = 3  # times the set-up that a variant declares as typical


def point_s(point: Point) -> float:
    """The wall time that a point may take, compiling included."""
    variants = map(registry.find(point.experiment).variant, point.variants)
    setup_s = sum(variant.setup_s for variant in variants)
    return time_limits.point_s() + _SETUP_MARGIN * setup_s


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
