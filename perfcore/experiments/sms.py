"""The parameter that runs an experiment on only some of a card's SMs."""

from dataclasses import dataclass
from typing import Any

from perfcore.errors import InputError
from perfcore.experiments.spec import Case, Param
from perfcore.hardware import driver
from perfcore.hardware.device import Device
from perfcore.results.types import SMS_PARAM

_FIRST_CUDA = (12, 8)  # that torch's green contexts take


@dataclass(frozen=True)
class SmCount(Param):
    """A point on all SMs leaves it out, and so is the same point whichever way it was asked for."""

    def parse(self, value: object) -> Any:
        return 0 if str(value).strip().lower() in ("", "all") else super().parse(value)

    def is_left_out(self, value: Any, device: Device) -> bool:
        if value > device.sm_count:
            has = f"{device.name} has {device.sm_count} SMs" if device.is_gpu else "a CPU has none"
            raise InputError(f"{self.name} is {value}, and {has}")
        return value in (0, device.sm_count)


SMS = SmCount(
    SMS_PARAM,
    "SMs",
    0,
    "Run on only this many SMs, in a CUDA green context. 0 is all of them.",
    high=2000,
    low=0,
    on_device=lambda device: device.sm_count,
)


def sm_count(case: Case) -> int:
    return int(case.params.get(SMS.name) or case.device.sm_count)


def partition_sizes(device: Device) -> range:
    """The sizes that a green context can have, short of the whole card, as cuda.h gives them."""
    least, step = {7: (2, 2), 8: (4, 2)}.get(device.capability[0], (8, 8))
    return range(least, device.sm_count, step)


def why_no_partition(case: Case) -> str | None:
    if (sms := sm_count(case)) == case.device.sm_count:
        return None
    sizes, version = partition_sizes(case.device), driver.cuda_version()
    if version and version < _FIRST_CUDA:
        return (
            "fewer SMs need green contexts, and so a driver for CUDA 12.8; "
            f"this one is for {version[0]}.{version[1]}"
        )
    if sms not in sizes:
        return (
            f"this card's green contexts take {sizes.start} SMs or more, in steps of {sizes.step}"
        )
    return None
