"""Time by operator, by operator and shape, and by kernel.

Each GPU event adds to the self time of exactly one row in each table, so each sums to the whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from perfcore.traces.model import NONE, HostWork, Ints, Kind, Mask, Record, Trace, look_up, sum_by
from perfcore.traces.names import short_name
from perfcore.traces.shapes import shape_label

NO_LAUNCH = "(no launch in the trace)"
_NO_OPERATOR = "(launched outside any operator)"
_GRAPH = "(graph replay)"
_TIMES = ("self_gpu_s", "gpu_s", "self_cpu_s", "cpu_s")
_KIND_LABELS = ("kernel", "communication", "copy", "memset")


def own_gpu_ns(trace: Trace) -> Ints:
    """For each host event, the GPU time that it launched itself."""
    gpu, owned = trace.gpu, trace.gpu.operator != NONE
    return sum_by(gpu.operator[owned], gpu.duration_ns[owned], len(trace.host))


def of_children(host: HostWork, values: Ints) -> Ints:
    inner = host.parent != NONE
    return sum_by(host.parent[inner], values[inner], len(host))


def _is_redispatch(host: HostWork) -> Mask:
    """As in `key_averages()`, an operator that only calls itself is one call, not two."""
    only_child = look_up(host.last, host.parent) == host.last
    only_child &= host.parent == np.arange(len(host)) - 1
    repeated: Mask = only_child & (look_up(host.name, host.parent) == host.name)
    return repeated


def _is_outermost(host: HostWork, group: Ints) -> Mask:
    """Whether no event of the same group is around it."""
    order = np.argsort(group, kind="stable")
    offset = group[order].astype(np.int64) * len(host)
    reach = np.maximum.accumulate(offset + host.last[order])
    outermost = np.ones(len(host), bool)
    outermost[order[1:]] = (offset + order)[1:] > reach[:-1]
    return outermost


def _host_totals(trace: Trace, key: Ints) -> Iterator[tuple[int, Record]]:
    host = trace.host
    keys, group = np.unique(key, return_inverse=True)
    own_ns, duration_ns = own_gpu_ns(trace), host.duration_ns
    until_ns, outermost = np.cumsum(own_ns), _is_outermost(host, group)

    def total_s(values_ns: Ints) -> list[float]:
        return list((np.bincount(group, values_ns, len(keys)) / 1e9).tolist())

    columns = (
        np.bincount(group[~_is_redispatch(host)], minlength=len(keys)).tolist(),
        total_s(own_ns),
        total_s((until_ns[host.last] - until_ns + own_ns) * outermost),
        total_s(duration_ns - of_children(host, duration_ns)),
        total_s(duration_ns * outermost),
    )
    for number, *values in zip(keys.tolist(), *columns, strict=True):
        yield number, dict(zip(("calls", *_TIMES), values, strict=True))


def _launchers(trace: Trace) -> Iterator[tuple[int, int, str, int, int]]:
    """(name, kind, what launched it, launches, total ns), for every such combination."""
    gpu, host = trace.gpu, trace.host
    launcher = look_up(host.name, np.where(gpu.operator != NONE, gpu.operator, gpu.launch))
    key = (gpu.name.astype(np.int64) * (len(trace.names) + 1) + launcher + 1) * 32
    key += gpu.kind * 2 + (gpu.operator != NONE)
    _, first, group, counts = np.unique(key, True, True, True)
    for index, launches, time_ns in zip(
        first, counts, sum_by(group, gpu.duration_ns, len(first)), strict=True
    ):
        label = NO_LAUNCH if gpu.launch[index] == NONE else trace.names[launcher[index]]
        if gpu.operator[index] == NONE and gpu.launch[index] != NONE:
            label = _GRAPH if "GraphLaunch" in label else _NO_OPERATOR
        yield int(gpu.name[index]), int(gpu.kind[index]), label, int(launches), int(time_ns)


def without_operator(trace: Trace) -> list[Record]:
    """Operator rows for the GPU work that has none. A replayed graph gets one per kernel."""
    calls: Counter[str] = Counter()
    times_ns: Counter[str] = Counter()
    for name, _, label, launches, time_ns in _launchers(trace):
        if label in (NO_LAUNCH, _NO_OPERATOR, _GRAPH):
            row = f"{label} {short_name(trace.names[name])}" if label == _GRAPH else label
            calls[row] += launches
            times_ns[row] += time_ns
    return [
        {"name": row, "calls": calls[row]}
        | dict(zip(_TIMES, (time_ns / 1e9, time_ns / 1e9, 0.0, 0.0), strict=True))
        for row, time_ns in times_ns.items()
    ]


def _ranked(records: list[Record]) -> list[Record]:
    return sorted(records, key=lambda row: (-row["self_gpu_s"], -row["self_cpu_s"]))


def operators(trace: Trace) -> list[Record]:
    totals = _host_totals(trace, trace.host.name)
    return _ranked([{"name": trace.names[n], **row} for n, row in totals] + without_operator(trace))


def operators_by_shape(trace: Trace) -> list[Record]:
    """Empty if no shapes were recorded."""
    if not trace.shapes:
        return []
    # Shapes that differ only in their scalars share a row.
    numbers: dict[str, int] = {}
    labels = (shape_label(trace, shape) for shape in (*range(len(trace.shapes)), NONE))
    label_of = np.array([numbers.setdefault(label, len(numbers)) for label in labels])
    texts, size = list(numbers), len(numbers)
    key = trace.host.name.astype(np.int64) * size + label_of[trace.host.shape]
    rows = [
        {"name": trace.names[number // size], "shapes": texts[number % size], **row}
        for number, row in _host_totals(trace, key)
    ]
    return _ranked(rows + [{"name": "", "shapes": ""} | row for row in without_operator(trace)])


def kernels(trace: Trace) -> list[Record]:
    """Copies and memsets too, told apart by `kind`."""
    calls: Counter[tuple[int, int]] = Counter()
    times_ns: dict[tuple[int, int], Counter[str]] = defaultdict(Counter)
    for name, kind, label, launches, time_ns in _launchers(trace):
        calls[name, kind] += launches
        times_ns[name, kind][label] += time_ns
    all_ns = sum(times.total() for times in times_ns.values())
    records: list[Record] = [
        {
            "kernel": short_name(trace.names[name]),
            "calls": calls[name, kind],
            "self_gpu_s": times.total() / 1e9,
            "mean_s": times.total() / 1e9 / calls[name, kind],
            "share": times.total() / all_ns if all_ns else 0.0,
            "kind": _KIND_LABELS[kind - Kind.KERNEL],
            "launched_by": ", ".join(label for label, _ in times.most_common(3))
            + (", …" if len(times) > 3 else ""),
            "name": trace.names[name],
        }
        for (name, kind), times in times_ns.items()
    ]
    return sorted(records, key=lambda record: -record["self_gpu_s"])


def annotations(trace: Trace) -> list[Record]:
    """Named regions. They lie over the operators, so their time is in no other table."""
    spans, size = trace.annotations, len(trace.names)
    calls, times_ns = np.bincount(spans.name), sum_by(spans.name, spans.duration_ns, size)
    return [
        {"name": trace.names[name], "calls": int(calls[name]), "cpu_s": int(times_ns[name]) / 1e9}
        for name in sorted(np.unique(spans.name), key=lambda name: -times_ns[name])
    ]
