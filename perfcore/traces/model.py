"""A trace in columns. Times are whole nanoseconds from its first event."""

import re
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from perfcore.hardware.device import Device

Ints = NDArray[np.signedinteger[Any]]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
Record = dict[str, Any]

NONE = -1  # in a column of indices


class Kind(IntEnum):
    OPERATOR = 0
    CALL = 1  # into the CUDA or HIP runtime or driver
    OVERHEAD = 2  # the profiler's own
    ANNOTATION = 3
    PYTHON = 4
    KERNEL = 5
    COMMUNICATION = 6  # a collective's kernel
    COPY = 7
    MEMSET = 8


@dataclass(frozen=True)
class Columns:
    def __len__(self) -> int:
        return len(getattr(self, fields(self)[0].name))

    def take(self, which: Ints | Mask) -> Self:
        """Some rows, or all in another order. Indices in the columns are not renumbered."""
        return replace(self, **{f.name: getattr(self, f.name)[which] for f in fields(self)})


@dataclass(frozen=True)
class Spans(Columns):
    kind: Ints
    name: Ints  # into Trace.names
    lane: Ints  # into Trace.lanes: a thread or a stream
    start_ns: Ints
    end_ns: Ints

    @property
    def duration_ns(self) -> Ints:
        return self.end_ns - self.start_ns

    def overlapping(self, start_ns: int, end_ns: int) -> Mask:
        return (self.end_ns >= start_ns) & (self.start_ns <= end_ns)


@dataclass(frozen=True)
class Nested(Spans):
    """Thread by thread, each event followed by all that it encloses."""

    parent: Ints
    depth: Ints
    last: Ints  # its last descendant, or itself


@dataclass(frozen=True)
class HostWork(Nested):
    """Operators and runtime calls."""

    shape: Ints  # into Trace.shapes
    detail: Ints  # into Trace.details
    sequence: Ints  # shared by an operator and its node in the backward pass


@dataclass(frozen=True)
class GpuWork(Spans):
    """Kernels and copies in order of their start."""

    copied_bytes: Ints
    launch: Ints  # the call in Trace.host that has its correlation id
    operator: Ints  # the innermost operator around that call

    @property
    def is_kernel(self) -> Mask:
        return self.kind <= int(Kind.COMMUNICATION)


@dataclass(frozen=True)
class Memory(Columns):
    """One device's allocator after each allocation or release."""

    time_ns: Ints
    allocated_bytes: Ints
    reserved_bytes: Ints  # NONE where the trace gives only changes, which are then summed from 0


@dataclass(frozen=True)
class Trace:
    label: str  # its file's name
    rank: int | None
    world_size: int | None
    device: Device | None
    is_rocm: bool
    versions: dict[str, str]
    names: list[str]
    lanes: list[str]
    shapes: list[tuple[bytes, bytes]]  # dimensions and types, as JSON
    details: list[tuple[bytes, bytes]]  # strides and scalar values, as JSON
    host: HostWork
    gpu: GpuWork
    annotations: Nested
    python: Spans
    memory: dict[str, Memory]
    notices: list[str]

    @property
    def end_ns(self) -> int:
        parts = (self.host, self.gpu, self.annotations)
        return max(int(spans.end_ns.max(initial=0)) for spans in parts)


def named(trace: Trace, spans: Spans, kind: Kind, pattern: re.Pattern[str]) -> Ints:
    """The spans of a kind whose name has the pattern in it."""
    present = np.unique(spans.name[spans.kind == kind])
    wanted = [name for name in present if pattern.search(trace.names[name])]
    return np.flatnonzero(np.isin(spans.name, wanted) & (spans.kind == kind))


def sum_by(group: Ints, values: Ints, size: int) -> Ints:
    """Exact below 2⁵³ ns, which is 104 days."""
    sums = np.bincount(group, values, size)
    return np.minimum(sums, 2.0**62).astype(np.int64)


def look_up(column: Ints, index: Ints, missing: int = NONE) -> Ints:
    """`column[index]`, with `missing` where the index is NONE."""
    found = np.full(len(index), missing, np.int64)
    known = index != NONE
    found[known] = column[index[known]]
    return found
