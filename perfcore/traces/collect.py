"""Batches of events turned into columns of numbers, with each distinct text kept once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import compress, count
from operator import attrgetter
from typing import Any

import numpy as np

from perfcore.traces.model import NONE, Ints, Kind, Spans
from perfcore.traces.names import is_communication
from perfcore.traces.schema import Event

# The 2021 schema's spellings come second. The legacy autograd export has no categories.
_KINDS = {
    "": Kind.OPERATOR,
    **dict.fromkeys(("cpu_op", "operator"), Kind.OPERATOR),
    **dict.fromkeys(("cuda_runtime", "runtime", "cuda_driver"), Kind.CALL),
    "overhead": Kind.OVERHEAD,
    "user_annotation": Kind.ANNOTATION,
    "python_function": Kind.PYTHON,
    "kernel": Kind.KERNEL,
    **dict.fromkeys(("gpu_memcpy", "memcpy"), Kind.COPY),
    **dict.fromkeys(("gpu_memset", "memset"), Kind.MEMSET),
}
_RESTATING = ("gpu_user_annotation", "cuda_sync", "trace")  # time that other events already hold
_LEGACY_GPU = "CUDA functions"
_EARLY_ANNOTATION = re.compile(r"ProfilerStep|Optimizer\.|enumerate\(DataLoader\)")
_MOST_US = 4 * 10**15  # the year 2096; twice this in nanoseconds still fits 63 bits
_MOST_COUNT = 2**62
_NO_TIME = -(2**63)
_MEMORY_FIELDS = ("device_type", "device_id", "change_bytes", "allocated_bytes", "reserved_bytes")


@dataclass(frozen=True)
class Rows(Spans):
    correlation: Ints  # for an operator, autograd's sequence number
    shape: Ints  # for GPU work, the bytes copied
    detail: Ints


_ROW_TYPES = (np.int8, np.int32, np.int32, np.int64, np.int64, np.int64, np.int64, np.int32)


def _numbering() -> dict[Any, int]:
    return defaultdict(count().__next__)


def _ns(time_us: int | Decimal | None) -> int:
    if time_us is None or not (isinstance(time_us, int) or time_us.is_finite()):
        return _NO_TIME
    return round(time_us * 1000) if -_MOST_US < time_us < _MOST_US else _NO_TIME


def _starts_ns(events: Sequence[Event]) -> Ints:
    times_us: list[Any] = [event.ts for event in events]
    with suppress(TypeError, ArithmeticError):  # some are missing or not numbers
        if max(times_us) < _MOST_US and min(times_us) > -_MOST_US:
            return np.array([round(time_us * 1000) for time_us in times_us], np.int64)
    return np.array([_ns(time_us) for time_us in times_us], np.int64)


def _counts(events: Iterable[Event], field: str) -> Ints:
    values, least = map(attrgetter(field), [event.args for event in events]), -_MOST_COUNT
    sound = [NONE if v is None or not least < v < _MOST_COUNT else v for v in values]
    return np.array(sound, np.int64)


class Collector:
    def __init__(self) -> None:
        self.names, self.shapes, self.details = _numbering(), _numbering(), _numbering()
        self.lanes = _numbering()  # by (on the GPU, process or device, thread or stream)
        self.seen = False  # any event with a phase
        self.uncounted: Counter[str] = Counter()  # by category
        self.untimed = self.without_duration = 0
        self._columns: list[list[Ints]] = [[np.empty(0, dtype)] for dtype in _ROW_TYPES]
        self._memory = [np.empty((0, 1 + len(_MEMORY_FIELDS)), np.int64)]

    def _classify(self, identity: tuple[Any, ...]) -> tuple[int, int, int]:
        """Kind, name and lane."""
        category, name, process, thread, device, stream = identity
        kind, name = _KINDS.get((category or "").lower()), name or "(unnamed)"
        if kind is None or process == _LEGACY_GPU:
            return NONE, NONE, NONE
        if kind == Kind.OPERATOR and _EARLY_ANNOTATION.match(name):
            kind = Kind.ANNOTATION
        elif kind == Kind.KERNEL and is_communication(name):
            kind = Kind.COMMUNICATION
        if on_gpu := kind >= Kind.KERNEL:
            process = process if device is None else device
            thread = thread if stream is None else stream
        lane = self.lanes[on_gpu, str(process), str(thread).removeprefix("stream ")]
        return kind, self.names[name], lane

    def _classes(self, events: Sequence[Event]) -> Ints:
        """Events repeat, so each distinct one is classified once for the batch."""
        numbers = _numbering()
        which = np.array(
            [numbers[e.cat, e.name, e.pid, e.tid, e.args.device, e.args.stream] for e in events]
        )
        classes = np.array([self._classify(identity) for identity in numbers])
        for (category, *_), kind, times in zip(
            numbers, classes[:, 0], np.bincount(which), strict=True
        ):
            if kind == NONE and (category or "").lower() not in _RESTATING:
                self.uncounted[category or _LEGACY_GPU] += int(times)
        columns: Ints = classes[which].T
        return columns

    def _shapes(self, events: Sequence[Event]) -> Ints:
        found = np.full((2, len(events)), NONE)
        shaped = [
            (i, args) for i, e in enumerate(events) if (args := e.args).dims or args.early_dims
        ]
        found[:, [index for index, _ in shaped]] = [
            [self.shapes[bytes(a.dims or a.early_dims), bytes(a.types)] for _, a in shaped],
            [self.details[bytes(a.strides), bytes(a.values)] for _, a in shaped],
        ]
        return found

    def _add_spans(self, events: Sequence[Event]) -> None:
        kind, name, lane = self._classes(events)
        start_ns, duration_us = _starts_ns(events), np.array([e.dur for e in events], float)
        kept = (kind != NONE) & (start_ns != _NO_TIME)
        timed = (duration_us >= 0) & (duration_us < _MOST_US)
        self.untimed += int((kind != NONE).sum() - kept.sum())
        self.without_duration += int((kept & ~timed).sum())
        end_ns = start_ns + np.rint(np.where(timed, duration_us, 0) * 1000).astype(np.int64)
        shape, detail = self._shapes(events)
        copies = np.flatnonzero(kind >= Kind.COPY)
        shape[copies] = _counts(map(events.__getitem__, copies.tolist()), "copied_bytes")
        ids, is_operator = np.empty(len(events), np.int64), kind == Kind.OPERATOR
        for which, field in ((is_operator, "sequence"), (~is_operator, "correlation")):
            ids[which] = _counts(compress(events, which.tolist()), field)
        row = kind, name, lane, start_ns, end_ns, ids, shape, detail
        for parts, column, dtype in zip(self._columns, row, _ROW_TYPES, strict=True):
            parts.append(column[kept].astype(dtype))

    def add(self, events: Sequence[Event]) -> None:
        phases = [event.ph for event in events]
        self.seen |= any(phases)
        if "B" in phases:
            self.uncounted["begin and end pairs"] += phases.count("B")
        if "X" in phases:
            self._add_spans([event for event in events if event.ph == "X"])
        if memory := [event for event in events if event.name == "[memory]"]:
            table = np.stack([_starts_ns(memory), *(_counts(memory, f) for f in _MEMORY_FIELDS)], 1)
            self._memory.append(table[table[:, 0] != _NO_TIME])

    def take_rows(self) -> Rows:
        return Rows(*(np.concatenate(self._columns.pop(0)) for _ in _ROW_TYPES))

    def memory(self) -> Ints:
        """Rows of time, device type, device number, change, allocated and reserved."""
        return np.concatenate(self._memory)
