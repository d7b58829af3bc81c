"""Which event encloses which, and which operator launched each piece of GPU work."""

from typing import TypeVar

import numpy as np

from perfcore.traces.collect import Rows
from perfcore.traces.model import NONE, GpuWork, HostWork, Ints, Kind, Nested, Spans, look_up

_Spans = TypeVar("_Spans", bound=Spans)


def _spans(rows: Spans) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    return rows.kind, rows.name, rows.lane, rows.start_ns, rows.end_ns


def _in_call_order(rows: _Spans) -> _Spans:
    return rows.take(np.lexsort((rows.kind, -rows.end_ns, rows.start_ns, rows.lane)))


def _tree(rows: Spans) -> tuple[Ints, Ints, Ints]:
    """Parent, depth and last descendant. As in torch, a child lies wholly inside its parent."""
    # An event closes those that end before it does, or as it starts. A new thread closes all.
    reach_ns, indices = np.maximum(rows.end_ns, rows.start_ns + 1), np.arange(len(rows))
    parent = np.where(np.diff(rows.lane, prepend=NONE) == 0, indices - 1, NONE)
    # Each starts from the event before it, and skips all that this one has skipped so far.
    seeking = np.flatnonzero(parent != NONE)
    while len(seeking := seeking[rows.end_ns[parent[seeking]] < reach_ns[seeking]]):
        parent[seeking] = parent[parent[seeking]]
        seeking = seeking[parent[seeking] != NONE]
    last = indices.copy()  # its last child, then that one's, and so on
    np.maximum.at(last, parent[parent != NONE], indices[parent != NONE])
    while ((further := last[last]) != last).any():
        last = further
    closed = np.cumsum(np.bincount(last + 1, minlength=len(rows) + 1))[:-1]
    return parent.astype(np.int32), (indices - closed).astype(np.int32), last.astype(np.int32)


def flat(rows: Rows) -> Spans:
    return Spans(*_spans(rows))


def nest(rows: Spans) -> Nested:
    rows = _in_call_order(rows)
    return Nested(*_spans(rows), *_tree(rows))


def _launches(host: Rows, gpu: Rows) -> tuple[Ints, int]:
    """Each GPU event's call, and how many of them had a choice.

    `External id` often matches no operator, or the wrong one, so only `correlation` is used. Merged
    traces repeat it, and then the latest such call before the event is taken.
    """
    calls = np.flatnonzero((host.kind == Kind.CALL) & (host.correlation != NONE))
    if not len(calls):
        return np.full(len(gpu), NONE), 0
    calls = calls[np.lexsort((host.start_ns[calls], host.correlation[calls]))]
    ids, starts_ns = host.correlation[calls], host.start_ns[calls]
    first, after = (np.searchsorted(ids, gpu.correlation, side) for side in ("left", "right"))
    chosen = first.clip(max=len(calls) - 1)
    if (repeated := after - first > 1).any():
        times_ns = np.sort(starts_ns)
        order = np.searchsorted(ids, ids) * (len(calls) + 1) + np.searchsorted(times_ns, starts_ns)
        until = first * (len(calls) + 1) + np.searchsorted(times_ns, gpu.start_ns, "right")
        chosen = np.maximum(chosen, np.searchsorted(order, until) - 1)
    return np.where(after > first, calls[chosen], NONE), int(repeated.sum())


def enclosing_operator(host: HostWork, index: Ints) -> Ints:
    """For each host event, the innermost operator that is it or is around it."""
    index = index.copy()
    climbing = np.flatnonzero(index != NONE)
    while len(climbing := climbing[host.kind[index[climbing]] != Kind.OPERATOR]):
        index[climbing] = host.parent[index[climbing]]
        climbing = climbing[index[climbing] != NONE]
    return index


def _seat_overhead(rows: Rows) -> None:
    """The profiler's own work names no thread. Where all stand still for it, it is the latest's."""
    overhead = rows.kind == Kind.OVERHEAD
    if overhead.all() or not overhead.any():
        return
    order = np.flatnonzero(~overhead)[np.argsort(rows.start_ns[~overhead])]
    starts_ns, ends_ns = rows.start_ns[order], np.sort(rows.end_ns[order])
    from_ns, to_ns = rows.start_ns[overhead], rows.end_ns[overhead]
    started = np.searchsorted(starts_ns, from_ns)
    still = (started > 0) & (started == np.searchsorted(starts_ns, to_ns))
    still &= np.searchsorted(ends_ns, from_ns, "right") == np.searchsorted(ends_ns, to_ns)
    rows.lane[overhead] = np.where(still, rows.lane[order[started - 1]], rows.lane[overhead])


def link(host_rows: Rows, gpu_rows: Rows) -> tuple[HostWork, GpuWork, int]:
    """With the number of GPU events whose launch is in doubt."""
    _seat_overhead(host_rows)
    host_rows = _in_call_order(host_rows)
    shape = host_rows.shape.astype(np.int32)
    sequence = np.where(host_rows.kind == Kind.OPERATOR, host_rows.correlation, NONE)
    host = HostWork(*_spans(host_rows), *_tree(host_rows), shape, host_rows.detail, sequence)
    gpu_rows = gpu_rows.take(np.argsort(gpu_rows.start_ns, kind="stable"))
    launch, in_doubt = _launches(host_rows, gpu_rows)
    operator = enclosing_operator(host, look_up(host.parent, launch))
    return host, GpuWork(*_spans(gpu_rows), gpu_rows.shape, launch, operator), in_doubt
