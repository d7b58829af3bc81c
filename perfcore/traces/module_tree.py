"""GPU time by layer, from the `nn.Module` calls that `with_stack=True` records.

A kernel belongs to the innermost module around its launch. The backward pass runs outside them
all, but each of its nodes has the sequence number of the forward operator that made it.
"""

import re

import numpy as np

from perfcore.traces.model import NONE, Ints, Kind, Nested, Record, Trace, look_up, named, sum_by
from perfcore.traces.nesting import nest

OUTSIDE = "(outside any layer)"
NO_LAYERS = "For GPU time by layer, record with with_stack=True."
_MODULE = re.compile("^nn.Module: ")
# In code without modules, the user's own functions stand for layers.
_OWN_FUNCTION = re.compile(r"^(?!.*(torch/|-packages/|contextlib|threading))\S+\.py\(\d+\): ")
_NODE = re.compile(r"^autograd::engine::evaluate_function|^\w+Backward\d*$")
_DEEPEST = 64


def _innermost(spans: Nested, lanes: Ints, times_ns: Ints) -> Ints:
    """The span around each moment on a thread."""
    order = np.lexsort((np.append(spans.start_ns, times_ns), np.append(spans.lane, lanes)))
    latest = np.empty_like(order)
    latest[order] = np.maximum.accumulate(np.where(order < len(spans), order, NONE))
    found: Ints = latest[len(spans) :]
    found[look_up(spans.lane, found) != lanes] = NONE
    while (ended := (found != NONE) & (look_up(spans.end_ns, found) < times_ns)).any():
        found[ended] = spans.parent[found[ended]]
    return found


def _forward_events(trace: Trace, launches: Ints) -> tuple[Ints, Ints]:
    """The backward node around each launch, and the operator that made that node, or NONE."""
    host, nodes = trace.host, named(trace, trace.host, Kind.OPERATOR, _NODE)
    is_node, node = np.isin(np.arange(len(host)), nodes), launches.copy()
    while (climbing := (node != NONE) & ~is_node[node]).any():
        node[climbing] = host.parent[node[climbing]]
    # Operators that make no node have the number of the next one, so the latest is its maker.
    makers = np.flatnonzero((host.sequence != NONE) & ~is_node)
    makers = makers[np.argsort(host.start_ns[makers], kind="stable")]
    maker_of = dict(zip(host.sequence[makers].tolist(), makers.tolist(), strict=True))
    numbers = look_up(host.sequence, node).tolist()
    return node, np.array([maker_of.get(number, NONE) for number in numbers], int)


def _paths(trace: Trace, spans: Nested) -> tuple[list[tuple[str, ...]], Ints]:
    """The distinct paths, each after its parent, and each span's."""
    numbers, paths, of_span = dict[tuple[int, int], int](), list[tuple[str, ...]](), list[int]()
    for name, parent, depth in zip(
        *(c.tolist() for c in (spans.name, spans.parent, spans.depth)), strict=True
    ):
        outer = NONE if parent == NONE else of_span[parent]
        if depth < _DEEPEST and (outer, name) not in numbers:
            numbers[outer, name] = len(paths)
            paths.append(
                (*(paths[outer] if outer != NONE else ()), _MODULE.sub("", trace.names[name]))
            )
        of_span.append(numbers.get((outer, name), outer))
    return paths, np.array(of_span, int)


def by_layer(trace: Trace) -> list[Record]:
    """In the order of the first calls. Every time but the self time includes the inner layers'."""
    python, host, gpu = trace.python, trace.host, trace.gpu
    frames = named(trace, python, Kind.PYTHON, _MODULE)
    frames = frames if len(frames) else named(trace, python, Kind.PYTHON, _OWN_FUNCTION)
    if not (len(frames) and len(gpu) and len(host)):
        return []
    spans = nest(python.take(frames))
    paths, of_span = _paths(trace, spans)
    node, maker = _forward_events(trace, gpu.launch)
    own, made = (
        _innermost(spans, look_up(host.lane, events), look_up(host.start_ns, events))
        for events in (gpu.launch, maker)
    )
    # A checkpointed layer runs again inside a node, where its own frames tell more.
    is_rerun = look_up(spans.start_ns, own) >= look_up(host.start_ns, node)
    layer = look_up(of_span, np.where((node == NONE) | is_rerun, own, made)) + 1
    self_ns = np.stack(
        [
            sum_by(layer, gpu.duration_ns * part, len(paths) + 1)
            for part in (node == NONE, node != NONE)
        ],
        1,
    )
    times_ns, position = self_ns.copy(), {path: 1 + index for index, path in enumerate(paths)}
    for path in reversed(paths):
        if path[:-1]:
            times_ns[position[path[:-1]]] += times_ns[position[path]]
    calls, all_ns = np.bincount(of_span + 1), int(self_ns.sum()) or 1
    in_order = sorted(paths, key=lambda p: [position[p[: n + 1]] for n in range(len(p))])
    return [
        {
            "layer": path[-1],
            "depth": len(path) - 1,
            "calls": int(calls[index]) or None,
            "gpu_s": int(times_ns[index].sum()) / 1e9,
            "share": int(times_ns[index].sum()) / all_ns,
            "forward_s": int(times_ns[index, 0]) / 1e9 if index else None,
            "backward_s": int(times_ns[index, 1]) / 1e9 if index else None,
            "self_gpu_s": int(self_ns[index].sum()) / 1e9,
            "path": " / ".join(path),
        }
        for path, index in (*((path, position[path]) for path in in_order), ((OUTSIDE,), 0))
        if times_ns[index].any()
    ]


def by_type(layers: list[Record]) -> dict[str, float]:
    """Self time by the modules' class, the longest first."""
    times_s: dict[str, float] = {}
    for row in layers:
        kind = re.sub(r"_\d+$", "", row["layer"])
        times_s[kind] = times_s.get(kind, 0.0) + row["self_gpu_s"]
    return dict(sorted(times_s.items(), key=lambda item: -item[1]))
