"""Where the wall-clock time went, and what that makes the limit."""

from dataclasses import dataclass

import numpy as np

from perfcore import units
from perfcore.traces.gaps import Gaps
from perfcore.traces.intervals import Union
from perfcore.traces.layers import Layers
from perfcore.traces.model import Kind, Trace
from perfcore.traces.steps import step_spans, wall_ns

_LIMITING_SHARE = 0.3


@dataclass(frozen=True)
class Summary:
    kernel_count: int
    kernel_time_s: float
    gpu_time_s: float  # the sum over kernels, copies and memsets
    gpu_busy_s: float
    gpu_span_s: float | None
    wall_s: float | None  # that span, widened to the steps. The four parts add up to it
    compute_s: float
    communication_s: float
    exposed_communication_s: float
    exposed_copy_s: float
    idle_s: float
    waiting_for_host_s: float
    limit: str | None  # host, communication, copies, gaps or GPU


def summarise(trace: Trace, layers: Layers, gaps: Gaps) -> Summary:
    gpu, (first_ns, last_ns) = trace.gpu, wall_ns(trace)
    (parts,) = layers.split(np.array([first_ns]), np.array([last_ns]))
    wall_s, waiting_s = (last_ns - first_ns) / 1e9, int(gaps.waiting_ns.sum()) / 1e9
    losses_s = {
        "host": waiting_s,
        "communication": parts["exposed_communication_s"],
        "copies": parts["exposed_copy_s"],
        "gaps": parts["idle_s"] - waiting_s,
    }
    worst = max(losses_s, key=losses_s.__getitem__)
    limit = worst if losses_s[worst] > min(_LIMITING_SHARE * wall_s, parts["compute_s"]) else "GPU"
    return Summary(
        kernel_count=int(gpu.is_kernel.sum()),
        kernel_time_s=float(gpu.duration_ns[gpu.is_kernel].sum(dtype=float)) / 1e9,
        gpu_time_s=float(gpu.duration_ns.sum(dtype=float)) / 1e9,
        gpu_busy_s=layers.busy.total_ns / 1e9,
        gpu_span_s=int(gpu.end_ns.max() - gpu.start_ns[0]) / 1e9 if len(gpu) else None,
        wall_s=wall_s if len(gpu) else None,
        communication_s=Union(gpu.take(gpu.kind == Kind.COMMUNICATION)).total_ns / 1e9,
        waiting_for_host_s=waiting_s,
        limit=limit if wall_s else None,
        **parts,
    )


def verdict(summary: Summary) -> str:
    if not (summary.wall_s and summary.limit):
        return ""

    def share(time_s: float) -> str:
        return units.percent(time_s / (summary.wall_s or 1))

    waiting, exposed = share(summary.waiting_for_host_s), share(summary.exposed_communication_s)
    span = "from its first work to its last" if summary.wall_s == summary.gpu_span_s else "profiled"
    computing = f"computes for {share(summary.compute_s)} of the {units.duration(summary.wall_s)}"
    computing += f" {span}"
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


def unjudged(trace: Trace, summary: Summary) -> str:
    """Without steps, nothing tells the program's own start and end from the profiler's."""
    if not summary.wall_s or len(step_spans(trace)):
        return ""
    outside_s = trace.end_ns / 1e9 - summary.wall_s
    if outside_s <= _LIMITING_SHARE * trace.end_ns / 1e9:
        return ""
    return (
        f"That leaves out {units.duration(outside_s)} of host time before and after, "
        "as the trace marks no steps."
    )
