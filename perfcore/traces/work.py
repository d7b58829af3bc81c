"""What each operator that launched GPU work had to do, from its shapes and its kernels' names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntFlag, auto
from functools import cache, cached_property
from math import prod

import numpy as np

from perfcore.costmodel.aten.call import Call, NoModelError, Tensor, Work
from perfcore.costmodel.aten.table import NEED_NEIGHBOURS, work_of
from perfcore.hardware.catalogue import Datasheet
from perfcore.traces import names, replays
from perfcore.traces.model import NONE, Ints, Kind, Trace, sum_by
from perfcore.traces.shapes import call_of, shape_label

NO_SHAPES = "no shapes were recorded"
BORROWED = "its shapes are those of a captured or eager run of the same kernels"
_IMPOSSIBLE = "its recorded arguments do not fit together"
_LOOK_AHEAD = 12  # host events
_CAT_ELEMENT = re.compile(
    r"CatArrayBatchedCopy\w*<.{0,80}?(OpaqueType<([1248])|Half|BFloat16|float)"
)
_GATHERS = re.compile("embedding|index|gather|nll_loss|take")
_UNREAD = 4  # times a kernel's iterations: more of an argument than loads at fixed offsets cover


class Trait(IntFlag):
    COMMUNICATION = auto()
    HOST_COPY = auto()
    PLAIN_FP32 = auto()
    TENSOR_CORES = auto()
    UNALIGNED = auto()
    ALIGNED = auto()
    POINTWISE = auto()
    FEWER_MULTIPLIES = auto()
    NO_KERNEL = auto()  # only copies or memsets


@dataclass(frozen=True)
class Group:
    """The calls of one operator with the same arguments and the same sort of kernel."""

    name: str
    shapes: str
    calls: int
    time_s: float  # self GPU time of all of them
    kernel_time_s: float  # without copies and memsets
    traits: Trait
    kernel: str  # the longest that any of them launched
    call: Call | None
    work: Work | None  # of one call
    reason: str  # why there is none


@dataclass(frozen=True)
class Groups:
    all: list[Group]
    of_gpu_event: Ints  # NONE for an event without an operator
    call_of_gpu_event: Ints  # the same for all that one call launched
    gpu_traits: Ints

    @cached_property
    def _events(self) -> list[Ints]:
        order = np.argsort(self.of_gpu_event, kind="stable")
        return np.split(order, np.searchsorted(self.of_gpu_event[order], range(len(self.all))))[1:]

    def events(self, number: int) -> list[int]:
        """A group's GPU events."""
        return list(self._events[number].tolist())


def unit_of(group: Group, work: Work, sheet: Datasheet | None) -> str:
    """fp32 products are held to the tf32 peak, unless their kernel is known not to use it."""
    could_be_tf32 = work.unit == "fp32" and work.on_tensor_cores
    plain = Trait.PLAIN_FP32 in group.traits and Trait.TENSOR_CORES not in group.traits
    has_tf32 = "tf32" in sheet.peak_flops_per_s if sheet else Trait.TENSOR_CORES in group.traits
    return "tf32" if could_be_tf32 and has_tf32 and not plain else work.unit


def _traits(name: str, kind: int) -> Trait:
    if kind == Kind.COMMUNICATION:
        return Trait.COMMUNICATION
    if kind != Kind.KERNEL:
        return Trait.HOST_COPY if re.search("HtoD|DtoH|PtoP|Host", name) else Trait(0)
    tensor_cores = bool(names.TENSOR_CORES.search(name))
    found = {
        Trait.TENSOR_CORES: tensor_cores,
        Trait.PLAIN_FP32: not (tensor_cores or names.HALF.search(name))
        and names.PLAIN_FP32.search(name),
        Trait.UNALIGNED: tensor_cores and names.UNALIGNED.search(name),
        Trait.ALIGNED: names.ALIGNED.search(name),
        Trait.POINTWISE: names.POINTWISE.search(name),
        Trait.FEWER_MULTIPLIES: names.FEWER_MULTIPLIES.search(name),
    }
    return Trait(sum(trait for trait, present in found.items() if present))


def _gpu_traits(trace: Trace) -> Ints:
    gpu = trace.gpu
    _, first, which = np.unique(gpu.name, return_index=True, return_inverse=True)
    return np.array([_traits(trace.names[gpu.name[i]], gpu.kind[i]) for i in first], int)[which]


def element_bytes(kernel: str) -> int | None:
    match = _CAT_ELEMENT.search(kernel)
    return match and int(match[2] or (4 if match[1] == "float" else 2))


def _without_unread_rows(call: Call) -> Call:
    """An Inductor kernel is passed a whole table, and touches only the rows that it looks up."""
    indices = [tensor.elements for tensor in call.tensors() if tensor.dtype in ("int64", "int32")]
    if not (call.name.startswith("triton_") and indices):
        return call
    # Its last arguments count its iterations: those of a reduction, and those around it.
    last = range(len(call.arguments))[-1 if "_poi_" in call.name else -2 :]
    counts = [count for index in last for count in call.numbers(index)[:1]]
    slack = 1 if _GATHERS.search(call.name) else _UNREAD

    def touched(table: Tensor) -> Tensor:
        if len(table.sizes) < 2 or not (counts or slack == 1):
            return table
        elements = prod(counts) if counts else max(indices) * table.sizes[-1]
        return Tensor((elements,), table.dtype) if table.elements > slack * elements else table

    arguments = (touched(each) if isinstance(each, Tensor) else each for each in call.arguments)
    return replace(call, arguments=(*arguments,))


def _has_negative_size(work: Work) -> bool:
    calls = work.kernel_calls("", work.unit)
    sizes = (each for call in calls for each in (call.traffic_bytes, *(call.kernel or ())))
    return any(isinstance(size, int | float) and size < 0 for size in sizes)


class _Modeller:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._host = trace, trace.host
        self._parsed = cache(lambda *key: call_of(trace, *key))

    def call(self, index: int) -> Call | None:
        host = self._host
        if index == NONE or host.shape[index] == NONE:
            return None
        return self._parsed(host.name[index], host.shape[index], host.detail[index])

    def _later(self, index: int) -> Iterator[Call]:
        first = self._host.last[index] + 1
        for other in range(first, min(first + _LOOK_AHEAD, len(self._host))):
            if self._host.lane[other] == self._host.lane[index] and (call := self.call(other)):
                yield call

    def in_context(self, index: int, kernel: str) -> Call | None:
        """With what stands in for the arguments and results that were not recorded."""
        if (call := self.call(index)) is None:
            return None
        caller = self.call(self._host.parent[index])
        later = tuple(self._later(index)) if call.name in NEED_NEIGHBOURS else ()
        call = replace(call, caller=caller, later=later, element_bytes=element_bytes(kernel))
        return _without_unread_rows(call)

    def work(self, call: Call | None, traits: Trait) -> Work | str:
        """The work, or why it is unknown."""
        if Trait.COMMUNICATION in traits:
            return "communication is bound by the network"
        if Trait.HOST_COPY in traits:
            return "a copy to or from the card is bound by its link"
        if call is None:
            return NO_SHAPES
        try:
            work = work_of(call)
        except NoModelError as error:
            return str(error)
        except (ArithmeticError, LookupError):  # a file can hold arguments that torch would refuse
            return _IMPOSSIBLE
        if _has_negative_size(work):
            return _IMPOSSIBLE
        if Trait.NO_KERNEL in traits and work.family != "pointwise":
            return "the trace has a copy or a memset for it, but no kernel"
        return work

    def neighbour_keys(self, operators: Ints) -> Ints:
        """Tells apart calls whose recorded arguments are equal and whose work is not."""
        wanted = [n for n, name in enumerate(self._trace.names) if name in NEED_NEIGHBOURS]
        keys, numbers = np.zeros(len(operators), np.int64), dict[object, int]()
        for position in np.flatnonzero(np.isin(self._host.name[operators], wanted)):
            work = self.work(self.in_context(operators[position], ""), Trait(0))
            key = (work.flops, work.traffic_bytes) if isinstance(work, Work) else work
            keys[position] = numbers.setdefault(key, len(numbers))
        return keys


def _row_numbers(*columns: Ints) -> Ints:
    """Equal rows get equal numbers, from 0."""
    numbers: Ints = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        key = numbers * (int(column.max(initial=0)) + 2) + column + 1
        numbers = np.unique(key, return_inverse=True)[1]
    return numbers


def _grouped(
    trace: Trace, owned: Ints, gpu_traits: Ints, source: Trace, operator: Ints, calls: Ints
) -> tuple[list[Group], Ints]:
    """Some GPU events' groups. Each has an `operator` in `source`, and a number for its call."""
    host, gpu, modeller = source.host, trace.gpu, _Modeller(source)
    _, first, owner = np.unique(calls, return_index=True, return_inverse=True)
    operators, traits = operator[first], np.zeros(len(first), np.int64)
    np.bitwise_or.at(traits, owner, gpu_traits[owned])
    traits[sum_by(owner, gpu.is_kernel[owned].astype(int), len(operators)) == 0] |= Trait.NO_KERNEL
    arguments = (column[operators] for column in (host.name, host.shape, host.detail))
    number = _row_numbers(*arguments, traits, modeller.neighbour_keys(operators))
    counts, duration_ns = np.bincount(number), gpu.duration_ns[owned]
    times_s = (
        (sum_by(number[owner], each_ns, len(counts)) / 1e9).tolist()
        for each_ns in (duration_ns, duration_ns * gpu.is_kernel[owned])
    )
    longest_first = np.argsort(-duration_ns, kind="stable")
    examples = longest_first[np.unique(number[owner][longest_first], return_index=True)[1]]
    groups = []
    for example, count, time_s, kernel_s in zip(examples, counts.tolist(), *times_s, strict=True):
        index, its_traits = operator[example], Trait(int(traits[owner[example]]))
        kernel = trace.names[gpu.name[owned[example]]]
        call = modeller.in_context(index, kernel)
        work = modeller.work(call, its_traits)
        outcome = (work, "") if isinstance(work, Work) else (None, work)
        labels = source.names[host.name[index]], shape_label(source, host.shape[index])
        groups.append(Group(*labels, count, time_s, kernel_s, its_traits, kernel, call, *outcome))
    return groups, number[owner]


def group_operators(trace: Trace, eager: Trace | None = None) -> Groups:
    """A graph's kernels take their operators from `eager`, or else from the trace itself."""
    gpu, traits, lender = trace.gpu, _gpu_traits(trace), eager or trace
    borrowed = replays.borrowed_operators(trace, lender)
    of_event, calls = np.full(len(gpu), NONE), np.where(borrowed == NONE, gpu.operator, NONE)
    own = np.flatnonzero(calls != NONE)
    groups, of_event[own] = _grouped(trace, own, traits, trace, calls[own], calls[own])
    if len(lent := np.flatnonzero(borrowed != NONE)):
        lent = lent[np.argsort(gpu.lane[lent], kind="stable")]
        is_new = np.diff([borrowed[lent], gpu.launch[lent]], prepend=NONE).any(axis=0)
        calls[lent] = len(trace.host) + np.cumsum(is_new)
        more, numbers = _grouped(trace, lent, traits, lender, borrowed[lent], calls[lent])
        of_event[lent] = len(groups) + numbers
        groups += [replace(g, work=g.work and replace(g.work, assumed=BORROWED)) for g in more]
    return Groups(groups, of_event, calls, traits)
