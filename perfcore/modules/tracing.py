"""Following a function on meta tensors, which have shapes and no data."""

import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from triton.runtime.jit import KernelInterface

from perfcore.costmodel.roofline import Step
from perfcore.hardware.device import Device
from perfcore.modules import operators
from perfcore.modules.operators import Counted
from perfcore.modules.tensors import moved_bytes, storage_id, tensors_in

MOST_OPERATORS = 5000
TRITON = "it launches a Triton kernel"
_ATTENTION = F.scaled_dot_product_attention


class Lost(BaseException):
    """The function has left torch's operators. Not an `Exception`, which it might catch."""


@dataclass
class Trace:
    operators: list[Counted] = field(default_factory=list)
    outputs: list[torch.Tensor] | None = None  # None if it could not be followed to its end
    captured: list[torch.Tensor] = field(default_factory=list)  # used, and not passed in
    peak_bytes: int = 0
    blind: str = ""  # why its FLOPs cannot be counted
    fused: str = ""  # why these operators are not the kernels that will run
    autocast: str = ""  # the dtype that products will really use


def _fused_attention(*args: Any, **kwargs: Any) -> Any:
    """On meta tensors torch would store the S × S scores, as no real device does."""
    names = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
    given = dict(zip(names, args, strict=False)) | kwargs
    q, k, v = (given[name] for name in names[:3])
    if q.ndim != 4:
        return _ATTENTION(*args, **kwargs)
    options = given.get("attn_mask"), q.requires_grad, 0.0, given.get("is_causal", False)
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, *options)[0]


class Pretending(TorchFunctionMode):
    """Tensors say that they are on `device`. Wherever they are sent, they go to `really`."""

    def __init__(self, device: Device, really: str) -> None:
        super().__init__()
        self._really = really
        self._answers = {
            torch.Tensor.device.__get__: torch.device(device.address),
            torch.Tensor.is_cuda.__get__: device.is_gpu,  # type: ignore[attr-defined]
            torch.Tensor.is_cpu.__get__: not device.is_gpu,  # type: ignore[attr-defined]
        }
        self.recorder: _Recorder | None = None
        self._on_gpu = device.is_gpu

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        if func in self._answers:
            return self._answers[func]
        if func is torch.Tensor.data_ptr and self.recorder:
            raise Lost("it hands a tensor's address to other code")
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0].to(self._really)
        if func is torch.Tensor.to:
            args = [self._really if isinstance(a, str | torch.device) else a for a in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self._really
        if func in (F.rms_norm, torch.rms_norm) and self.recorder and self._on_gpu:
            return self.recorder.as_one_kernel("rms_norm", func, args, kwargs)
        return (_fused_attention if func is _ATTENTION else func)(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace, device: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace, self._kind, self._has_tf32 = trace, device.kind, not device.lacks("tf32")
        self._live: dict[int, int] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._real: list[torch.Tensor] = []  # held, so that their ids stay theirs
        self.unwritten: set[int] = set()

    def as_one_kernel(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """For an operator that is fused on a GPU, and written out for meta tensors."""
        trace, first, peak_bytes = self._trace, len(self._trace.operators), self._trace.peak_bytes
        result = func(*args, **kwargs)
        flops = sum(each.step.flops for each in trace.operators[first:])
        traffic_bytes = moved_bytes(tensors_in([args, kwargs])) + result.nbytes
        trace.operators[first:] = [Counted(Step(name, flops, traffic_bytes), "pointwise")]
        trace.peak_bytes = max(peak_bytes, sum(self._live.values()))
        return result

    def _on_meta(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        if (storage := storage_id(tensor)) not in self._stand_ins:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self._stand_ins[storage] = torch.empty(size, dtype=tensor.dtype, device="meta")
            self._trace.captured.append(self._stand_ins[storage])
            self._real.append(tensor)
        whole = self._stand_ins[storage]
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _allocated(self, given: Any, result: Any) -> None:
        known = {storage_id(tensor) for tensor in tensors_in(given)}
        for tensor in tensors_in(result):
            if (storage := storage_id(tensor)) not in known and storage not in self._live:
                self._live[storage] = tensor.untyped_storage().nbytes()
                weakref.finalize(tensor.untyped_storage(), self._live.pop, storage)
        self._trace.peak_bytes = max(self._trace.peak_bytes, sum(self._live.values()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self._trace
        if len(trace.operators) >= MOST_OPERATORS:
            raise Lost(f"it runs over {MOST_OPERATORS:,} operators")
        args, kwargs = tree_map_only(torch.Tensor, self._on_meta, (args, kwargs or {}))
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
                raise Lost("what it does depends on the data") from None
            raise
        self._allocated([args, kwargs], result)
        made = {storage_id(tensor) for tensor in tensors_in(result) if tensor.numel()}
        if func._schema.name in operators.ALLOCATIONS:
            self.unwritten |= made
        elif counted := operators.count(func, args, kwargs, result, has_tf32=self._has_tf32):
            self.unwritten -= made
            trace.operators.append(counted)
            if counted.kind == "unknown" and not trace.blind:
                trace.blind = f"there is no formula for {counted.step.name}"
            if any(f.f_code.co_name == "compile_wrapper" for f, _ in traceback.walk_stack(None)):
                trace.fused = "torch.compile chooses its kernels"
        return result


class _CpuGenerator(torch.Generator):
    """A prediction for a GPU needs none in this machine."""

    def __new__(cls, device: object = None) -> "_CpuGenerator":
        return super().__new__(cls)


def _launch(kernel: object, grid: object) -> None:
    raise Lost(TRITON)


@contextmanager
def pretending(device: Device, really: str = "meta") -> Iterator[Pretending]:
    with (
        mock.patch.object(torch, "Generator", _CpuGenerator),
        torch.device(really),
        Pretending(device, really) as mode,
    ):
        yield mode


def follow(call: Callable[[], Any], device: Device, describe: Callable[[Exception], str]) -> Trace:
    """`call`'s inputs are meta tensors already."""
    trace = Trace()
    recorder, enter = _Recorder(trace, device), torch.autocast.__enter__

    def note_autocast(context: Any) -> Any:
        if context.device == device.kind and context.fast_dtype != torch.float32:
            trace.autocast = operators.precision_of(context.fast_dtype)
            trace.fused = "autocast chooses its data types"
        return enter(context)  # type: ignore[no-untyped-call]

    try:
        with (
            mock.patch.object(KernelInterface, "__getitem__", _launch),
            mock.patch.object(F, "scaled_dot_product_attention", _fused_attention),
            mock.patch.object(torch.autocast, "__enter__", note_autocast),
            pretending(device) as mode,
            recorder,
        ):
            mode.recorder = recorder
            trace.outputs = tensors_in(call())
    except Lost as lost:
        trace.blind = str(lost)
    except Exception as error:
        trace.blind = f"it fails on tensors without data ({describe(error)})"
    kinds = {each.kind: each.step.name for each in trace.operators}
    if "sort" in kinds and "product" not in kinds:
        trace.blind = trace.blind or f"there is no formula for {kinds['sort']}"
    if not trace.blind and any(storage_id(t) in recorder.unwritten for t in trace.outputs or ()):
        trace.blind = "its result is written outside torch's operators"
    return trace
