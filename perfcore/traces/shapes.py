"""An operator's recorded arguments, from the JSON text that the reader kept."""

import json
from itertools import chain, repeat
from typing import Any

from perfcore import units
from perfcore.costmodel.aten.call import UNKNOWN_DTYPE, Argument, Call, Tensor
from perfcore.traces.model import NONE, Trace

_DTYPES = {
    "float": "fp32",
    "double": "fp64",
    "c10::Half": "fp16",
    "c10::BFloat16": "bf16",
    "c10::complex<float>": "complex64",
    "bool": "bool",
    **dict.fromkeys(("long", "long int", "long long", "__int64"), "int64"),
    "int": "int32",
    **dict.fromkeys(("short", "short int"), "int16"),
    **dict.fromkeys(("signed char", "unsigned char"), "int8"),
}
_MOST_DIMENSIONS = 16
_LONGEST_LABEL = 160


def _items(text: bytes) -> list[Any]:
    try:
        items = json.loads(text.decode(errors="replace"))
    except (ValueError, RecursionError):
        return []
    return items if isinstance(items, list) else []


def _sizes(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, list) or len(value) > _MOST_DIMENSIONS:
        return None
    return tuple(value) if all(type(size) is int and 0 <= size < 2**48 for size in value) else None


def _dtype(name: Any) -> str | None:
    return "fp8" if str(name).startswith("c10::Float8") else _DTYPES.get(str(name))


def _argument(dims: Any, kind: Any, strides: Any, value: Any) -> Argument:
    if (dtype := _dtype(kind)) and (sizes := _sizes(dims)) is not None:
        steps = _sizes(strides)
        return Tensor(sizes, dtype, steps if steps and len(steps) == len(sizes) else None)
    if kind == "TensorList" and isinstance(dims, list):
        each = chain(strides if isinstance(strides, list) else (), repeat(None))
        parts = zip(map(_sizes, dims), map(_sizes, each), strict=False)
        return [Tensor(sizes, UNKNOWN_DTYPE, own) for sizes, own in parts if sizes is not None]
    return value if isinstance(value, str) and value else None


def call_of(trace: Trace, name: int, shape: int, detail: int = NONE) -> Call:
    dims, kinds = map(_items, trace.shapes[shape])
    strides, values = map(_items, trace.details[detail]) if detail != NONE else ([], [])
    padded = (chain(items, repeat(None)) for items in (kinds, strides, values))
    return Call(trace.names[name], tuple(map(_argument, dims, *padded)))


def shape_label(trace: Trace, shape: int) -> str:
    """Such as `bf16[4096, 2048], bf16[2048, 512]`. Scalars are left out."""
    if shape == NONE:
        return ""
    dims, kinds = map(_items, trace.shapes[shape])
    parts = [
        f"{_dtype(kind) or ''}{json.dumps(sizes)}"
        for sizes, kind in zip(dims, chain(kinds, repeat(None)), strict=False)
        if sizes or _dtype(kind)
    ]
    return units.clipped(", ".join(parts), _LONGEST_LABEL)
