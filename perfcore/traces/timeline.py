"""A window of the timeline in a bounded number of marks, however many events it holds.

An event that is wide enough to see is its own mark. The others are counted into bins.
"""

from dataclasses import dataclass

import numpy as np

from perfcore import units
from perfcore.traces.model import NONE, Ints, Kind, Mask, Record, Spans, Trace, sum_by
from perfcore.traces.names import short_name

MOST_MARKS = 4000
_MOST_BINS = 500
_MOST_STREAMS = 8
_MOST_THREADS = 4
_OPERATOR_LEVELS = 5
_ANNOTATION_LEVELS = 2
_LONGEST_NAME = 100
_KIND_LABELS = {
    Kind.OPERATOR: "operator",
    Kind.CALL: "CUDA call",
    Kind.OVERHEAD: "profiler overhead",
    Kind.ANNOTATION: "annotation",
    Kind.KERNEL: "kernel",
    Kind.COMMUNICATION: "communication",
    Kind.COPY: "copy",
    Kind.MEMSET: "copy",
}


@dataclass(frozen=True)
class Window:
    start_s: float
    end_s: float
    rows: list[str]  # the same in every window
    marks: list[Record]
    events: int
    binned: int  # how many of them have no mark of their own
    left_out: str
    memory: list[Record]
    has_memory: bool  # in any window


def _busiest(lanes: Ints, most: int) -> tuple[list[int], int]:
    """The lanes with the most events, in their own order, and how many others there are."""
    present, counts = np.unique(lanes, return_counts=True)
    return sorted(present[np.argsort(-counts)[:most]].tolist()), max(0, len(present) - most)


class Timeline:
    def __init__(self, trace: Trace) -> None:
        self._trace, host, marks = trace, trace.host, trace.annotations
        self._rows: dict[str, tuple[Spans, Ints]] = {}
        streams, more_streams = _busiest(trace.gpu.lane, _MOST_STREAMS)
        for lane in streams:
            self._add(trace.lanes[lane], trace.gpu, trace.gpu.lane == lane)
        threads, more_threads = _busiest(np.append(host.lane, marks.lane), _MOST_THREADS)
        is_operator = host.kind == Kind.OPERATOR
        for lane in sorted(threads, key=trace.lanes.__getitem__):
            thread, here = trace.lanes[lane], host.lane == lane
            for depth in range(_ANNOTATION_LEVELS):
                which = (marks.lane == lane) & (marks.depth == depth)
                self._add(f"{thread}, annotations{_level(depth)}", marks, which)
            for depth in range(_OPERATOR_LEVELS):
                self._add(thread + _level(depth), host, here & is_operator & (host.depth == depth))
            self._add(f"{thread}, calls", host, here & ~is_operator)
        deep = (is_operator & (host.depth >= _OPERATOR_LEVELS)).sum()
        deep += (marks.depth >= _ANNOTATION_LEVELS).sum()
        hidden = {"quieter stream": more_streams, "quieter thread": more_threads}
        hidden["deeply nested event"] = int(deep)
        self._left_out = ", ".join(units.count(n, what) for what, n in hidden.items() if n)

    def _add(self, label: str, spans: Spans, which: Mask) -> None:
        if which.any():
            self._rows[label] = spans, np.flatnonzero(which).astype(np.int32)

    def _name(self, name: int, kind: int) -> str:
        text = self._trace.names[name]
        return short_name(text) if kind >= Kind.KERNEL else text[:_LONGEST_NAME]

    def _each(self, spans: Spans) -> list[Record]:
        columns = (spans.kind, spans.name, spans.start_ns, spans.end_ns)
        return [
            {"kind": _KIND_LABELS[kind], "name": self._name(name, kind), "events": 1}
            | {"start_s": start_ns / 1e9, "end_s": end_ns / 1e9, "busy_share": 1.0}
            for kind, name, start_ns, end_ns in zip(*(c.tolist() for c in columns), strict=True)
        ]

    def _bins(self, spans: Spans, start_ns: int, width_ns: int) -> list[Record]:
        """Each bin is named after its longest event. No event here is wider than a bin."""
        number = (spans.start_ns - start_ns).clip(0) // width_ns
        counts, duration_ns = np.bincount(number), spans.duration_ns
        over_ns = (spans.end_ns - start_ns - (number + 1) * width_ns).clip(0)
        busy_ns = sum_by(number, duration_ns - over_ns, len(counts) + 1)
        busy_ns += sum_by(number + 1, over_ns, len(counts) + 1)
        longest_ns, example = np.zeros(len(counts), np.int64), np.zeros(len(counts), np.int64)
        np.maximum.at(longest_ns, number, duration_ns)
        is_longest = np.flatnonzero(duration_ns == longest_ns[number])
        example[number[is_longest]] = is_longest
        used = np.flatnonzero(counts)
        marks = self._each(spans.take(example[used]))
        for index, mark in zip(used.tolist(), marks, strict=True):
            if counts[index] > 1:
                mark["events"] = int(counts[index])
                mark["start_s"] = (start_ns + index * width_ns) / 1e9
                mark["end_s"] = (start_ns + (index + 1) * width_ns) / 1e9
                mark["busy_share"] = min(1.0, int(busy_ns[index]) / width_ns)
        return marks

    def _row_marks(self, spans: Spans, start_ns: int, width_ns: int, most: int) -> list[Record]:
        wide = spans.duration_ns > width_ns
        if wide.sum() > most:  # they lie on top of each other
            wide[np.flatnonzero(wide)[most:]] = False
        return self._each(spans.take(wide)) + self._bins(spans.take(~wide), start_ns, width_ns)

    def _memory(self, start_ns: int, end_ns: int) -> list[Record]:
        """The level as the window opens and closes, and the highest in each bin."""
        records = []
        for device, curve in list(self._trace.memory.items())[:_MOST_THREADS]:
            first, last = np.searchsorted(curve.time_ns, (start_ns, end_ns), "right")
            inside = np.arange(first, last)
            if len(inside) > _MOST_BINS:
                width_ns = (end_ns - start_ns) // _MOST_BINS + 1
                edges = np.flatnonzero(np.diff((curve.time_ns[inside] - start_ns) // width_ns)) + 1
                inside = np.array(
                    [
                        index
                        for part in np.split(inside, edges)
                        for index in sorted({part[curve.allocated_bytes[part].argmax()], part[-1]})
                    ]
                )
            points = [(first - 1, start_ns), *((i, curve.time_ns[i]) for i in inside)]
            records += [
                {"device": device, "time_s": int(time_ns) / 1e9}
                | {"allocated_bytes": int(curve.allocated_bytes[index])}
                | {"reserved_bytes": None if held == NONE else held}
                for index, time_ns in (*points, (last - 1, end_ns))
                if index >= 0
                for held in (int(curve.reserved_bytes[index]),)
            ]
        return records

    def window(self, start_s: float = 0, end_s: float | None = None) -> Window:
        start_ns = round(start_s * 1e9)
        end_ns = max(start_ns + 1, self._trace.end_ns if end_s is None else round(end_s * 1e9))
        inside = {
            label: index[(spans.end_ns[index] >= start_ns) & (spans.start_ns[index] <= end_ns)]
            for label, (spans, index) in self._rows.items()
        }
        events, marks = sum(map(len, inside.values())), list[Record]()
        bins = min(_MOST_BINS, MOST_MARKS // max(sum(len(i) > 0 for i in inside.values()), 1))
        width_ns = (end_ns - start_ns) // bins + 1
        for label, index in inside.items():
            source = self._rows[label][0]
            columns = (source.kind, source.name, source.lane, source.start_ns, source.end_ns)
            spans = Spans(*(column[index] for column in columns))
            few = events <= MOST_MARKS
            found = self._each(spans) if few else self._row_marks(spans, start_ns, width_ns, bins)
            marks += [{"row": label} | mark for mark in found]
        binned = sum(mark["events"] for mark in marks if mark["events"] > 1)
        memory = self._memory(start_ns, end_ns)
        return Window(
            start_ns / 1e9,
            end_ns / 1e9,
            [*self._rows],
            marks,
            events,
            binned,
            self._left_out,
            memory,
            bool(self._trace.memory),
        )


def _level(depth: int) -> str:
    return f", depth {depth}" if depth else ""
