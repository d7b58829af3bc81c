"""Operator and kernel tables from a trace's events, by the conventions of `key_averages()`."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from perfcore.traces.reader import Event, read_events

Record = dict[str, Any]

_NO_OPERATOR = "(launched outside any operator)"
_AGREEMENT_S = 1e-8  # per call: trace times are rounded to a nanosecond


@dataclass(frozen=True)
class TraceTables:
    operators: list[Record]
    kernels: list[Record]
    timeline: list[Record]
    disagreements: list[str]  # names whose calls or times differ from key_averages()
    gpu_time_s: float
    gpu_span_s: float  # from the start of the first GPU work to the end of the last


def short_name(kernel: str) -> str:
    """A kernel's name without its C++ scaffolding, keeping the functor that tells it apart."""
    plain = re.sub(r"^void |\(anonymous namespace\)::", "", kernel)
    head = re.split(r"[<(]", plain, maxsplit=1)[0].split("::")[-1].strip() or plain
    functors = re.findall(
        r"\w*(?:Functor\w*|KernelImpl|_kernel_cuda|Epilogue)\b|cutlass_\w+", plain
    )
    telling = [name for name in functors if not re.fullmatch(r"[AB]?(Un|Bin)aryFunctor", name)]
    return f"{head}: {telling[0]}" if telling and telling[0] != head else head


def _repeats_parent(event: Event) -> bool:
    """An operator that only redispatches to itself is one call, not two."""
    parent = event.parent
    return parent is not None and parent.name == event.name and len(parent.children) == 1


def _operators(events: list[Event]) -> list[Record]:
    fields = ("calls", "self_cpu_s", "cpu_s", "self_gpu_s", "gpu_s")
    totals: dict[str, Record] = defaultdict(lambda: dict.fromkeys(fields, 0))
    for event in events:
        time_s = event.duration_ns / 1e9
        if event.on_gpu:
            names = [operator.name for operator in event.enclosing_operators()] or [_NO_OPERATOR]
            totals[names[0]]["self_gpu_s"] += time_s
            for name in set(names):
                totals[name]["gpu_s"] += time_s
            continue
        total = totals[event.name]
        total["self_cpu_s"] += time_s - sum(child.duration_ns for child in event.children) / 1e9
        if not _repeats_parent(event):
            total["calls"] += 1
            total["cpu_s"] += time_s
    records = [{"name": name, **total} for name, total in totals.items()]
    return sorted(records, key=lambda r: (-r["self_gpu_s"], -r["self_cpu_s"]))


def _kernels(events: list[Event]) -> list[Record]:
    launches = defaultdict(list)
    for event in events:
        if event.on_gpu:
            launches[event.name].append(event.duration_ns / 1e9)
    busy_s = sum(map(sum, launches.values()))
    records = [
        {
            "kernel": short_name(name),
            "calls": len(times_s),
            "gpu_s": sum(times_s),
            "mean_s": sum(times_s) / len(times_s),
            "share": sum(times_s) / busy_s if busy_s else 0,
            "name": name,
        }
        for name, times_s in launches.items()
    ]
    return sorted(records, key=lambda record: -record["gpu_s"])


def _timeline(events: list[Event]) -> list[Record]:
    depths: dict[Event | None, int] = {None: -1}
    for event in events:
        depths[event] = 0 if event.on_gpu else depths[event.parent] + 1
    return [
        {
            "lane": event.lane,
            "depth": depths[event],
            "kind": event.kind,
            "name": short_name(event.name) if event.kind == "kernel" else event.name,
            "start_s": event.start_ns / 1e9,
            "duration_s": event.duration_ns / 1e9,
        }
        for event in events
    ]


def _disagreements(
    operators: list[Record], kernels: list[Record], key_averages: list[Record]
) -> list[str]:
    ours = {(False, row["name"]): row for row in operators if row["name"] != _NO_OPERATOR}
    ours |= {(True, k["name"]): {"calls": k["calls"], "self_gpu_s": k["gpu_s"]} for k in kernels}
    theirs = {
        (row["on_gpu"], row["name"]): row
        for row in key_averages
        if not row["name"].startswith("ProfilerStep")  # an annotation, not work
    }

    def agrees(key: tuple[bool, str]) -> bool:
        if key not in ours or key not in theirs or ours[key]["calls"] != theirs[key]["calls"]:
            return False
        times = ours[key].keys() & {"self_cpu_s", "cpu_s", "self_gpu_s"}
        allowed_s = _AGREEMENT_S * ours[key]["calls"]
        return all(abs(ours[key][name] - theirs[key][name]) <= allowed_s for name in times)

    return sorted(key[1] for key in ours.keys() | theirs.keys() if not agrees(key))


def tabulate_trace(trace: str, key_averages: list[Record]) -> TraceTables:
    events = read_events(trace)
    operators, kernels = _operators(events), _kernels(events)
    disagreements = _disagreements(operators, kernels, key_averages)
    on_gpu = [event for event in events if event.on_gpu]
    span_ns = max(event.end_ns for event in on_gpu) - on_gpu[0].start_ns if on_gpu else 0
    time_s = sum(kernel["gpu_s"] for kernel in kernels)
    return TraceTables(operators, kernels, _timeline(events), disagreements, time_s, span_ns / 1e9)
