"""The profiler's own cost to the host, and the waits that would be left without it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from perfcore.traces.gaps import Gaps
from perfcore.traces.model import NONE, Ints, Kind, Trace, look_up, named
from perfcore.traces.steps import wall_ns

# What recording one event adds. They are fitted to how much longer an H100's host took to issue
# 45 steps of 14 models under torch 2.11's profiler, with and without shapes and stacks.
_OPERATOR_NS = 250
_SHAPES_NS = 1100
_LAUNCH_NS = 8800  # CUPTI's record of the call and of its kernel
_OTHER_CALL_NS = 2200
_PYTHON_NS = 440
_MOST_SHARE = 0.65  # of any stretch of the host's time: a faster host pays less for an event

_QUEUED_LAUNCHES = 1024  # how far the host can run ahead of the GPU
_LONGEST_CALL_NS = 50_000  # a runtime call that takes longer is waiting for the GPU
_BUFFERS = re.compile("Activity Buffer Request|Buffer Flush|Instrumentation")
SYNC = re.compile(r"(Device|Stream|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$")


@dataclass(frozen=True)
class Unprofiled:
    """An estimate of the same run without the profiler."""

    gaps: Gaps  # with the `waiting_ns` that is left
    overhead_s: float  # the host's time that the profiler took
    host_s: float  # the host's own work, without its waits for the GPU

    @property
    def waiting_s(self) -> float:
        return int(self.gaps.waiting_ns.sum()) / 1e9


def launching_calls(trace: Trace, pattern: re.Pattern[str]) -> Ints:
    """The runtime calls of such a name, on the threads that launch GPU work."""
    host, launches = trace.host, trace.gpu.launch
    calls = named(trace, host, Kind.CALL, pattern)
    return calls[np.isin(host.lane[calls], np.unique(host.lane[launches[launches != NONE]]))]


def _between(edges_ns: Ints, at_ns: Ints, costs_ns: Ints | int) -> np.ndarray:
    """The costs that fall between each edge and the next."""
    weights = np.broadcast_to(costs_ns, len(at_ns))
    return np.bincount(np.searchsorted(edges_ns, at_ns), weights, len(edges_ns) + 1)[1:-1]


def _costs_ns(trace: Trace, launches: Ints, edges_ns: Ints) -> np.ndarray:
    host = trace.host
    each_ns = np.select(
        [host.kind == Kind.OPERATOR, host.kind == Kind.CALL],
        [_OPERATOR_NS + _SHAPES_NS * (host.shape != NONE), _OTHER_CALL_NS],
    )
    each_ns[launches] = _LAUNCH_NS
    # Other threads, such as NCCL's watchdog, pay for their events without holding up a launch.
    threads = np.unique(host.lane[launches])
    recording_ns = _between(edges_ns, host.start_ns, each_ns * np.isin(host.lane, threads))
    python = trace.python
    recording_ns += _between(edges_ns, python.start_ns[np.isin(python.lane, threads)], _PYTHON_NS)
    buffers = host.take(named(trace, host, Kind.OVERHEAD, _BUFFERS))
    buffers_ns, spans_ns = (
        _between(edges_ns, buffers.start_ns, buffers.duration_ns),
        np.diff(edges_ns),
    )
    buffers_ns = np.minimum(buffers_ns, spans_ns)
    return np.asarray(buffers_ns + np.minimum(recording_ns, _MOST_SHARE * (spans_ns - buffers_ns)))


def _left_ns(stretches: Sequence[list[float]], lead_ns: float) -> tuple[list[float], float]:
    """What is left of each wait, and the lead at the end. Without the profiler the host would be
    further ahead by its cost so far. A wait uses that lead up, and only so much of it has room."""
    left_ns = []
    for cost_ns, waiting_ns, room_ns in zip(*stretches, strict=True):
        lead_ns = (lead_ns if lead_ns < room_ns else room_ns) + cost_ns - waiting_ns
        left_ns.append(-lead_ns if lead_ns < 0 else 0)
        lead_ns = lead_ns if lead_ns > 0 else 0
    return left_ns, lead_ns


def without_profiler(trace: Trace, gaps: Gaps) -> Unprofiled:
    host, gpu = trace.host, trace.gpu
    launches = np.unique(gpu.launch[gpu.launch != NONE])
    if not len(launches):
        return Unprofiled(gaps, 0.0, 0.0)
    (first_ns, last_ns), issued_ns = wall_ns(trace), host.end_ns[launches]
    first_ns, last_launch_ns = min(first_ns, int(issued_ns.min())), int(issued_ns.max())
    waits = np.flatnonzero(gaps.waiting_ns > 0)
    # A stretch of the host's time ends with each launch that the GPU waited for, and at each sync.
    late_ns = look_up(host.end_ns, look_up(gpu.launch, gaps.next_event[waits]), last_ns)
    late_ns = np.maximum.accumulate(late_ns.clip(first_ns))
    syncs = launching_calls(trace, SYNC)
    # Whoever profiles ends with a sync of the whole device, which the loop itself does not have.
    closing = named(trace, host, Kind.CALL, re.compile("DeviceSynchronize"))
    syncs = np.setdiff1d(syncs, closing[host.start_ns[closing] >= last_launch_ns])
    synced_ns = host.end_ns[syncs].clip(first_ns)
    ends_ns = np.concatenate((late_ns, synced_ns, [max(last_launch_ns, late_ns.max(initial=0))]))
    order = np.argsort(ends_ns, kind="stable")
    costs_ns = _costs_ns(trace, launches, np.append(first_ns, ends_ns[order]))
    is_sync = (order >= len(waits)) & (order < len(ends_ns) - 1)
    waiting_ns = np.append(gaps.waiting_ns[waits], np.zeros(len(syncs) + 1, int))[order]
    # In a loop, the host takes its lead into the next step. A sync loses it.
    ahead_ns = 0 if len(syncs) else max(int(gpu.end_ns.max()) - last_launch_ns, 0)
    most_ns = _QUEUED_LAUNCHES * float(costs_ns.sum()) / len(launches) + ahead_ns
    room_ns = np.where(np.roll(is_sync, 1), 0, (most_ns - costs_ns).clip(0))
    stretches = [column.tolist() for column in (costs_ns, waiting_ns, room_ns)]
    left_ns, lead_ns = _left_ns(stretches, 0)
    if lead_ns + ahead_ns and room_ns[0]:
        left_ns, _ = _left_ns(stretches, lead_ns + ahead_ns)
    still_ns = np.zeros_like(gaps.waiting_ns)
    still_ns[waits] = np.array(left_ns)[order < len(waits)]

    calls = host.take((host.kind == Kind.CALL) & (host.start_ns < last_launch_ns))
    calls = calls.take(np.isin(calls.lane, host.lane[launches]) & (calls.start_ns > first_ns))
    blocked_ns = (calls.duration_ns - _LONGEST_CALL_NS).clip(0).sum(dtype=float)
    host_ns = max(last_launch_ns - first_ns - blocked_ns - costs_ns.sum(), 0)
    return Unprofiled(
        replace(gaps, waiting_ns=still_ns), float(costs_ns.sum()) / 1e9, float(host_ns) / 1e9
    )
