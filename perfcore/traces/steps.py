"""The steps that the profiler's schedule marked, and the time in each."""

import numpy as np

from perfcore.traces.layers import PARTS, Layers
from perfcore.traces.model import NONE, Kind, Record, Spans, Trace, look_up

_STEP = "ProfilerStep"
_BEFORE, _AFTER = "before the first step", "after the last step"


def step_spans(trace: Trace) -> Spans:
    """Without the empty one that a last call of `step()` opens."""
    marks = trace.annotations
    named = [number for number in np.unique(marks.name) if trace.names[number].startswith(_STEP)]
    marks = marks.take(np.isin(marks.name, named))
    marks = marks.take(np.argsort(marks.start_ns, kind="stable"))
    operators_ns = trace.host.start_ns[trace.host.kind == Kind.OPERATOR]
    launches_ns = trace.host.start_ns[trace.gpu.launch[trace.gpu.launch != NONE]]
    last_work_ns = max(operators_ns.max(initial=NONE), launches_ns.max(initial=NONE))
    is_empty = len(marks) > 1 and marks.start_ns[-2] <= last_work_ns < marks.start_ns[-1]
    return marks.take(np.arange(len(marks) - bool(is_empty)))


def wall_ns(trace: Trace) -> tuple[int, int]:
    """The start and end of the GPU's work, widened to the steps: one may begin by loading data."""
    gpu, marks = trace.gpu, step_spans(trace)
    if not len(gpu):
        return 0, 0
    first_ns, last_ns = int(gpu.start_ns[0]), int(gpu.end_ns.max())
    return int(marks.start_ns.min(initial=first_ns)), int(marks.end_ns.max(initial=last_ns))


def outside_steps_share(rows: list[Record]) -> float:
    """Of the time in which the GPU was busy."""
    busy_s = [(row["step"], sum(row.get(part, 0) for part in PARTS[:-1])) for row in rows]
    all_s = sum(time_s for _, time_s in busy_s)
    return float(sum(s for step, s in busy_s if step in (_BEFORE, _AFTER)) / (all_s or 1))


def step_rows(trace: Trace, layers: Layers) -> list[Record]:
    """A step ends when the host has left it and the GPU has finished what it launched.

    The next begins there, so that steps never overlap however far ahead the host runs.
    """
    marks, gpu = step_spans(trace), trace.gpu
    if not len(marks):
        return []
    # Work whose launch is not in the trace was queued no later than the work that follows it.
    known = gpu.launch != NONE
    launched_ns = np.where(known, look_up(trace.host.start_ns, gpu.launch), gpu.start_ns)
    launched_ns = np.where(known, launched_ns, np.minimum.accumulate(launched_ns[::-1])[::-1])
    launched_ns[: known.argmax() if known.any() else 0] = -1
    edges_ns = np.maximum.accumulate(np.append(marks.start_ns[0], marks.end_ns))
    finished_ns = np.append(edges_ns, 0)
    np.maximum.at(finished_ns, np.searchsorted(edges_ns, launched_ns, "right"), gpu.end_ns)
    bounds_ns = np.maximum.accumulate(np.append(gpu.start_ns.min(initial=edges_ns[0]), finished_ns))
    labels = [trace.names[name].replace(f"{_STEP}#", "step ") for name in marks.name]
    labels = [_BEFORE, *labels, _AFTER]
    splits = layers.split(bounds_ns[:-1], bounds_ns[1:])
    return [
        {"step": label, "start_s": int(start_ns) / 1e9, "duration_s": int(duration_ns) / 1e9}
        | (parts if len(gpu) else {})
        for number, (label, start_ns, duration_ns, parts) in enumerate(
            zip(labels, bounds_ns, np.diff(bounds_ns), splits, strict=False)
        )
        if duration_ns or 0 < number <= len(marks)
    ]
