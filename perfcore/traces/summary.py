"""Where the wall-clock time went, and what that makes the limit."""

from dataclasses import dataclass

import numpy as np

from perfcore.findings import Finding
from perfcore.traces.gaps import Gaps
from perfcore.traces.intervals import Union
from perfcore.traces.layers import Layers
from perfcore.traces.model import Kind, Trace
from perfcore.traces.overhead import Unprofiled
from perfcore.traces.steps import step_spans, wall_ns

LIMITING_SHARE = 0.3
_NOTED_SHARE = 0.02
# By limit. Each begins with the words that the page sets in bold, up to the colon.
_COMPUTES = "computes for {compute_share} of the {wall_s} {span}"
_VERDICTS = {
    "GPU": "The GPU is the limit: it " + _COMPUTES + ". It waits {host_share} for the host.",
    "host": "The host is the limit: the GPU " + _COMPUTES + ", and waits {host_share} for "
    "launches.",
    "communication": "Communication is the limit: the GPU " + _COMPUTES + ", and only talks to or "
    "awaits other ranks for {communication_share}.",
    "copies": "Copies are the limit: the GPU " + _COMPUTES + ", and only copies for "
    "{copies_share}.",
    "gaps": "Gaps between kernels are the limit: the GPU " + _COMPUTES + ", and idles for "
    "{gaps_share} with no sign that the host was late. It may be waiting on events, or running "
    "kernels that were not recorded.",
}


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
    # Estimates: the host's time that the profiler took, and the wait that is left without it.
    profiler_overhead_s: float
    unprofiled_waiting_for_host_s: float
    limit: str | None  # without the profiler: host, communication, copies, gaps or GPU

    @property
    def unprofiled_wall_s(self) -> float:
        return (self.wall_s or 0) - self.waiting_for_host_s + self.unprofiled_waiting_for_host_s

    @property
    def totals(self) -> Finding:
        detail = (
            "It ran {kernel_count:kernel} for {kernel_time_s} in all, and with copies was busy for "
            "{gpu_busy_s}."
        )
        return Finding("The GPU", "totals", detail=detail, figures=vars(self))


def summarise(trace: Trace, layers: Layers, gaps: Gaps, unprofiled: Unprofiled) -> Summary:
    gpu, (first_ns, last_ns) = trace.gpu, wall_ns(trace)
    (parts,) = layers.split(np.array([first_ns]), np.array([last_ns]))
    wall_s, waiting_s = (last_ns - first_ns) / 1e9, int(gaps.waiting_ns.sum()) / 1e9
    losses_s = {
        "host": unprofiled.waiting_s,
        "communication": parts["exposed_communication_s"],
        "copies": parts["exposed_copy_s"],
        "gaps": parts["idle_s"] - waiting_s,
    }
    worst = max(losses_s, key=losses_s.__getitem__)
    least_s = LIMITING_SHARE * (wall_s - waiting_s + unprofiled.waiting_s)
    limit = worst if losses_s[worst] > min(least_s, parts["compute_s"]) else "GPU"
    return Summary(
        kernel_count=int(gpu.is_kernel.sum()),
        kernel_time_s=float(gpu.duration_ns[gpu.is_kernel].sum(dtype=float)) / 1e9,
        gpu_time_s=float(gpu.duration_ns.sum(dtype=float)) / 1e9,
        gpu_busy_s=layers.busy.total_ns / 1e9,
        gpu_span_s=int(gpu.end_ns.max() - gpu.start_ns[0]) / 1e9 if len(gpu) else None,
        wall_s=wall_s if len(gpu) else None,
        communication_s=Union(gpu.take(gpu.kind == Kind.COMMUNICATION)).total_ns / 1e9,
        waiting_for_host_s=waiting_s,
        profiler_overhead_s=unprofiled.overhead_s,
        unprofiled_waiting_for_host_s=unprofiled.waiting_s,
        limit=limit if wall_s else None,
        **parts,
    )


def verdict(trace: Trace, summary: Summary) -> Finding | None:
    if not ((wall_s := summary.wall_s) and summary.limit):
        return None
    said = _VERDICTS[summary.limit]
    if slowed := wall_s - summary.unprofiled_wall_s > _NOTED_SHARE * wall_s:
        said = said.replace(": ", " without the profiler: as profiled, ", 1)
    found = Finding("The GPU", "verdict").with_detail(
        said,
        wall_s=wall_s,
        span="from its first work to its last" if wall_s == summary.gpu_span_s else "profiled",
        compute_share=summary.compute_s / wall_s,
        host_share=summary.waiting_for_host_s / wall_s,
        communication_share=summary.exposed_communication_s / wall_s,
        copies_share=summary.exposed_copy_s / wall_s,
        gaps_share=(summary.idle_s - summary.waiting_for_host_s) / wall_s,
    )
    if slowed:
        found = found.with_detail(
            "The profiler itself cost the host about {overhead_s}. Without it, the GPU would wait "
            "about {waiting_s} of {unprofiled_s}, and the gains allow for that.",
            overhead_s=summary.profiler_overhead_s,
            waiting_s=summary.unprofiled_waiting_for_host_s,
            unprofiled_s=summary.unprofiled_wall_s,
        )
    if summary.limit == "GPU" and summary.communication_s:
        found = found.with_detail("Communication that nothing hides takes {communication_share}.")
    # Without steps, nothing tells the program's own start and end from the profiler's.
    outside_s = trace.end_ns / 1e9 - wall_s
    if outside_s > LIMITING_SHARE * trace.end_ns / 1e9 and not len(step_spans(trace)):
        found = found.with_detail(
            "That leaves out {outside_s} of host time before and after, "
            "as the trace marks no steps.",
            outside_s=outside_s,
        )
    return found
