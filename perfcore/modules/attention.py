"""Attention that a model writes out, run as `F.scaled_dot_product_attention`.

The product q @ kᵀ is put off. If it is only scaled, masked, put through softmax and dropout, and
multiplied by v, one fused call stands for it all. Any other use computes it as it was written.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

Tensor = torch.Tensor
_PRODUCTS = ("matmul", "bmm")
_CASTS = ("float", "to", "type_as", "contiguous")
_WIDEST_HEAD = 256


@dataclass(eq=False)
class _Scores:
    """Stands in for the tensor of scores."""

    q: Tensor
    k: Tensor
    as_written: Callable[[], Any]
    scale: float = 1.0
    bias: Tensor | None = None
    normalized: bool = False
    dropout: float = 0.0
    computed: Tensor | None = None

    def tensor(self) -> Any:
        if self.computed is None:
            self.computed = self.as_written()
        return self.computed

    def _biased(self, bias: Tensor) -> "_Scores":
        bias = bias.to(self.q.dtype)
        return replace(self, bias=bias if self.bias is None else self.bias + bias)

    def _attend(self, v: Tensor) -> Tensor:
        given = [self.q, self.k, v.to(self.q.dtype), self.bias]
        if has_no_heads := self.q.ndim == 3:
            given = [t.unsqueeze(1) if t is not None and t.ndim == 3 else t for t in given]
        mixed: Tensor = _fused(*given, self.dropout, scale=self.scale)
        return mixed.squeeze(1) if has_no_heads else mixed

    def _after(self, name: str, other: Any = None, *rest: Any, **options: Any) -> Any:
        """What this step makes of the scores, if attention has such a step."""
        if name in _CASTS:
            return replace(self)
        if self.normalized and name == "dropout":
            return replace(self, dropout=options.get("p", 0.0) * options.get("training", False))
        if self.normalized:
            is_values = name in _PRODUCTS and other.shape[:-2] == self.q.shape[:-2]
            return self._attend(other) if is_values else None
        if name in ("mul", "div", "truediv") and isinstance(other, int | float):
            factor = other if name == "mul" else 1 / other
            return replace(self, scale=self.scale * factor) if self.bias is None else None
        if name == "add" and torch.is_tensor(other) and other.ndim > 1 and not options:
            return self._biased(other)
        if name == "masked_fill" and rest and isinstance(rest[0], int | float) and rest[0] <= -1e4:
            return self._biased(
                torch.where(other, max(rest[0], torch.finfo(self.q.dtype).min), 0.0)
            )
        if name == "softmax" and options.get("dim", other) in (-1, self.q.ndim - 1):
            return replace(self, normalized=True)
        return None

    def call(self, func: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        def as_written(before: _Scores) -> Any:
            return func(before.tensor(), *_computed(args), **_computed(kwargs))

        is_open = self.computed is None and not any(isinstance(each, _Scores) for each in args)
        after = self._after(name.strip("_"), *args, **kwargs) if is_open else None
        if not isinstance(after, _Scores):
            return as_written(self) if after is None else after
        if name.endswith("_") and not name.startswith("_"):  # in place
            vars(self).update(vars(after), as_written=partial(as_written, replace(self)))
            return self
        return replace(after, as_written=partial(as_written, self))

    def _method(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return self.call(getattr(Tensor, name), name, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "ndim"):
            return getattr(self.q, name)
        if name in ("shape", "size"):
            return getattr(self.q[..., :1].expand(*self.q.shape[:-1], self.k.shape[-2]), name)
        is_method = callable(getattr(Tensor, name, None))
        return partial(self._method, name) if is_method else getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.einsum and (mixed := _einsum(*args)) is not None:
            return mixed
        if args and isinstance(args[0], _Scores):
            return args[0].call(func, func.__name__, *args[1:], **kwargs or {})
        return func(*_computed(args), **_computed(kwargs or {}))


for _name in "add radd sub rsub mul rmul truediv pow neg matmul getitem setitem lt gt".split():  # noqa: SIM905
    setattr(_Scores, f"__{_name}__", partialmethod(_Scores._method, f"__{_name}__"))


def _computed(value: Any) -> Any:
    return tree_map_only(_Scores, _Scores.tensor, value)


def _fused(*args: Any, **kwargs: Any) -> Any:
    """The fused kernels refuse a tensor whose last dimension is not contiguous."""
    dense = partial(tree_map_only, Tensor, lambda t: t if t.stride(-1) == 1 else t.contiguous())
    return F.scaled_dot_product_attention(*dense(args), **dense(kwargs))


def _may_be_scores(q: Any, k: Any) -> bool:
    is_batch = torch.is_tensor(q) and torch.is_tensor(k) and q.ndim == k.ndim in (3, 4)
    return is_batch and q.shape[:-2] == k.shape[:-2] and q.shape[-1] <= _WIDEST_HEAD


def _einsum(equation: Any, *operands: Any) -> Any:
    """The scores, or their product with v, if that is what it computes."""
    terms = re.fullmatch(r"(\w{3,4}),(\w{3,4})->(\w{3,4})", str(equation).replace(" ", ""))
    if not terms or len(operands) != 2 or not torch.is_tensor(operands[1]):
        return None
    (left, right, out), (a, b) = terms.groups(), operands
    summed = "".join({*left} - {*out})

    def ordered(tensor: Tensor, axes: str, wanted: str) -> Tensor | None:
        is_same = sorted(axes) == sorted({*wanted}) == sorted(wanted)
        return tensor.permute([axes.index(axis) for axis in wanted]) if is_same else None

    if not isinstance(a, _Scores):
        q, k = ordered(a, left, out[:-1] + summed), ordered(b, right, out[:-2] + out[-1] + summed)
        if q is None or k is None or len(summed) != 1 or not _may_be_scores(q, k):
            return None
        return _Scores(q, k, partial(torch.ops.aten.einsum.default, equation, operands))
    width = "".join({*right} - {*left})
    v = ordered(b, right, left[:-2] + summed + width)
    if v is None or summed != left[-1] or len(width) != 1 or not a.normalized:
        return None
    return ordered(_computed(a.matmul(v)), left[:-1] + width, out)


class _Fusing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            return _fused(*args, **kwargs or {})
        if torch.compiler.is_compiling():  # it cannot trace `_Scores`, and has patterns of its own
            return func(*args, **kwargs or {})
        if func is torch.einsum and (product := _einsum(*args)) is not None:
            return product
        name = getattr(func, "__name__", "").strip("_")
        if name in _PRODUCTS and not kwargs and _may_be_scores(*args) and args[1].stride(-2) == 1:
            # The operator's own name is one that is not put off again.
            return _Scores(args[0], args[1].mT, partial(torch.ops.aten.matmul.default, *args))
        return func(*args, **kwargs or {})


def with_fused_attention(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _Fusing():
        output = forward(*args, **kwargs)
    return output if torch.compiler.is_compiling() else _computed(output)
