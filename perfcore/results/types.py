"""What a worker is asked for and what it gives back."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from math import prod
from typing import Any

Params = dict[str, Any]  # values are int, str or bool

LOADS = ("burst", "sustained")
SMS_PARAM = "sms"  # which only a point on some of the card's SMs has
_FINE_TUNING = ("lora_rank", "lora_targets", "base", "optimizer", "fused_loss", "compiled")
COUNTERS = "counters"  # in the place of a load, in the key of a profile that holds them
_ON_GPU = ("kernel", "gpu_memcpy", "gpu_memset")
_RESOURCES = ("registers per thread", "shared memory")

ResultKey = tuple[str, frozenset[tuple[str, Any]], str | None]


def optional_params(experiment: str) -> set[str]:
    """Those that a point leaves out at their defaults."""
    return {SMS_PARAM, *_FINE_TUNING * (experiment.lower() == "train_step")}


def now() -> str:
    """As results, runs and exports state their time."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def result_key(variant: str, params: Params, load: str | None = None) -> ResultKey:
    """What tells an experiment's results apart on one device. Profiles have no load."""
    return variant, frozenset(params.items()), load


@dataclass(frozen=True)
class Point:
    """One set of parameters, with the variants that are timed against each other there."""

    experiment: str
    params: Params
    variants: tuple[str, ...]
    load: str = "burst"


@dataclass(frozen=True)
class Measurement:
    experiment: str
    variant: str
    params: Params
    load: str
    status: str  # ok, out_of_memory, unsupported, wrong_result or failed
    reason: str | None = None
    timing: str | None = None  # graph, eager or host
    time_s: float | None = None  # the median sample
    time_low_s: float | None = None  # the samples' quartiles
    time_high_s: float | None = None
    samples: int | None = None
    cache: str | None = None  # "cold" where the rotated inputs exceed L2 three times, else "warm"
    throttle: list[str] | None = None
    contended: bool | None = None  # another process was computing on the GPU
    peak_memory_bytes: int | None = None
    check_error: float | None = None  # relative to the higher-precision reference
    details: dict[str, Any] = field(default_factory=dict)
    measured_at: str | None = None

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def key(self) -> ResultKey:
        return result_key(self.variant, self.params, self.load)


def launch_shapes(trace: dict[str, Any]) -> tuple[list[list[int]], list[list[int]]]:
    """Each GPU event's grid; and its block's threads, registers a thread and bytes of shared
    memory. Both are empty for a copy."""
    events = (event for event in trace["traceEvents"] if event.get("cat") in _ON_GPU)
    found = [event["args"] for event in sorted(events, key=lambda event: event["ts"])]
    return [each.get("grid", []) for each in found], [
        [prod(each["block"]), *(each[name] for name in _RESOURCES)]
        if each.keys() >= {"block", *_RESOURCES}
        else []
        for each in found
    ]


@dataclass(frozen=True)
class Profile:
    """What torch.profiler or Nsight Compute saw of a variant. `reason` is set on a failure."""

    experiment: str
    variant: str
    params: Params
    kernels: list[str] = field(default_factory=list)  # one per launch; operators on a CPU
    trace: str | None = None  # Chrome trace JSON
    key_averages: list[dict[str, Any]] | None = None
    reason: str | None = None
    grids: list[list[int]] | None = None  # of the kernels, on a GPU; a copy has an empty one
    counters: list[dict[str, Any]] | None = None  # Nsight Compute's, of each launch
    blocks: list[list[int]] | None = None  # beside each grid, as `launch_shapes` gives them

    @property
    def ok(self) -> bool:
        return self.reason is None

    @property
    def key(self) -> ResultKey:
        return result_key(self.variant, self.params, None if self.counters is None else COUNTERS)
