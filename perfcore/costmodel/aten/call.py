"""A recorded call, and the work that it stands for."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

from perfcore.costmodel.roofline import DTYPE_BYTES

ELEMENT_BYTES = DTYPE_BYTES | {"fp64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "bool": 1}

Sizes = tuple[int, ...]


class NoModelError(Exception):
    """The message says why this call's work is unknown."""


@dataclass(frozen=True)
class Tensor:
    sizes: Sizes
    dtype: str
    strides: Sizes | None = None

    @property
    def elements(self) -> int:
        return prod(self.sizes)

    @property
    def element_bytes(self) -> int:
        return ELEMENT_BYTES[self.dtype]

    @property
    def dense_bytes(self) -> int:
        return self.elements * self.element_bytes

    @property
    def stored_bytes(self) -> int:
        """An expanded dimension, whose stride is 0, is stored once."""
        if not self.strides or len(self.strides) != len(self.sizes) or not self.elements:
            return self.dense_bytes
        stored = (size for size, stride in zip(self.sizes, self.strides, strict=True) if stride)
        return prod(stored) * self.element_bytes


# A tensor, the sizes of a list of tensors, a scalar or list as torch prints it, or not recorded.
Argument = Tensor | list[Sizes] | str | None


@dataclass(frozen=True)
class Call:
    name: str
    arguments: tuple[Argument, ...]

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
    # The experiment that measures the same thing, and its parameters.
    experiment: str = ""
    params: Mapping[str, Any] = field(default_factory=dict)


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.stored_bytes for tensor in tensors)
