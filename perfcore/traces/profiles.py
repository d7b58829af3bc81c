"""The app's own profiles: what they launched, and whether torch's own table agrees with ours."""

from collections import Counter
from functools import cache

import numpy as np

from perfcore.traces import tables
from perfcore.traces.model import NONE, Kind, Record, Trace, look_up, sum_by

LAYER_MARK = "perfcore layer: "  # an annotation, after which that layer runs
_COMPILE_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode")
_AGREEMENT_S = 1e-8  # per call: trace times are rounded to a nanosecond


def launched(trace: Trace, *, on_gpu: bool) -> list[str]:
    """Names of the GPU's kernels and copies or, on a CPU, of the outermost operators."""
    if on_gpu:
        return [trace.names[name] for name in trace.gpu.name]
    host = trace.host.take((trace.host.kind == Kind.OPERATOR) & (trace.host.parent == NONE))
    names = (trace.names[name] for name in host.name[host.start_ns.argsort(kind="stable")])
    return [name for name in names if name not in _COMPILE_BOOKKEEPING]


def by_layer(trace: Trace, *, on_gpu: bool) -> list[Record]:
    """Kernel time by the layer that was marked last before the launch, and by its operators.

    On a CPU, an operator's own time stands for its kernels'.
    """
    host, notes = trace.host, trace.annotations
    marks = sorted(
        (start_ns, trace.names[name].removeprefix(LAYER_MARK))
        for start_ns, name in zip(notes.start_ns.tolist(), notes.name.tolist(), strict=True)
        if trace.names[name].startswith(LAYER_MARK)
    )
    if on_gpu:
        gpu = trace.gpu
        at_ns = np.where(gpu.launch == NONE, gpu.start_ns, look_up(host.start_ns, gpu.launch))
        operators, times_ns = gpu.operator, gpu.duration_ns
    else:
        inner = host.parent != NONE
        own_ns = host.duration_ns - sum_by(host.parent[inner], host.duration_ns[inner], len(host))
        is_aten = np.array([name.startswith("aten::") for name in trace.names])
        operators = np.flatnonzero(is_aten[host.name])
        at_ns, times_ns = host.start_ns[operators], own_ns[operators]

    @cache
    def callers(index: int) -> tuple[str, ...]:
        return (
            ()
            if index == NONE
            else (*callers(int(host.parent[index])), trace.names[host.name[index]])
        )

    layers = ["", *(layer for _, layer in marks)]
    after = np.searchsorted([start_ns for start_ns, _ in marks], at_ns, side="right")
    totals_ns: Counter[tuple[str, tuple[str, ...]]] = Counter()
    for mark, index, time_ns in zip(after, operators.tolist(), times_ns.tolist(), strict=True):
        totals_ns[layers[mark], callers(index) or ("without an operator",)] += time_ns
    return [
        {"layer": layer, "callers": list(names), "time_s": time_ns / 1e9}
        for (layer, names), time_ns in totals_ns.items()
    ]


def disagreements(trace: Trace, key_averages: list[Record]) -> list[str]:
    """Names whose calls or self times differ from `key_averages()`."""
    loose = {row["name"] for row in tables.without_operator(trace)}
    ours = {(False, op["name"]): op for op in tables.operators(trace) if op["name"] not in loose}
    ours |= {(True, kernel["name"]): kernel for kernel in tables.kernels(trace)}
    regions = {row["name"] for row in tables.annotations(trace)}
    theirs = {
        (row["on_gpu"], row["name"]): row
        for row in key_averages
        if row["name"] not in regions and not row["name"].startswith("ProfilerStep")
    }

    def agrees(key: tuple[bool, str]) -> bool:
        if key not in ours or key not in theirs or ours[key]["calls"] != theirs[key]["calls"]:
            return False
        times = ours[key].keys() & {"self_cpu_s", "cpu_s", "self_gpu_s"}
        allowed_s = _AGREEMENT_S * ours[key]["calls"]
        return all(abs(ours[key][name] - theirs[key][name]) <= allowed_s for name in times)

    return sorted(key[1] for key in ours.keys() | theirs.keys() if not agrees(key))
