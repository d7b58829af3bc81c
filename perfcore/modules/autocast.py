"""Autocast for meta tensors. torch's own casts only those that really are on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch

from perfcore.hardware.device import Device
from perfcore.modules.tensors import tensors_in

# The policies of ATen's autocast_mode.h. Any other operator that torch registers runs in fp32.
_LOWER = (
    *("conv", "_convolution", "cudnn_convolution", "mkldnn_rnn", "prelu", "linear", "matmul"),
    *("mm", "bmm", "mv", "addmm", "addmv", "addr", "addbmm", "baddbmm", "einsum", "chain_matmul"),
    *("linalg_multi_dot", "linalg_vecdot", "_thnn_fused", "lstm_cell", "gru_cell", "rnn_"),
    *("scaled_dot_product", "_scaled_dot_product", "_native_multi_head_attention"),
)
_WIDEST = (
    *("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler"),
    *("index_put", "tensordot", "scatter_add", "cat", "stack", "index_copy"),
)
_FP32_RESULT = (
    *("prod", "softmax", "log_softmax", "cumprod", "cumsum", "sum"),
    *("linalg_vector_norm", "linalg_matrix_norm"),
)


def _is_cast(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


class _Autocast:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self.key = getattr(torch._C.DispatchKey, f"Autocast{kind.upper()}")
        self.weights: dict[torch.Tensor, torch.Tensor] = {}  # cast once in each region

    def _cast(self, value: Any, dtype: torch.dtype) -> Any:
        if isinstance(value, list | tuple):
            return [self._cast(each, dtype) for each in value]
        if not _is_cast(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf
        if not (is_weight and torch.is_autocast_cache_enabled()):
            return value.to(dtype)
        if value not in self.weights:
            self.weights[value] = value.to(dtype)
        return self.weights[value]

    def run(self, operator: Any, *args: Any, **kwargs: Any) -> Any:
        name, dtype = operator.overloadpacket.__name__, torch.float32
        with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(self.key)):
            if name in _FP32_RESULT:
                given = any(isinstance(each, torch.dtype) for each in (*args, *kwargs.values()))
                wide = {"dtype": dtype} if _is_cast(args[0]) and not given else {}
                return operator(*args, **kwargs | wide)
            if name.startswith(_LOWER):
                dtype = torch.get_autocast_dtype(self._kind)
            elif name in _WIDEST:
                dtypes = [tensor.dtype for tensor in tensors_in(args) if _is_cast(tensor)]
                dtype = reduce(torch.promote_types, dtypes or [dtype])
            return operator(*self._cast(args, dtype), **kwargs)


@contextmanager
def without_a_gpu() -> Iterator[None]:
    """A `torch.autocast` that is made where there is no GPU would disable itself."""
    with (
        patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        patch.object(torch.cuda, "is_bf16_supported", lambda *_, **__: True),
    ):
        yield


@contextmanager
def autocasting(device: Device) -> Iterator[None]:
    """`torch.autocast` for this kind of device then works as it does there."""
    autocast = _Autocast(device.kind)
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "torchvision")}
    try:
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(autocast.key.name):
            space, _, full_name = name.partition("::")
            if space in libraries:
                packet, _, overload = full_name.partition(".")
                operator = attrgetter(f"{space}.{packet}.{overload or 'default'}")(torch.ops)
                libraries[space].impl(operator, partial(autocast.run, operator), autocast.key.name)
        with (
            without_a_gpu(),
            patch.object(torch, "clear_autocast_cache", autocast.weights.clear),
            torch._C._IncludeDispatchKeyGuard(autocast.key),
        ):
            yield
    finally:
        for library in libraries.values():
            library._destroy()
