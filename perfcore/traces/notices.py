"""What a reader of the numbers should know about the file that they came from."""

import numpy as np

from perfcore import units
from perfcore.errors import quoted
from perfcore.traces.collect import Collector
from perfcore.traces.model import NONE, Trace
from perfcore.traces.names import short_name
from perfcore.traces.stream import EventStream

_REPAIRS = {
    "text": "held bare backslashes, quotes or control characters, now read as they stand",
    "encoding": "held bytes that are not UTF-8, now shown as �",
    "number": "held a value such as inf, nan or N/A, now read as unknown",
    "unreadable": "could not be repaired and had to be left out",
}
_MOST_CATEGORIES = 5
# Kernels on one stream overlap a little under dependent launch, and wholly in a graph's branches.
_OVERRUN_NS = 100_000
_OVERRUN_RATIO = 10


def about_the_file(gzip_fault: str | None, stream: EventStream, collector: Collector) -> list[str]:
    notices = [
        f"{units.count(stream.faults[fault], 'event')} {what}."
        for fault, what in _REPAIRS.items()
        if stream.faults[fault]
    ]
    if gzip_fault == "damaged":
        notices.append("The gzip stream is damaged: events may be wrong or missing. Copy it again.")
    elif gzip_fault or stream.cut_short:
        notices.append("The file is cut short. Its complete events were kept.")
    if stream.gave_up:
        notices.append("Reading ended at a long stretch that holds no event. The rest is left out.")
    if stream.events_after_end:
        notices.append("More events follow the end of the trace, and were not read.")
    if collector.untimed:
        notices.append(f"Left out for lack of a start: {units.count(collector.untimed, 'event')}.")
    if lacking := collector.without_duration:
        notices.append(f"Counted as 0 s for lack of a duration: {units.count(lacking, 'event')}.")
    if collector.uncounted:
        common = collector.uncounted.most_common(_MOST_CATEGORIES)
        kinds = ", ".join(f"{number:,} of {quoted(category)}" for category, number in common)
        notices.append(
            f"Events that are not operators, kernels or copies are not counted: {kinds}."
        )
    return notices


def about_repeated_ids(in_doubt: int) -> list[str]:
    if not in_doubt:
        return []
    return [
        f"Several launches share the id of {units.count(in_doubt, 'GPU event')}, as in merged "
        "traces, so their operator may be wrong. Open the original files together instead."
    ]


def _overruns(trace: Trace) -> list[str]:
    gpu = trace.gpu.take(np.argsort(trace.gpu.lane, kind="stable"))
    past_ns, next_ns = gpu.end_ns[:-1] - gpu.end_ns[1:], gpu.duration_ns[1:]
    far = (past_ns > _OVERRUN_NS) & (past_ns // _OVERRUN_RATIO > next_ns)
    in_one_graph = (gpu.launch[:-1] == gpu.launch[1:]) & (gpu.launch[1:] != NONE)
    far &= (gpu.lane[:-1] == gpu.lane[1:]) & ~in_one_graph
    if not far.any():
        return []
    worst = int(np.argmax(np.where(far, past_ns, 0)))
    name = quoted(short_name(trace.names[gpu.name[worst]]))
    return [
        f"Suspect duration in {units.count(int(far.sum()), 'GPU event')}: the worst, {name}, runs "
        f"{units.duration(past_ns[worst] / 1e9)} past the next one on its stream. "
        "Totals use the durations as recorded."
    ]


def about_the_events(trace: Trace) -> list[str]:
    gpu = trace.gpu
    if not (len(gpu) or len(trace.host) or len(trace.annotations)):
        return ["Nothing was timed: the trace has no operators, kernels or copies."]
    if not len(gpu):
        return ["The trace has no GPU work. To record some, add ProfilerActivity.CUDA."]
    notices = _overruns(trace)
    if (lost := gpu.launch == NONE).any():
        time = units.duration(gpu.duration_ns[lost].sum(dtype=float) / 1e9)
        notices.append(
            f"No launch is in the trace for {units.count(int(lost.sum()), 'GPU event')} ({time}), "
            "as when work is queued before profiling starts. That time has a row of its own."
        )
    devices = {trace.lanes[lane].split(" stream")[0] for lane in np.unique(gpu.lane)}
    if len(devices) > 1:
        notices.append(f"This process used {len(devices)} GPUs. Busy means that any of them is.")
    return notices
