"""The stretches in which the GPU was idle, and what the host did meanwhile."""

from dataclasses import dataclass

import numpy as np

from perfcore import units
from perfcore.traces.intervals import Union
from perfcore.traces.model import NONE, Columns, Ints, Mask, Record, Spans, Trace, look_up, sum_by
from perfcore.traces.names import short_name
from perfcore.traces.steps import wall_ns

_LAUNCH_LATENCY_NS = 20_000  # at most, from a launch call's return to its work's start
_LISTED = 10
_MOST_ACTIVITIES = 3
_BETWEEN = "code between operators"


@dataclass(frozen=True)
class Gaps(Columns):
    start_ns: Ints
    end_ns: Ints
    next_event: Ints  # into Trace.gpu; NONE after the last
    waiting_ns: Ints  # its first part, until the host had launched the next event

    @property
    def duration_ns(self) -> Ints:
        return self.end_ns - self.start_ns

    @property
    def host_was_late(self) -> Mask:
        return 2 * self.waiting_ns > self.duration_ns


def find_gaps(trace: Trace, busy: Union) -> Gaps:
    first_ns, last_ns = wall_ns(trace)
    start_ns, end_ns = np.append(first_ns, busy.end_ns), np.append(busy.start_ns, last_ns)
    launched_ns = np.append(look_up(trace.host.end_ns, trace.gpu.launch[busy.first]), last_ns)
    ready_ns = np.minimum(launched_ns + _LAUNCH_LATENCY_NS, end_ns)
    waiting_ns = np.where(launched_ns > start_ns, ready_ns - start_ns, 0)
    return Gaps(start_ns, end_ns, np.append(busy.first, NONE), waiting_ns).take(end_ns > start_ns)


def _overlap_ns(spans: Spans, start_ns: int, end_ns: int) -> Ints:
    return np.minimum(spans.end_ns, end_ns) - np.maximum(spans.start_ns, start_ns)


def _activities(trace: Trace, threads: Ints, start_ns: int, end_ns: int) -> str:
    """The names with the most self time in the gap."""
    near = np.flatnonzero(trace.host.overlapping(start_ns, end_ns))
    host = trace.host.take(near[np.isin(trace.host.lane[near], threads)])
    inside_ns, size = _overlap_ns(host, start_ns, end_ns), len(trace.names)
    inner = host.parent != NONE
    self_ns = sum_by(host.name, inside_ns, size)
    self_ns -= sum_by(trace.host.name[host.parent[inner]], inside_ns[inner], size)
    times_ns = {trace.names[n]: int(self_ns[n]) for n in np.argsort(-self_ns)[:_MOST_ACTIVITIES]}
    working = Union(host.take(np.argsort(host.start_ns)))
    worked_ns = int(working.within(np.array([start_ns]), np.array([end_ns]))[0])
    times_ns[_BETWEEN] = end_ns - start_ns - worked_ns
    ranked = sorted(times_ns.items(), key=lambda item: -item[1])[:_MOST_ACTIVITIES]
    shares = ((name, time_ns / (end_ns - start_ns)) for name, time_ns in ranked)
    return ", ".join(f"{name} ({units.percent(min(s, 1))})" for name, s in shares if s >= 0.05)


def _innermost(trace: Trace, spans: Spans, threads: Ints, start_ns: int, end_ns: int) -> str | None:
    """The shortest of the spans that hold most of the gap."""
    spans = spans.take(2 * _overlap_ns(spans, start_ns, end_ns) > end_ns - start_ns)
    spans = spans.take(np.isin(spans.lane, threads))
    return trace.names[spans.name[np.argmin(spans.duration_ns)]] if len(spans) else None


def longest(trace: Trace, gaps: Gaps) -> list[Record]:
    launches = trace.gpu.launch[trace.gpu.launch != NONE]
    threads, records = np.unique(trace.host.lane[launches]), []
    for index in np.argsort(-gaps.duration_ns, kind="stable")[:_LISTED]:
        window = int(gaps.start_ns[index]), int(gaps.end_ns[index])
        cause = "the host" if gaps.host_was_late[index] else "work already queued"
        next_kernel = None
        if (following := gaps.next_event[index]) != NONE:
            next_kernel = short_name(trace.names[trace.gpu.name[following]])
            cause = "unknown" if trace.gpu.launch[following] == NONE else cause
        records.append(
            {
                "idle_s": (window[1] - window[0]) / 1e9,
                "start_s": window[0] / 1e9,
                "waiting_for": cause,
                "host_activity": _activities(trace, threads, *window) if len(threads) else None,
                "annotation": _innermost(trace, trace.annotations, threads, *window),
                "python_function": _innermost(trace, trace.python, threads, *window),
                "next_kernel": next_kernel,
            }
        )
    return records
