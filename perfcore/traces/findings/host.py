"""GPU time lost to the host: slow launches, waits for results, and copies from ordinary memory."""

import re
from collections.abc import Iterator

import numpy as np

from perfcore import units
from perfcore.traces.findings.base import Evidence, Opportunity, combined, opportunity
from perfcore.traces.gaps import Gaps
from perfcore.traces.layers import Layers
from perfcore.traces.model import NONE, Ints, Kind, Trace, look_up, named, sum_by
from perfcore.traces.overhead import SYNC, launching_calls

_LONGEST_LAUNCH_NS = 1_000_000  # a longer gap has another cause, such as loading data
_LONGEST_BUSY_NS = 500_000
_FEWEST_LAUNCHES = 16
_GRAPH_GAP_NS = 1500  # between the kernels of a CUDA graph
_SYNC_SLACK_NS = 5000  # between the host's clock and the GPU's


def _caller(trace: Trace, call: int) -> str:
    """The outermost operator around a call that is still one of torch's own."""
    host, name = trace.host, "code outside any operator"
    index, innermost = host.parent[call], True
    while index != NONE and (innermost or trace.names[host.name[index]].startswith("aten::")):
        name, index, innermost = trace.names[host.name[index]], host.parent[index], False
    return name


def _stretches(gaps: Gaps, left_ns: Ints) -> Iterator[Evidence]:
    short = (gaps.duration_ns < _LONGEST_LAUNCH_NS) & (gaps.next_event != NONE)
    short &= gaps.waiting_ns > 0
    gaps, left_ns = gaps.take(short), left_ns[short]
    apart = gaps.start_ns[1:] - gaps.end_ns[:-1] > _LONGEST_BUSY_NS
    edges = np.concatenate(([0], np.flatnonzero(apart) + 1, [len(gaps)]))
    for run in np.flatnonzero(np.diff(edges) >= _FEWEST_LAUNCHES):
        inside = np.arange(edges[run], edges[run + 1])
        part = gaps.take(inside)
        start_s, end_s = int(part.start_ns[0]) / 1e9, int(part.end_ns[-1]) / 1e9
        launches = int(part.next_event[-1] - part.next_event[0]) + 1
        idle_s = int(part.waiting_ns.sum()) / 1e9
        yield Evidence(
            f"{launches:,} launches, starting at {units.duration(start_s)}",
            f"as profiled, a launch every {units.duration((end_s - start_s) / launches)}, and "
            f"the GPU waits {units.percent(idle_s / (end_s - start_s))} of the time",
            1,
            end_s - start_s,
            int((left_ns[inside] - _GRAPH_GAP_NS).clip(0).sum()) / 1e9,
            window_s=(start_s, end_s),
        )


def _stalls(trace: Trace, gaps: Gaps, left_ns: Ints) -> tuple[list[Evidence], Ints]:
    """With what is then left of each wait."""
    host, calls = trace.host, launching_calls(trace, SYNC)
    waits = np.flatnonzero(gaps.waiting_ns > 0)
    # A blocking copy waits inside its own call, so the operator around the two is what blocks.
    around = np.where(host.parent[calls] != NONE, host.parent[calls], calls)
    is_aten = np.array([trace.names[name].startswith("aten::") for name in host.name[around]], bool)
    blocker = np.where(is_aten, around, calls)
    blocked_ns = host.end_ns[calls] - host.start_ns[blocker]
    gap = np.searchsorted(gaps.start_ns[waits], host.end_ns[calls] + _SYNC_SLACK_NS, "right") - 1
    gap = look_up(waits, gap)
    drained = np.flatnonzero(look_up(gaps.end_ns, gap) > host.end_ns[calls])
    drained = drained[np.argsort(-blocked_ns[drained], kind="stable")]
    once = drained[np.unique(gap[drained], return_index=True)[1]]
    gain_ns, cases = np.minimum(left_ns[gap[once]], blocked_ns[once]), []
    for position in np.argsort(-gain_ns, kind="stable"):
        index = once[position]
        window_s = int(host.start_ns[blocker[index]]) / 1e9, int(gaps.end_ns[gap[index]]) / 1e9
        what = _caller(trace, calls[index])
        detail = f"waits in {trace.names[host.name[calls[index]]]}"
        times_s = int(blocked_ns[index]) / 1e9, int(gain_ns[position]) / 1e9
        cases.append(Evidence(what, detail, 1, *times_s, window_s=window_s))
    return cases, left_ns - sum_by(gap[once], gain_ns, len(gaps))


def waits(trace: Trace, gaps: Gaps, left_ns: Ints) -> list[Opportunity]:
    """Syncs, and slow launches. `left_ns` is each gap's wait without the profiler."""
    stalls, left_ns = _stalls(trace, gaps, left_ns)
    syncs = opportunity(
        "host_sync",
        "The host waits for the GPU",
        "Each wait empties the GPU's queue, and it then idles until the host catches up. Keep "
        "`.item()`, `.cpu()`, printing and branches on tensors out of the loop.",
        "The GPU's idle time after each wait, less the profiler's cost, up to that wait's length.",
        combined(stalls),
    )
    launches = opportunity(
        "launch_bound",
        "Launch-bound stretches",
        "The GPU finishes each kernel before the host has launched the next. Replay a CUDA graph "
        "(`torch.compile(mode='reduce-overhead')`), fuse kernels, or raise the batch size.",
        "The GPU's waits, less the profiler's own cost for each event and a graph's own gaps.",
        _stretches(gaps, left_ns),
        "cuda_graphs",
    )
    return [syncs, launches]


def _pageable(trace: Trace, layers: Layers) -> Iterator[Evidence]:
    gpu = trace.gpu
    copies = gpu.take(named(trace, gpu, Kind.COPY, re.compile("Pageable")))
    for name in np.unique(copies.name):
        same = copies.take(copies.name == name)
        time_s = float(same.duration_ns.sum(dtype=float)) / 1e9
        hidden_s = float(layers.kernels.within(same.start_ns, same.end_ns).sum(dtype=float)) / 1e9
        size_bytes = float(same.copied_bytes.clip(0).sum(dtype=float))
        longest = same.duration_ns.argmax()
        detail = "size not recorded"
        if size_bytes and time_s:
            detail = f"{units.size(size_bytes)} at {units.bandwidth(size_bytes / time_s)}"
        window_s = int(same.start_ns[longest]) / 1e9, int(same.end_ns[longest]) / 1e9
        yield Evidence(
            trace.names[name], detail, len(same), time_s, time_s - hidden_s, None, window_s
        )


def pageable_copies(trace: Trace, layers: Layers) -> Opportunity:
    return opportunity(
        "pageable_copy",
        "Copies from pageable memory",
        "These copies are slower than pinned ones and block the host. Use `pin_memory=True` and "
        "`non_blocking=True`, on a stream of their own.",
        "Their time while no kernel ran, which a pinned copy could share with other work.",
        _pageable(trace, layers),
    )
