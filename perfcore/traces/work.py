"""What each operator that launched GPU work had to do, from its shapes and its kernels' names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntFlag, auto
from functools import cache

import numpy as np

from perfcore.costmodel.aten.call import Call, NoModelError, Work
from perfcore.costmodel.aten.table import NEED_NEIGHBOURS, work_of
from perfcore.traces import names
from perfcore.traces.model import NONE, Ints, Kind, Trace, look_up, sum_by
from perfcore.traces.shapes import call_of, shape_label

NO_SHAPES = "no shapes were recorded"
_LOOK_AHEAD = 12  # host events
_CAT_ELEMENT = re.compile(
    r"CatArrayBatchedCopy\w*<.{0,80}?(OpaqueType<([1248])|Half|BFloat16|float)"
)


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
    traits: Trait
    kernel: str  # the longest that any of them launched
    call: Call | None
    work: Work | None  # of one call
    reason: str  # why there is none


@dataclass(frozen=True)
class Groups:
    all: list[Group]
    of_gpu_event: Ints  # NONE for an event without an operator
    gpu_traits: Ints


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

    def work(self, index: int, traits: Trait, kernel: str) -> Work | str:
        """The work, or why it is unknown."""
        if Trait.COMMUNICATION in traits:
            return "communication is bound by the network"
        if Trait.HOST_COPY in traits:
            return "a copy to or from the card is bound by its link"
        if (call := self.call(index)) is None:
            return NO_SHAPES
        caller, later = self.call(self._host.parent[index]), self._later(index)
        call = replace(call, caller=caller, later=later, element_bytes=element_bytes(kernel))
        try:
            work = work_of(call)
        except NoModelError as error:
            return str(error)
        if Trait.NO_KERNEL in traits and work.family != "pointwise":
            return "the trace has a copy or a memset for it, but no kernel"
        return work

    def neighbour_keys(self, operators: Ints) -> Ints:
        """Tells apart calls whose recorded arguments are equal and whose work is not."""
        wanted = [n for n, name in enumerate(self._trace.names) if name in NEED_NEIGHBOURS]
        keys, numbers = np.zeros(len(operators), np.int64), dict[object, int]()
        for position in np.flatnonzero(np.isin(self._host.name[operators], wanted)):
            work = self.work(operators[position], Trait(0), "")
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


def group_operators(trace: Trace) -> Groups:
    host, gpu, modeller = trace.host, trace.gpu, _Modeller(trace)
    gpu_traits, owned = _gpu_traits(trace), np.flatnonzero(gpu.operator != NONE)
    operators, owner = np.unique(gpu.operator[owned], return_inverse=True)
    traits = np.zeros(len(operators), np.int64)
    np.bitwise_or.at(traits, owner, gpu_traits[owned])
    traits[sum_by(owner, gpu.is_kernel[owned].astype(int), len(operators)) == 0] |= Trait.NO_KERNEL
    arguments = (column[operators] for column in (host.name, host.shape, host.detail))
    number = _row_numbers(*arguments, traits, modeller.neighbour_keys(operators))
    calls, duration_ns = np.bincount(number), gpu.duration_ns[owned]
    times_ns = sum_by(number[owner], duration_ns, len(calls))
    longest_first = np.argsort(-duration_ns, kind="stable")
    examples = longest_first[np.unique(number[owner][longest_first], return_index=True)[1]]
    groups = []
    for example, count, time_ns in zip(examples, calls.tolist(), times_ns.tolist(), strict=True):
        index, its_traits = operators[owner[example]], Trait(int(traits[owner[example]]))
        kernel = trace.names[gpu.name[owned[example]]]
        work = modeller.work(index, its_traits, kernel)
        outcome = (work, "") if isinstance(work, Work) else (None, work)
        labels = trace.names[host.name[index]], shape_label(trace, host.shape[index])
        call = modeller.call(index)
        groups.append(Group(*labels, count, time_ns / 1e9, its_traits, kernel, call, *outcome))
    position = np.full(len(gpu), NONE)
    position[owned] = owner
    return Groups(groups, look_up(number, position), gpu_traits)
