"""One torch operator, with its real arguments and results, as a step with FLOPs and bytes."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import flop_registry

from perfcore.costmodel.aten import elementwise, products
from perfcore.costmodel.aten.call import Call, Tensor
from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.kernels import Elementwise, FusedAttention, Gemm, Kernel
from perfcore.costmodel.roofline import Step
from perfcore.modules.tensors import moved_bytes, tensors_in
from perfcore.plugins.declaration import DTYPE_NAMES
from perfcore.plugins.outline import NO_UNIT


def _names(text: str) -> set[str]:
    return {f"aten::{name}{suffix}" for name in text.split() for suffix in ("", "_")}


ALLOCATIONS = _names("empty empty_like empty_strided new_empty new_empty_strided")
_VIEWS = _names("_unsafe_view lift_fresh_copy")
_WRITES = {*elementwise.FILLS} | _names(  # these read no tensor
    "zeros ones full arange eye rand randn randint scalar_tensor zeros_like ones_like full_like "
    "rand_like randn_like new_zeros new_ones new_full"
)
_COPIES = _names(
    "copy clone _to_copy cat stack flip roll repeat constant_pad_nd slice_backward select_backward"
)
_GATHERS = _names("embedding index index_select gather take")
_SCATTERS = {f"aten::{name}_" for name in ("index_put", "index_copy", "scatter")}
_PER_ELEMENT = {*elementwise.POINTWISE, *elementwise.ONE_PASS, *elementwise.REDUCTIONS}
_ALSO_PER_ELEMENT = re.compile(
    r"aten::(?!linalg|_?ctc)\w*(_pool|_loss|_norm|softmax|upsample|_pad|glu|logsumexp|cumprod"
    r"|scatter|index_add|index_put|embedding_dense)"
)
_SORTS = _names("sort topk")  # left out beside a product, like all that is not one
_VECTOR_PRODUCTS = {"aten::dot": 0, "aten::mv": 0, "aten::addmv": 1}
_KINDS = {"aten::tanh": "tanh", "aten::sin": "sin", "aten::cos": "sin", "aten::exp": "exp"}


class Counted(NamedTuple):
    step: Step
    kind: str  # product, pointwise, copy, sort, or unknown where there is no formula


def precision_of(dtype: torch.dtype) -> str:
    return "fp8" if "float8" in str(dtype) else DTYPE_NAMES.get(dtype, NO_UNIT)


def _unit(name: str, operand: torch.Tensor, has_tf32: bool) -> str:
    unit = precision_of(operand.dtype)
    switch: Any = torch.backends.cudnn.conv if "conv" in name else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return "tf32" if unit == "fp32" and has_tf32 and switch.fp32_precision == "tf32" else unit


def _attention(func: Any, args: Sequence[Any], unit: str) -> tuple[float, Kernel | None]:
    """Not torch's formula, which leaves out that a causal mask halves the work."""
    given = [*args, *(each.default_value for each in func._schema.arguments[len(args) :])]
    arguments = (Tensor((*a.shape,), "bf16") if torch.is_tensor(a) else str(a) for a in given)
    work = products.attention(Call(func._schema.name, (*arguments,)))
    shape = work.params
    if not work.experiment or unit not in ("fp16", "bf16"):
        return work.flops, None
    heads, group = shape["batch"] * shape["heads"], shape["heads"] // shape["kv_heads"]
    backward, sizes = shape["direction"] == "backward", (shape["seq"], shape["head_dim"])
    return work.flops, FusedAttention("flash", backward, heads, group, *sizes, shape["causal"])


def _product(a: torch.Tensor, b: torch.Tensor, unit: str) -> Gemm | None:
    *batch, m, k = a.shape
    layout = "nt" if b.stride(-2) == 1 else "nn"
    known = unit != NO_UNIT and a.numel() and b.numel()
    return Gemm(m, b.shape[-1], k, unit, layout, prod(batch)) if known else None


def _stream(name: str, read: Sequence[torch.Tensor], written: torch.Tensor) -> Elementwise | None:
    """Only the kinds of kernel that the calibrated model has been fitted to."""
    if name == "aten::_softmax" and written.ndim and written.numel():
        return builtin_softmax(written.numel(), written.shape[-1])
    if name not in elementwise.POINTWISE:
        return None
    plain = all(t.ndim == 0 or (t.shape == written.shape and t.is_contiguous()) for t in read)
    return Elementwise(_KINDS.get(name, "copy") if plain else "broadcast", written.numel())


def count(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, *, has_tf32: bool
) -> Counted | None:
    """None for what launches nothing."""
    name, written = func._schema.name, tensors_in(result)
    if func.is_view or torch.Tag.inplace_view in func.tags or name in _VIEWS | ALLOCATIONS:
        return None
    read = tensors_in([args, {key: value for key, value in kwargs.items() if key != "out"}])
    read = [] if name in _WRITES else read[1:] if name == "aten::copy_" else read
    label, traffic_bytes = name.removeprefix("aten::"), moved_bytes(read) + moved_bytes(written)
    if name in _GATHERS:  # only the rows that are looked up
        traffic_bytes -= max(0, moved_bytes(read[:1]) - moved_bytes(written))
    elif name in _SCATTERS:
        traffic_bytes = moved_bytes(read[1:]) + read[-1].numel() * read[0].element_size()
    if name in _WRITES | _COPIES | _GATHERS | _SCATTERS:
        return Counted(Step(label, 0, traffic_bytes), "copy")

    formula = flop_registry.get(func.overloadpacket)
    if formula or name in products.MATMULS or name in _VECTOR_PRODUCTS:
        first = products.MATMULS.get(name, _VECTOR_PRODUCTS.get(name, 0))
        unit, kernel = _unit(name, args[first], has_tf32), None
        if name in products.ATTENTIONS:
            flops, kernel = _attention(func, args, unit)
        elif name in products.MATMULS:
            flops = 2 * args[first].numel() * args[first + 1].shape[-1]
            kernel = _product(args[first], args[first + 1], unit)
        else:
            flops = formula(*args, **kwargs, out_val=result) if formula else 2 * args[first].numel()
        return Counted(Step(label, flops, traffic_bytes, unit, kernel=kernel), "product")
    per_element = name in _PER_ELEMENT or _ALSO_PER_ELEMENT.match(name)
    if written and (per_element or torch.Tag.pointwise in func.tags):
        elements = max(tensor.numel() for tensor in (*read, *written))
        step = Step(label, elements, traffic_bytes, kernel=_stream(name, read, written[0]))
        return Counted(step, "pointwise")
    return Counted(Step(label, 0, traffic_bytes), "sort" if name in _SORTS else "unknown")
