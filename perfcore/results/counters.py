"""A call's hardware counters, from those of its kernels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Kernel = Mapping[str, Any]  # as `hardware.ncu.kernels` gives it

_ADDED = ("dram_read_bytes", "dram_written_bytes", "l2_read_bytes", "l2_written_bytes")
_BY_TIME = ("achieved_occupancy_share", "theoretical_occupancy_share", "tensor_core_share")


class Counters(NamedTuple):
    """None is a counter that was not read."""

    kernel_time_s: float | None
    dram_bytes: int | None
    dram_read_bytes: int | None
    dram_written_bytes: int | None
    l2_read_bytes: int | None  # what the SMs asked of L2
    l2_written_bytes: int | None
    l2_hit_share: float | None
    sectors_per_request: float | None  # of a warp's global loads; TMA's make no request
    achieved_occupancy_share: float | None
    theoretical_occupancy_share: float | None
    tensor_core_share: float | None  # of the cycles
    main_stall: str | None
    main_stall_share: float | None  # of the cycles that warps are resident


def totals(kernels: Sequence[Kernel]) -> Counters:
    """Amounts are added. The hit rate is weighted by sectors, and the other shares by time."""

    def total(*names: str) -> Any:
        values = [kernel.get(name) for kernel in kernels for name in names]
        return None if None in values else sum(filter(None, values))

    def mean(name: str, weight: str = "time_s") -> Any:
        if total(name) is None or not total(weight):
            return None
        return float(sum(kernel[name] * kernel[weight] for kernel in kernels) / total(weight))

    stalls: dict[str, float] = defaultdict(float)
    if time_s := total("time_s"):
        for kernel in kernels:
            for name, share in kernel["stall_shares"].items():
                stalls[name] += share * kernel["time_s"] / time_s
    stall = max(stalls, key=stalls.__getitem__, default=None)
    sectors, requests = total("load_sectors"), total("load_requests")
    return Counters(
        kernel_time_s=time_s,
        dram_bytes=total("dram_read_bytes", "dram_written_bytes"),
        l2_hit_share=mean("l2_hit_share", "l2_sectors"),
        sectors_per_request=sectors / requests if sectors and requests else None,
        main_stall=stall,
        main_stall_share=stalls[stall] if stall else None,
        **{name: total(name) for name in _ADDED},
        **{name: mean(name) for name in _BY_TIME},
    )
