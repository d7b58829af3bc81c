"""The tensors inside a user's arguments and results, and their sizes."""

from collections.abc import Iterable, Mapping
from math import prod
from typing import Any

import torch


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


def moved_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """Each element once: repeated, expanded and overlapping views add nothing."""
    views: dict[int, dict[object, int]] = {}
    limits = {}
    for t in tensors:
        elements = prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step or not n)
        own = views.setdefault(storage_id(t), {})
        own[t.storage_offset(), elements] = elements * t.element_size()
        limits[storage_id(t)] = t.untyped_storage().nbytes()
    return sum(min(sum(own.values()), limits[storage]) for storage, own in views.items())
