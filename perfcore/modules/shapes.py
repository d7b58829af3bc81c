"""The results of operators on meta tensors, remembered: torch works most out in slow Python."""

from typing import Any

import torch

from perfcore.modules.cuda_paths import cuda_result
from perfcore.modules.meta_device import SPARSE, Untraceable
from perfcore.modules.operators import traits
from perfcore.modules.tensors import storage_id, tensors_in

_MOST_KEPT = 50_000
_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype] | None
_kept: dict[object, tuple[bool, list[_Layout]]] = {}  # whether it is one tensor, and their layouts


def _signature(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (*map(_signature, value),) if isinstance(value, list | tuple) else repr(value)


def result_of(func: Any, args: Any, kwargs: Any) -> Any:
    schema = func._schema
    if traits(func).written and not schema.returns and func.namespace == "aten":
        return None  # an optimizer's pass over lists of tensors
    key = (func, _signature(args), _signature((*kwargs.items(),)), torch.get_default_dtype())
    if known := _kept.get(key):
        if not known[1]:
            return args[0]
        made = [
            each and torch.empty_strided(each[0], each[1], dtype=each[2], device="meta")
            for each in known[1]
        ]
        return made[0] if known[0] else (*made,)
    result = cuda_result(func, args, kwargs)
    if len(_kept) > _MOST_KEPT:
        _kept.clear()
    results = result if isinstance(result, tuple) else (result,)
    if any(tensor.is_sparse for tensor in tensors_in(results)):
        raise Untraceable(SPARSE)
    given = {storage_id(tensor) for tensor in tensors_in([args, kwargs])}
    if args and result is args[0]:
        _kept[key] = True, []
    elif all(t is None or (torch.is_tensor(t) and storage_id(t) not in given) for t in results):
        layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in results]
        _kept[key] = results is not result, layouts
    return result
