"""An ATen call, from a trace or from a user's code, and the work that it stands for."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any, NamedTuple

from perfcore.costmodel.kernels import Elementwise, Gemm, Kernel, KernelCall
from perfcore.dtypes import DTYPE_BYTES

ELEMENT_BYTES = DTYPE_BYTES | {"fp64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "bool": 1}
ELEMENT_BYTES |= {"complex64": 8}
UNKNOWN_DTYPE = "unknown"  # no card has a peak for it, so it has no roofline and no prediction

Sizes = tuple[int, ...]


class NoModelError(Exception):
    """The message says why this call's work is unknown."""


class Storage(NamedTuple):
    """Where a tensor's elements lie. A trace does not record it."""

    identity: int
    offset: int
    size_bytes: int
    element_bytes: int


@dataclass(frozen=True)
class Tensor:
    sizes: Sizes
    dtype: str
    strides: Sizes | None = None
    storage: Storage | None = None

    @property
    def elements(self) -> int:
        return prod(self.sizes)

    @property
    def element_bytes(self) -> int:
        return self.storage.element_bytes if self.storage else ELEMENT_BYTES[self.dtype]

    @property
    def dense_bytes(self) -> int:
        return self.elements * self.element_bytes

    @property
    def all_strides(self) -> Sizes:
        """Unrecorded strides are row-major."""
        if self.strides and len(self.strides) == len(self.sizes):
            return self.strides
        return tuple(prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes)))

    @property
    def steps(self) -> list[tuple[int, int]]:
        """The (stride, size) of each dimension over 1."""
        return [pair for pair in zip(self.all_strides, self.sizes, strict=True) if pair[1] > 1]

    @property
    def is_dense(self) -> bool:
        """Its elements fill one stretch of memory, in any order of dimensions."""
        ordered = sorted(self.steps)
        return all(s == prod(n for _, n in ordered[:i]) for i, (s, _) in enumerate(ordered))

    @property
    def is_contiguous(self) -> bool:
        return self.steps == Tensor(self.sizes, self.dtype).steps

    @property
    def is_channels_last(self) -> bool:
        strides = self.strides or ()
        return len(strides) in (4, 5) and strides[1] == 1 and not self.is_contiguous

    def resized(self, sizes: Iterable[int]) -> "Tensor":
        """A new, contiguous tensor of the same dtype."""
        storage = self.storage and Storage(-1, 0, 2**62, self.element_bytes)
        return Tensor(tuple(sizes), self.dtype, None, storage)

    def in_layout(self, channels_last: bool) -> "Tensor":
        """A new batch of images of the same size, in NHWC or NCHW."""
        sizes, dense = self.sizes, self.resized(self.sizes)
        if not channels_last:
            return dense
        batch, *spatial, _ = self.resized((sizes[0], *sizes[2:], sizes[1])).all_strides
        return replace(dense, strides=(batch, 1, *spatial))

    @property
    def stored_bytes(self) -> int:
        """An expanded dimension, whose stride is 0, is stored once."""
        stored = prod(size for stride, size in self.steps if stride)
        return min(stored, self.elements) * self.element_bytes


# A tensor, a list of tensors, a scalar or list as torch prints it, or not recorded.
Argument = Tensor | list[Tensor] | str | None


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Argument, ...]
    results: tuple[Tensor, ...] | None = None  # a trace does not record them
    # What stands in for the arguments and results that a trace leaves out.
    caller: "Call | None" = None
    later: Iterable["Call"] = ()
    element_bytes: int | None = None

    @property
    def followed(self) -> bool:
        """From a user's code, so it stands for the operators that it calls too.

        A trace lists each of those by itself, with its own kernels.
        """
        return self.results is not None

    def at(self, index: int | None) -> Argument:
        return self.arguments[index] if index is not None and index < len(self.arguments) else None

    def tensor(self, index: int, dimensions: range = range(17)) -> Tensor:
        argument = self.at(index)
        if not isinstance(argument, Tensor) or len(argument.sizes) not in dimensions:
            raise NoModelError("its shapes are not recorded, or not as expected")
        return argument

    def tensors(self, indices: Iterable[int] | None = None) -> list[Tensor]:
        chosen = self.arguments if indices is None else map(self.at, indices)
        return [argument for argument in chosen if isinstance(argument, Tensor)]

    def inputs(self) -> list[Tensor]:
        """Its tensors, with those in lists."""
        return [*self.tensors(), *(t for a in self.arguments if isinstance(a, list) for t in a)]

    def outputs(self) -> tuple[Tensor, ...]:
        if not self.results:
            raise no_formula(self)
        return self.results

    def numbers(self, index: int | None) -> list[int]:
        """A recorded integer or flag, or a list of them. Empty if it was not recorded."""
        argument = self.at(index)
        words = (
            re.findall(r"-?\b[0-9]{1,19}\b|True|False", argument) if type(argument) is str else []
        )
        return [int(word == "True") if word.isalpha() else int(word) for word in words]


@dataclass(frozen=True)
class Work:
    family: str
    flops: float
    traffic_bytes: int
    unit: str = "fp32"  # the dtype whose peak applies
    output: Tensor | None = None
    assumed: str = ""  # what the trace does not say
    kernel: Kernel | None = None
    only_moves: bool = False  # a copy, whose "FLOPs" merely give it a place on the roofline
    # The experiment that measures the same thing, and its parameters.
    experiment: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)
    kernel_bytes: float | None = None  # what `kernel` really moves, if not the least that it could
    helpers: tuple[KernelCall, ...] = ()  # the other kernels that the call launches
    workspace_bytes: int = 0  # held only during the call

    @property
    def on_tensor_cores(self) -> bool:
        return self.family in ("matmul", "convolution", "attention", "recurrent")

    @property
    def modelled(self) -> bool:
        """Whether it is priced by a model of its own kind, and not at the card's best rates."""
        return self.kernel is not None

    def run_as(self, main: KernelCall, *helpers: KernelCall) -> "Work":
        return replace(self, kernel=main.kernel, kernel_bytes=main.traffic_bytes, helpers=helpers)

    def with_helpers(self, *helpers: KernelCall, workspace_bytes: int = 0) -> "Work":
        workspace_bytes += self.workspace_bytes
        return replace(self, helpers=self.helpers + helpers, workspace_bytes=workspace_bytes)

    def kernel_calls(self, name: str, unit: str) -> list[KernelCall]:
        """All that CUDA runs for the call. The first has `name`, and the FLOPs that no other has.

        `unit` is the work's own, or tf32 where fp32 runs as that.
        """
        helped = sum(call.flops * call.count for call in self.helpers)
        flops = 0 if self.only_moves else self.flops - helped
        moved_bytes = self.traffic_bytes if self.kernel_bytes is None else self.kernel_bytes
        main = _in_unit(KernelCall(name, flops, moved_bytes, kernel=self.kernel), unit)
        return [main, *(_in_unit(call, unit) if call.flops else call for call in self.helpers)]


def _in_unit(call: KernelCall, unit: str) -> KernelCall:
    kernel = call.kernel._replace(dtype=unit) if isinstance(call.kernel, Gemm) else call.kernel
    return replace(call, unit=unit, kernel=kernel)


def launch(
    kind: str,
    elements: float,
    traffic_bytes: float,
    *,
    blocks: float = 0,
    steps: float = 0,
    reused_bytes: float = 0,
) -> KernelCall:
    """One of PyTorch's kernels. `blocks` share its elements, where too few can leave SMs idle.

    In a network, about half of what it moves has just been written by the kernel before it.
    `reused_bytes` is what L2 must hold for its reads to hit, where that is something else.
    """
    width = max(round(elements / blocks), 1) if blocks else 0
    elements = width * max(round(blocks), 1) if blocks else round(elements)
    kernel = Elementwise(
        kind, elements, width, round(reused_bytes or traffic_bytes / 2), True, steps
    )
    return KernelCall(kind, 0, traffic_bytes, kernel=kernel)


def looped(
    kind: str, blocks: int, turns: float, traffic_bytes: float, steps: float = 0
) -> KernelCall:
    """A kernel whose threads each go round a loop, and wait for a load at every turn."""
    return launch(kind, blocks * turns * 1024, traffic_bytes, blocks=blocks, steps=steps)


def no_formula(call: Call) -> NoModelError:
    if [] in call.arguments:
        return NoModelError("the shapes of a list of tensors are not recorded")
    return NoModelError("there is no formula for it")


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """Each element once: repeated, expanded and overlapping views add nothing."""
    apart_bytes = 0
    views: dict[tuple[int, int], set[tuple[int, int]]] = defaultdict(set)
    for tensor in tensors:
        if storage := tensor.storage:
            views[storage.identity, storage.size_bytes].add((storage.offset, tensor.stored_bytes))
        else:
            apart_bytes += tensor.stored_bytes
    return apart_bytes + sum(
        min(sum(view_bytes for _, view_bytes in own), size_bytes)
        for (_, size_bytes), own in views.items()
    )


def aten(names: str, *, in_place: bool = False) -> tuple[str, ...]:
    """Operators' full names. With `in_place`, each one's in-place form as well."""
    suffixes = ("", "_") if in_place else ("",)
    return tuple(f"aten::{name}{suffix}" for name in names.split() for suffix in suffixes)


def with_gradients(
    forward: Mapping[str, Callable[[Call], Work]],
) -> dict[str, Callable[[Call], Work]]:
    """By full name, where each formula prices its operators' backward passes as well."""
    return {
        name + end: formula
        for names, formula in forward.items()
        for name in aten(names)
        for end in ("", "_backward")
    }
