"""GPU time lost to the host: slow launches, waits for results, and copies from ordinary memory."""

import re
from collections.abc import Iterator

import numpy as np

from perfcore import units
from perfcore.traces.findings.base import Evidence, Opportunity, combined, opportunity
from perfcore.traces.gaps import Gaps
from perfcore.traces.layers import Layers
from perfcore.traces.model import NONE, Ints, Kind, Spans, Trace, look_up

_LONGEST_LAUNCH_NS = 1_000_000  # a longer gap has another cause, such as loading data
_LONGEST_BUSY_NS = 500_000
_FEWEST_LAUNCHES = 16
_GRAPH_GAP_NS = 1500  # between the kernels of a CUDA graph
_SYNC = re.compile(r"(Device|Stream|Event|Ctx)Synchronize|^(cuda|hip)Memcpy(WithStream)?$")
_SYNC_SLACK_NS = 5000  # between the host's clock and the GPU's


def _named(trace: Trace, spans: Spans, kind: Kind, pattern: re.Pattern[str]) -> Ints:
    present = np.unique(spans.name[spans.kind == kind])
    wanted = [name for name in present if pattern.search(trace.names[name])]
    return np.flatnonzero(np.isin(spans.name, wanted) & (spans.kind == kind))


def _caller(trace: Trace, call: int) -> str:
    """The outermost operator around a call that is still one of torch's own."""
    host, name = trace.host, "code outside any operator"
    index, innermost = host.parent[call], True
    while index != NONE and (innermost or trace.names[host.name[index]].startswith("aten::")):
        name, index, innermost = trace.names[host.name[index]], host.parent[index], False
    return name


def _stretches(gaps: Gaps) -> Iterator[Evidence]:
    short = (gaps.duration_ns < _LONGEST_LAUNCH_NS) & (gaps.next_event != NONE)
    gaps = gaps.take(short & (gaps.waiting_ns > 0))
    apart = gaps.start_ns[1:] - gaps.end_ns[:-1] > _LONGEST_BUSY_NS
    edges = np.concatenate(([0], np.flatnonzero(apart) + 1, [len(gaps)]))
    for run in np.flatnonzero(np.diff(edges) >= _FEWEST_LAUNCHES):
        part = gaps.take(np.arange(edges[run], edges[run + 1]))
        start_s, end_s = int(part.start_ns[0]) / 1e9, int(part.end_ns[-1]) / 1e9
        launches = int(part.next_event[-1] - part.next_event[0]) + 1
        idle_s = int(part.waiting_ns.sum()) / 1e9
        yield Evidence(
            f"{launches:,} launches, starting at {units.duration(start_s)}",
            f"a launch every {units.duration((end_s - start_s) / launches)}; "
            f"the GPU waits {units.percent(idle_s / (end_s - start_s))} of the time",
            1,
            end_s - start_s,
            idle_s - len(part) * _GRAPH_GAP_NS / 1e9,
            window_s=(start_s, end_s),
        )


def launch_bound(gaps: Gaps) -> Opportunity:
    return opportunity(
        "launch_bound",
        "Launch-bound stretches",
        "The GPU finishes each kernel before the host has launched the next. Replay a CUDA graph "
        "(`torch.compile(mode='reduce-overhead')`), fuse kernels, or raise the batch size.",
        "The GPU's waits, less a graph's own gaps. Profiling slows the host, so expect less.",
        _stretches(gaps),
    )


def _stalls(trace: Trace, gaps: Gaps) -> Iterator[Evidence]:
    host, gaps = trace.host, gaps.take(gaps.waiting_ns > 0)
    calls = _named(trace, host, Kind.CALL, _SYNC)
    launching = np.unique(host.lane[trace.gpu.launch[trace.gpu.launch != NONE]])
    calls = calls[np.isin(host.lane[calls], launching)]
    # A blocking copy waits inside its own call, so the operator around the two is what blocks.
    around = np.where(host.parent[calls] != NONE, host.parent[calls], calls)
    is_aten = np.array([trace.names[name].startswith("aten::") for name in host.name[around]], bool)
    blocker = np.where(is_aten, around, calls)
    blocked_ns = host.end_ns[calls] - host.start_ns[blocker]
    gap = np.searchsorted(gaps.start_ns, host.end_ns[calls] + _SYNC_SLACK_NS, "right") - 1
    drained = np.flatnonzero(look_up(gaps.end_ns, gap) > host.end_ns[calls])
    drained = drained[np.argsort(-blocked_ns[drained], kind="stable")]
    once = drained[np.unique(gap[drained], return_index=True)[1]]
    gain_ns = np.minimum(gaps.waiting_ns[gap[once]], blocked_ns[once])
    for position in np.argsort(-gain_ns, kind="stable"):
        index = once[position]
        window_s = int(host.start_ns[blocker[index]]) / 1e9, int(gaps.end_ns[gap[index]]) / 1e9
        what = _caller(trace, calls[index])
        detail = f"waits in {trace.names[host.name[calls[index]]]}"
        times_s = int(blocked_ns[index]) / 1e9, int(gain_ns[position]) / 1e9
        yield Evidence(what, detail, 1, *times_s, window_s=window_s)


def host_syncs(trace: Trace, gaps: Gaps) -> Opportunity:
    return opportunity(
        "host_sync",
        "The host waits for the GPU",
        "Each wait empties the GPU's queue, and it then idles until the host catches up. Keep "
        "`.item()`, `.cpu()`, printing and branches on tensors out of the loop.",
        "The GPU's idle time after each wait, up to the length of that wait.",
        combined(_stalls(trace, gaps)),
    )


def _pageable(trace: Trace, layers: Layers) -> Iterator[Evidence]:
    gpu = trace.gpu
    copies = gpu.take(_named(trace, gpu, Kind.COPY, re.compile("Pageable")))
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
