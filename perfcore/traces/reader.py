"""Events from a Chrome trace that torch.profiler wrote, nested as they were called."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

_KINDS = {
    "cpu_op": "operator",
    "cuda_runtime": "CUDA call",
    "cuda_driver": "CUDA call",
    "overhead": "profiler overhead",
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "copy",
}
_GPU_KINDS = ("kernel", "copy")
_COMPILE_BOOKKEEPING = ("TorchDynamo Cache Lookup", "Pregraph bytecode")


@dataclass(eq=False)
class Event:
    name: str
    kind: str
    lane: str  # a CPU thread or a GPU stream
    start_ns: int  # from the first event
    duration_ns: int
    correlation: int | None
    parent: "Event | None" = None  # the enclosing call; for GPU work, the call that launched it
    children: list["Event"] = field(default_factory=list)  # on the same thread

    @property
    def on_gpu(self) -> bool:
        return self.kind in _GPU_KINDS

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns

    def enclosing_operators(self) -> list["Event"]:
        """Innermost first."""
        if self.parent is None:
            return []
        outer = self.parent.enclosing_operators()
        return [self.parent, *outer] if self.parent.kind == "operator" else outer


def _nest(thread: list[Event]) -> None:
    stack: list[Event] = []
    for event in thread:
        while stack and (event.start_ns >= stack[-1].end_ns or event.end_ns > stack[-1].end_ns):
            stack.pop()
        if stack:
            event.parent = stack[-1]
            stack[-1].children.append(event)
        stack.append(event)


def read_events(trace: str) -> list[Event]:
    """Operators, CUDA calls and GPU work in order of their start. Annotations are left out."""
    raw = [
        entry
        for entry in json.loads(trace)["traceEvents"]
        if entry.get("ph") == "X" and entry.get("cat") in _KINDS
    ]
    raw.sort(key=lambda entry: (entry["ts"], -entry["dur"]))
    events, threads = [], defaultdict(list)
    thread_numbers: dict[object, int] = {}
    for entry in raw:
        kind = _KINDS[entry["cat"]]
        if kind in _GPU_KINDS:
            lane = f"GPU stream {entry['tid']}"
        else:
            lane = f"CPU thread {thread_numbers.setdefault(entry['tid'], len(thread_numbers) + 1)}"
        start_ns, duration_ns = round((entry["ts"] - raw[0]["ts"]) * 1e3), round(entry["dur"] * 1e3)
        correlation = entry.get("args", {}).get("correlation")
        events.append(Event(entry["name"], kind, lane, start_ns, duration_ns, correlation))
        if kind not in _GPU_KINDS:
            threads[lane].append(events[-1])
    for thread in threads.values():
        _nest(thread)
    launches = {event.correlation: event for event in events if event.kind == "CUDA call"}
    for event in events:
        if event.on_gpu:
            event.parent = launches.get(event.correlation)
    return events


def launched(events: list[Event], *, on_gpu: bool) -> list[str]:
    """Names of the GPU's kernels and copies or, on a CPU, of the outermost operators."""
    if on_gpu:
        return [event.name for event in events if event.on_gpu]
    return [
        event.name
        for event in events
        if event.kind == "operator" and not event.parent and event.name not in _COMPILE_BOOKKEEPING
    ]
