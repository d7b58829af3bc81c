"""The tensors inside a user's arguments and results, and their sizes."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from perfcore.costmodel.aten.call import UNKNOWN_DTYPE, Storage, Tensor, stored_bytes
from perfcore.dtypes import BY_TORCH_NAME


def tensors_in(value: Any) -> list[torch.Tensor]:
    """In order, through lists, dicts and modules."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, torch.nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Mapping):
        value = list(value.values())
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


def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return "fp8" if name.startswith("float8") else BY_TORCH_NAME.get(name, UNKNOWN_DTYPE)


def described(tensor: torch.Tensor) -> Tensor:
    """As the ATen table takes it."""
    offset, size_bytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
    storage = Storage(storage_id(tensor), offset, size_bytes, tensor.element_size())
    return Tensor((*tensor.shape,), dtype_name(tensor.dtype), tensor.stride(), storage)


def moved_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return stored_bytes(map(described, tensors))
