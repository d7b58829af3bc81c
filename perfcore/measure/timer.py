"""The timer. docs/method/timing.md gives the reason for each constant."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from perfcore.errors import first_line
from perfcore.hardware.device import Device
from perfcore.hardware.power import Meter
from perfcore.hardware.telemetry import throttle_reasons
from perfcore.workloads.base import Call

_L2_MULTIPLE = 3
_MAX_SETS = 256
_MAX_CALLS = 256
_SHORTEST_BURST_S = 0.25e-3
_LONGEST_ROTATION_S = 20e-3
_DELAY_CYCLES = 400_000  # about 0.2 ms: long enough for the host to queue the work behind it
_SAMPLES = 9
_FEWEST_SAMPLES = 3
_SAMPLING_BUDGET_S = 0.25
_REST_RATIO = 2
_LONGEST_REST_S = 0.1
_LONGEST_WAKING_S = 20e-3
_SUSTAINED_SAMPLE_S = 0.05
_SUSTAINED_LEAD_IN_S = 1.0
_SUSTAINED_SAMPLING_S = 1.0
_RECOVERY_S = 1.5  # after sustained load, the power cap holds the clock down for about a second
_CONTENTION_PROBES = 5
_CONTENTION_PAUSE_S = 0.3e-3
_CONTENDED_WAIT_S = 0.5e-3

_recovered_at_s: dict[Device, float] = {}


class CaptureError(Exception):
    """A variant that declares graph timing could not be captured."""


def elapsed_s(work: Call, timing: str) -> float:
    """How long `work` takes, by the host clock or between two CUDA events."""
    if timing == "host":
        started = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - started
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if timing == "graph":  # otherwise the GPU waits for the launch, and the wait is timed
        torch.cuda._sleep(_DELAY_CYCLES)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def is_contended(device: Device) -> bool | None:
    """Whether another process is computing on the GPU now. Unknown on a CPU.

    An idle GPU answers in tens of microseconds. A shared one first finishes the other process's
    time slice, about 2 ms. Unlike NVML's process list, this ignores idle processes and needs no
    process IDs, which containers hide.
    """
    if not device.is_gpu:
        return None
    torch.cuda.synchronize()
    waits_s = []
    for _ in range(_CONTENTION_PROBES):
        time.sleep(_CONTENTION_PAUSE_S)  # gives up our own time slice
        waits_s.append(elapsed_s(lambda: torch.cuda._sleep(1), "host"))
    return statistics.median(waits_s) > _CONTENDED_WAIT_S


def input_sets(set_bytes: int, call_s: float, device: Device) -> tuple[int, str | None]:
    """How many sets of inputs and outputs to rotate through, and whether L2 is then cold."""
    if not device.is_gpu:
        return 1, None
    needed = math.ceil(_L2_MULTIPLE * device.l2_bytes / set_bytes)
    sets = max(1, min(needed, _MAX_SETS, int(_LONGEST_ROTATION_S / call_s)))
    return sets, "cold" if sets >= needed else "warm"


def call_order(sets: int, wanted: float) -> list[int]:
    """The sets that a burst takes: `wanted` calls and half a rotation, or one whole rotation.

    Were it whole rotations only, noise in `wanted` could double a burst and so move its result. A
    part of a rotation takes the middle sets, whose turns before and after are the furthest away.
    """
    rounds, left = divmod(max(sets, math.ceil(wanted + (sets - 1) / 2)), sets)
    first = (sets - left) // 2
    return [*range(sets)] * rounds + [*range(first, first + left)]


def _capture(work: Call) -> Callable[[], None]:
    # Not `torch.cuda.graph`, which can collect garbage first: that takes longer than the timing.
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin()
        try:
            work()
        finally:
            graph.capture_end()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        cause = first_line(error.__context__ or error)
        raise CaptureError(f"a variant could not be captured in a CUDA graph ({cause})") from error
    return graph.replay


@dataclass
class Burst:
    """A batch of calls that is timed as one sample, and the samples taken of it."""

    calls: Sequence[Call]  # one per input set; a graph does not keep its inputs alive, these do
    call_s: float  # a first estimate
    timing: str
    warm: bool = False  # its sets do not outgrow L2
    shortest_s: float = 0.0  # if its calls must run for longer than usual
    samples_s: list[float] = field(default_factory=list)
    throttle: set[str] | None = None
    readings: dict[str, float] = field(default_factory=dict)  # of a meter, where there was one

    def __post_init__(self) -> None:
        wanted = min(max(_SHORTEST_BURST_S, self.shortest_s) / self.call_s, _MAX_CALLS)
        order = call_order(len(self.calls), wanted)
        self._count = len(order)

        def rotate() -> None:
            # Each set keeps its output until its next turn. Otherwise the allocator hands every
            # call the same block, and the writes never leave L2.
            outputs: list[object] = [None] * len(self.calls)
            for index in order:
                outputs[index] = None
                outputs[index] = self.calls[index]()

        self._work = _capture(rotate) if self.timing == "graph" else rotate
        self._stream = None
        if self.timing == "graph":
            # Replay where programs do. In a process that has only ever used one stream, kernels
            # follow each other about 0.3 µs closer, until something touches a second one.
            self._stream = torch.cuda.default_stream()
            self._stream.wait_stream(torch.cuda.current_stream())

    def run(self, repeats: int = 1) -> float:
        """Seconds that `repeats` batches take back to back."""
        with torch.cuda.stream(self._stream) if self._stream is not None else nullcontext():
            return elapsed_s(lambda: [self._work() for _ in range(repeats)], self.timing)

    def sample(self, device: Device, repeats: int = 1) -> float:
        took_s = self.run(repeats)
        self.samples_s.append(took_s / (repeats * self._count))
        if (reasons := throttle_reasons(device)) is not None:
            self.throttle = {*(self.throttle or ()), *reasons}
        return took_s

    def needs_waking(self, device: Device) -> bool:
        """After a rest, the host's first calls take up to 0.7 ms longer. Only a graph hides it."""
        return device.is_gpu and self.timing != "graph" and self.call_s < _LONGEST_WAKING_S

    def quartiles_s(self) -> list[float]:
        return statistics.quantiles(self.samples_s, n=4, method="inclusive")


def _rest(busy_s: float, device: Device, awake: bool) -> None:
    """The card rests. If `awake` the host does not, since a core that has slept runs slower."""
    rest_s = min(_REST_RATIO * busy_s, _LONGEST_REST_S) if device.is_gpu else 0
    until_s = time.perf_counter() + rest_s
    while (left_s := until_s - time.perf_counter()) > 0:
        if not awake:
            time.sleep(left_s)


def sample_bursts(bursts: Sequence[Burst], device: Device) -> None:
    """Variants take turns, with rests that keep the card under its power cap."""
    time.sleep(max(0.0, _recovered_at_s.get(device, 0.0) - time.monotonic()))
    wanted, awake = [], any(burst.needs_waking(device) for burst in bursts)
    for burst in bursts:
        took_s = burst.run()  # a graph's first replay also uploads it
        wanted.append(max(_FEWEST_SAMPLES, min(_SAMPLES, int(_SAMPLING_BUDGET_S / took_s))))
        _rest(took_s, device, awake)
    for turn in range(max(wanted, default=0)):
        for burst, samples in zip(bursts, wanted, strict=True):
            if turn < samples:
                # Or its time would depend on the variants that it alternates with.
                if burst.warm or burst.needs_waking(device):
                    burst.run()
                _rest(burst.sample(device), device, awake)


def sample_sustained(bursts: Sequence[Burst], device: Device, metered: bool = False) -> None:
    """Each variant in turn runs without a pause, and is sampled once its clock has settled."""
    for burst in bursts:
        burst.run()
        repeats = math.ceil(_SUSTAINED_SAMPLE_S / burst.run())
        busy_s = 0.0
        while busy_s < _SUSTAINED_LEAD_IN_S:
            busy_s += burst.run(repeats)
        busy_s = 0.0
        with Meter(device) if metered else nullcontext() as meter:
            while busy_s < _SUSTAINED_SAMPLING_S or len(burst.samples_s) < _FEWEST_SAMPLES:
                busy_s += burst.sample(device, repeats)
        if meter:
            burst.readings = meter.readings(statistics.median(burst.samples_s))
    if bursts and device.is_gpu:
        _recovered_at_s[device] = time.monotonic() + _RECOVERY_S
