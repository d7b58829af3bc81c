"""The tensors inside a user's arguments and results, and their sizes."""

from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch

from perfcore.costmodel.aten.call import ELEMENT_BYTES, UNKNOWN_DTYPE, Storage, Tensor, stored_bytes
from perfcore.dtypes import BY_TORCH_NAME

_NAMES = BY_TORCH_NAME | {"float64": "fp64", "uint8": "int8"}


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In order, through lists, dicts, dataclasses and modules."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if not isinstance(value, list | tuple):
        return []
    return [tensor for item in value for tensor in tensors_in(item)]


def as_arguments(inputs: Any) -> tuple[Any, ...]:
    return (*inputs,) if isinstance(inputs, list | tuple) else (inputs,)


def storage_id(tensor: torch.Tensor) -> int:
    """Also for meta tensors, whose data pointers are all null."""
    return int(tensor.untyped_storage()._cdata)


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum({storage_id(t): t.untyped_storage().nbytes() for t in tensors}.values())


@cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    name = "fp8" if name.startswith("float8") else _NAMES.get(name, name)
    return name if name in ELEMENT_BYTES else UNKNOWN_DTYPE


def described(tensor: torch.Tensor, identity: int | None = None) -> Tensor:
    """As the ATen table takes it. A storage's own id is used again once it is freed."""
    identity = storage_id(tensor) if identity is None else identity
    offset, size_bytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
    storage = Storage(identity, offset, size_bytes, tensor.element_size())
    return Tensor((*tensor.shape,), dtype_name(tensor.dtype), tensor.stride(), storage)


def moved_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return stored_bytes(map(described, tensors))
