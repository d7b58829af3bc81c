"""Where the wall-clock time went, for the whole trace and step by step."""

from dataclasses import dataclass

import numpy as np

from perfcore import units
from perfcore.traces.gaps import Gaps
from perfcore.traces.intervals import Union
from perfcore.traces.model import NONE, Ints, Kind, Record, Spans, Trace, look_up

PARTS = ("compute_s", "exposed_communication_s", "exposed_copy_s", "idle_s")
_STEP = "ProfilerStep"
_BEFORE, _AFTER = "before the first step", "after the last step"
_LIMITING_SHARE = 0.3


@dataclass(frozen=True)
class Summary:
    kernel_count: int
    kernel_time_s: float
    gpu_time_s: float  # the sum over kernels, copies and memsets
    gpu_busy_s: float
    gpu_span_s: float | None
    compute_s: float
    communication_s: float
    exposed_communication_s: float
    exposed_copy_s: float
    idle_s: float
    waiting_for_host_s: float
    limit: str | None  # host, communication, copies, gaps or GPU


class Layers:
    """Each moment counts once: as compute, else as communication, else as a copy, else as idle."""

    def __init__(self, trace: Trace) -> None:
        gpu = trace.gpu
        self.compute = Union(gpu.take(gpu.kind == Kind.KERNEL))
        self.kernels, self.busy = Union(gpu.take(gpu.is_kernel)), Union(gpu)

    def split(self, start_ns: Ints, end_ns: Ints) -> list[dict[str, float]]:
        covered = [u.within(start_ns, end_ns) for u in (self.compute, self.kernels, self.busy)]
        parts_ns = np.diff([*covered, end_ns - start_ns], axis=0, prepend=0)
        return [dict(zip(PARTS, row, strict=True)) for row in (parts_ns.T / 1e9).tolist()]


def summarise(trace: Trace, layers: Layers, gaps: Gaps) -> Summary:
    gpu = trace.gpu
    first_ns, last_ns = (gpu.start_ns[0], gpu.end_ns.max()) if len(gpu) else (0, 0)
    (parts,), span_s = (
        layers.split(np.array([first_ns]), np.array([last_ns])),
        int(last_ns - first_ns) / 1e9,
    )
    waiting_s = int(gaps.duration_ns[gaps.host_was_late].sum()) / 1e9
    losses_s = {
        "host": waiting_s,
        "communication": parts["exposed_communication_s"],
        "copies": parts["exposed_copy_s"],
        "gaps": parts["idle_s"] - waiting_s,
    }
    worst = max(losses_s, key=losses_s.__getitem__)
    limit = worst if losses_s[worst] > min(_LIMITING_SHARE * span_s, parts["compute_s"]) else "GPU"
    return Summary(
        kernel_count=int(gpu.is_kernel.sum()),
        kernel_time_s=float(gpu.duration_ns[gpu.is_kernel].sum(dtype=float)) / 1e9,
        gpu_time_s=float(gpu.duration_ns.sum(dtype=float)) / 1e9,
        gpu_busy_s=layers.busy.total_ns / 1e9,
        gpu_span_s=span_s if len(gpu) else None,
        communication_s=Union(gpu.take(gpu.kind == Kind.COMMUNICATION)).total_ns / 1e9,
        waiting_for_host_s=waiting_s,
        limit=limit if span_s else None,
        **parts,
    )


def verdict(summary: Summary) -> str:
    if not (summary.gpu_span_s and summary.limit):
        return ""

    def share(time_s: float) -> str:
        return units.percent(time_s / (summary.gpu_span_s or 1))

    waiting, exposed = share(summary.waiting_for_host_s), share(summary.exposed_communication_s)
    span = f"the {units.duration(summary.gpu_span_s)} from its first work to its last"
    computing = f"computes for {share(summary.compute_s)} of {span}"
    if summary.limit == "GPU":
        rest = f" Communication that nothing hides takes {exposed}." * bool(summary.communication_s)
        return f"The GPU is the limit: it {computing}. It waits {waiting} for the host.{rest}"
    heading, loss = {
        "host": (
            "The host is",
            f"waits {waiting} for launches. Profiling slows the host, so the real wait is shorter",
        ),
        "communication": ("Communication is", f"only talks to or awaits other ranks for {exposed}"),
        "copies": ("Copies are", f"only copies for {share(summary.exposed_copy_s)}"),
        "gaps": (
            "Gaps between kernels are",
            f"idles for {share(summary.idle_s - summary.waiting_for_host_s)} with no sign that the "
            "host was late. It may be waiting on events, or running kernels that were not recorded",
        ),
    }[summary.limit]
    return f"{heading} the limit: the GPU {computing}, and {loss}."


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


def outside_steps_share(rows: list[Record]) -> float:
    """Of the time in which the GPU was busy."""
    busy_s = [(row["step"], sum(row.get(part, 0) for part in PARTS[:-1])) for row in rows]
    all_s = sum(time_s for _, time_s in busy_s)
    return float(sum(s for step, s in busy_s if step in (_BEFORE, _AFTER)) / (all_s or 1))


def steps(trace: Trace, layers: Layers) -> list[Record]:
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
