"""Checking results about which nothing is known beforehand."""

import copy
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from perfcore.modules.tensors import tensors_in
from perfcore.workloads.base import Comparison, Tensors, WrongResultError

_SAMPLE = 2**20
_CHUNK = 2**22
_WINDOW = 64  # elements around the worst one, so that a single wrong one fails the check


def copied(arguments: Any, *, widen: bool) -> Any:
    def dtype_of(tensor: torch.Tensor) -> torch.dtype:
        if not (widen and tensor.is_floating_point()):
            return tensor.dtype
        return torch.float64 if tensor.element_size() >= 4 else torch.float32

    def copy_of(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.detach().to(dtype_of(value), copy=True).requires_grad_(value.requires_grad)
        if isinstance(value, torch.nn.Module):
            value = copy.deepcopy(value)
            for tensor in tensors_in(value):
                tensor.data = tensor.data.to(dtype_of(tensor))
        return value

    return tree_map(copy_of, arguments)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.float() if "float8" in str(tensor.dtype) else tensor


def results(returned: Any) -> Tensors:
    """Its tensors, in types and sizes that have extremes to check."""
    return (*(_real(tensor.detach()) for tensor in tensors_in(returned) if tensor.numel()),)


def _same(now: torch.Tensor, before: torch.Tensor) -> bool:
    now, before = _real(now), _real(before)
    if now.shape != before.shape:
        return False
    return torch.equal(now, before) or torch.allclose(now, before, 0, 0, equal_nan=True)


def require_unchanged(arguments: Sequence[Any], before: Sequence[Any]) -> None:
    """By value: a Triton kernel's writes leave no mark on a tensor's version."""
    for number, pair in enumerate(zip(arguments, before, strict=True), 1):
        if not all(map(_same, *map(tensors_in, pair))):
            raise WrongResultError(
                f"it changes its input {number}, so each timed call would see other data; "
                "write to a new tensor"
            )


def _shapes(tensors: Tensors) -> str:
    return " and ".join(f"shape {list(tensor.shape)}" for tensor in tensors[:4]) or "no tensor"


def _worst_window(actual: torch.Tensor, expected: torch.Tensor) -> slice:
    worst = []
    for start in range(0, len(actual), _CHUNK):
        part = slice(start, start + _CHUNK)
        gap, index = (actual[part].double() - expected[part].double()).abs_().max(0)
        worst.append((gap.nan_to_num(math.inf).item(), start + int(index)))
    start = max(worst)[1] // _WINDOW * _WINDOW
    return slice(start, start + _WINDOW)


def _parts(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[Comparison]:
    actual, expected = actual.flatten(), expected.flatten().to(actual.device)
    if not expected.is_floating_point():
        if differing := int((actual != expected).sum()):
            raise WrongResultError(f"{differing:,} of {len(actual):,} integers are not the same")
        return
    sample = slice(None, None, len(actual) // _SAMPLE | 1)  # odd, so that it meets every column
    typical = max(expected[sample].double().square().mean().sqrt().item(), 1e-30)
    for part in (sample, _worst_window(actual, expected)):
        yield Comparison(actual[part].clone(), expected[part].clone(), typical)


def _require_alike(actual: Tensors, expected: Tensors) -> None:
    if not actual or [t.shape for t in actual] != [t.shape for t in expected]:
        raise WrongResultError(
            f"it returns {_shapes(actual)}, and the reference returns {_shapes(expected)}"
        )


def whole(actual: Tensors, expected: Tensors) -> list[Comparison]:
    """Each result as one: through a deep model, rounding moves single elements far."""
    _require_alike(actual, expected)
    finite = (tuple(t.nan_to_num(math.nan, 0, 0) for t in each) for each in (actual, expected))
    return [Comparison(mine, theirs, 1e-30) for mine, theirs in zip(*finite, strict=True)]


def parts(actual: Tensors, expected: Tensors) -> list[Comparison]:
    """Of each result, an even sample and the stretch that holds the worst element of all."""
    _require_alike(actual, expected)
    return [part for pair in zip(actual, expected, strict=True) for part in _parts(*pair)]
