"""From a file that torch.profiler wrote to a `Trace`."""

import io
from collections.abc import Callable, Iterable
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from perfcore import units
from perfcore.errors import InputError, quoted
from perfcore.hardware.device import Device
from perfcore.traces import nesting, notices
from perfcore.traces.collect import Collector, Rows
from perfcore.traces.model import NONE, Ints, Kind, Memory, Trace
from perfcore.traces.stream import EventStream
from perfcore.traces.unpack import NotATraceError, TooLargeError, Unpacker, check_event_count

Progress = Callable[[float], None]  # the share of the file read so far
_Lane = tuple[bool, str, str]

_VERSIONS = ("cuda_runtime_version", "cuda_driver_version", "cupti_version", "hip_runtime_version")
_FAR_FROM_ZERO_NS = 10**9
_VERY_FAR_FROM_ZERO_NS = 3600 * 10**9
_CPU_TYPE = 0
_LONGEST_NAME = 120


def _whole(members: Any, key: str) -> int | None:
    value = members.get(key) if isinstance(members, dict) else None
    if isinstance(value, str) and value.isdecimal():
        value = Decimal(value)
    return int(value) if isinstance(value, Decimal) and 0 <= value < 2**62 else None


def _device(listed: Any, lanes: Iterable[_Lane]) -> Device | None:
    """The first GPU that did any work. A process may list its one GPU under another number."""
    cards = [card for card in listed if isinstance(card, dict)] if isinstance(listed, list) else []
    used = {device for on_gpu, device, _ in lanes if on_gpu}
    if not (cards and used):
        return None
    card = next((card for card in cards if str(_whole(card, "id")) in used), cards[0])
    keys = ("totalGlobalMem", "numSms", "computeMajor", "computeMinor")
    memory_bytes, sm_count, major, minor = (_whole(card, key) or 0 for key in keys)
    name = str(card.get("name") or "")[:_LONGEST_NAME]
    return Device("cuda", name, memory_bytes, sm_count, (major, minor))


def _lane_labels(lanes: list[_Lane], rows: Rows) -> list[str]:
    """Threads are numbered as they start, which puts the main one first."""
    several_gpus = len({device for on_gpu, device, _ in lanes if on_gpu}) > 1
    first_ns = np.full(len(lanes), np.iinfo(np.int64).max)
    working = np.isin(rows.kind, (Kind.OPERATOR, Kind.CALL, Kind.ANNOTATION))
    np.minimum.at(first_ns, rows.lane[working], rows.start_ns[working])
    places = np.argsort(np.argsort(first_ns, kind="stable")).tolist()
    return [
        f"GPU{f' {device[:12]}' * several_gpus} stream {stream[:20]}"
        if on_gpu
        else f"CPU thread {place + 1}"
        for (on_gpu, device, stream), place in zip(lanes, places, strict=True)
    ]


def _settle_placeholders(rows: Rows) -> list[str]:
    """Move events that were never given a time to where they stretch no span."""
    at_zero = rows.start_ns == 0
    if at_zero.all() or not at_zero.any():
        return []
    first_ns, found = int(rows.start_ns[~at_zero].min()), []
    empty = at_zero & (rows.end_ns == 0)
    if empty.any() and first_ns > _FAR_FROM_ZERO_NS:
        real_gpu = (rows.kind >= Kind.KERNEL) & ~empty
        place_ns = rows.start_ns[real_gpu].min() if real_gpu.any() else first_ns
        rows.start_ns[empty] = rows.end_ns[empty] = place_ns
        number = units.count(int(empty.sum()), "event")
        found.append(f"Counted, but left out of the span: {number} with a placeholder time of 0.")
    if (at_zero & ~empty).any() and first_ns > _VERY_FAR_FROM_ZERO_NS:
        found.append("Some events start at 0, hours before the rest, so spans are suspect.")
    return found


def _memory(table: Ints, origin_ns: int) -> dict[str, Memory]:
    """By device, GPUs first."""
    table = table[np.argsort(table[:, 0], kind="stable")]
    device = np.where(table[:, 1] == _CPU_TYPE, np.iinfo(np.int64).max, table[:, 2])
    curves = {}
    for number in np.unique(device)[:64]:
        time_ns, kind, _, change, allocated, reserved = table[device == number].T
        if (allocated == NONE).any():
            allocated, reserved = np.cumsum(change), np.full(len(change), NONE)
        label = "CPU" if kind[0] == _CPU_TYPE else f"GPU {number}"
        curves[label] = Memory(time_ns - origin_ns, allocated.copy(), reserved.copy())
    return curves


def _assemble(label: str, stream: EventStream, collector: Collector, found: list[str]) -> Trace:
    rows = collector.take_rows()
    found += _settle_placeholders(rows)
    origin_ns = int(rows.start_ns.min()) if len(rows) else 0
    rows.start_ns[:] -= origin_ns
    rows.end_ns[:] -= origin_ns
    lanes = _lane_labels(list(collector.lanes), rows)
    annotations = nesting.nest(rows.take(rows.kind == Kind.ANNOTATION))
    python = nesting.flat(rows.take(rows.kind == Kind.PYTHON))
    parts = [rows.take(rows.kind <= Kind.OVERHEAD), rows.take(rows.kind >= Kind.KERNEL)]
    del rows
    host, gpu, in_doubt = nesting.link(parts.pop(0), parts.pop())
    found += notices.about_repeated_ids(in_doubt)
    names, distributed = list(collector.names), stream.metadata("distributedInfo")
    versions = {key: stream.metadata(key) for key in _VERSIONS}
    calls = (names[name] for name in np.unique(host.name[host.kind == Kind.CALL]))
    return Trace(
        label,
        _whole(distributed, "rank"),
        _whole(distributed, "world_size"),
        _device(stream.metadata("deviceProperties"), collector.lanes),
        any(name.startswith("hip") for name in calls),
        {key.removesuffix("_version"): str(v)[:20] for key, v in versions.items() if v},
        names,
        lanes,
        list(collector.shapes),
        list(collector.details),
        host,
        gpu,
        annotations,
        python,
        _memory(collector.memory(), origin_ns),
        found,
    )


def read(
    file: BinaryIO,
    label: str,
    progress: Progress = lambda share: None,
    *,
    size_bytes: int | None = None,
) -> Trace:
    unpacker, collector = Unpacker(file, size_bytes), Collector()
    stream, name = EventStream(unpacker.chunks()), quoted(label, _LONGEST_NAME)
    try:
        count = 0
        for events in stream.batches():
            check_event_count(count := count + len(events))
            collector.add(events)
            progress(unpacker.share_read)
        if not collector.seen and (count or stream.bare or stream.faults or stream.gave_up):
            raise NotATraceError("its list holds no trace events")
        found = notices.about_the_file(unpacker.fault, stream, collector)
        trace = _assemble(label, stream, collector, found)
    except NotATraceError as error:
        raise NotATraceError(f"{name} is not a torch.profiler trace: {error}") from None
    except TooLargeError as error:
        raise InputError(f"{name} {error}") from None
    except MemoryError:
        raise InputError(f"{name} needs more memory than there is; profile fewer steps") from None
    trace.notices.extend(notices.about_the_events(trace))
    return trace


def read_path(path: Path, label: str = "", progress: Progress = lambda share: None) -> Trace:
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"cannot read {path}: it is a pipe; save it as a file first")
            return read(file, label or path.name, progress)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(text: str, label: str = "profile") -> Trace:
    return read(io.BytesIO(text.encode()), label)
