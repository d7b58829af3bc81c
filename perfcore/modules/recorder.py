"""The operators that a function calls, and the memory that it holds, recorded on meta tensors."""

import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from perfcore.costmodel.aten.call import Call
from perfcore.hardware.device import Device
from perfcore.modules import operators
from perfcore.modules.meta_device import (
    TRITON,
    Untraceable,
    fused_attention,
    gpu_kernels,
    standing_in_for,
)
from perfcore.modules.operators import Counted
from perfcore.modules.tensors import described, dtype_name, storage_id, tensors_in

MOST_OPERATORS = 5000
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@dataclass
class Trace:
    operators: list[Counted] = field(default_factory=list)
    outputs: list[torch.Tensor] | None = None  # None if it could not be followed to its end
    captured: list[torch.Tensor] = field(default_factory=list)  # used, and not passed in
    peak_bytes: int = 0
    blind: str = ""  # why its FLOPs cannot be counted
    fused: str = ""  # why these operators are not the kernels that will run
    autocast: str = ""  # the dtype that products will really use


class _Recorder(TorchDispatchMode):
    def __init__(self, trace: Trace, device: Device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace, self.device = trace, device
        self._live: dict[int, int] = {}
        self._stand_ins: dict[int, torch.Tensor] = {}
        self._real: list[torch.Tensor] = []  # held, so that their ids stay theirs
        self.unwritten: set[int] = set()

    def as_one_kernel(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        """For an operator that is fused on a GPU, and written out for meta tensors."""
        trace, first, peak_bytes = self._trace, len(self._trace.operators), self._trace.peak_bytes
        result = func(*args, **kwargs)
        call = Call(name, (*map(described, tensors_in([args, kwargs])),), (described(result),))
        trace.operators[first:] = [operators.counted(call, self.device)]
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

    def _note_autocast(self) -> None:
        """Without a GPU, autocast disables itself, but it still sets its dtype and its depth."""
        torch.autocast_increment_nesting()
        dtype = torch.get_autocast_dtype(self.device.kind)
        if torch.autocast_decrement_nesting() and dtype != torch.float32:
            self._trace.autocast = dtype_name(dtype)
            self._trace.fused = "autocast chooses its data types"

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self._trace
        if len(trace.operators) >= MOST_OPERATORS:
            raise Untraceable(f"it runs over {MOST_OPERATORS:,} operators")
        args, kwargs = tree_map_only(torch.Tensor, self._on_meta, (args, kwargs or {}))
        if torch.is_inference_mode_enabled() and func.has_kernel_for_dispatch_key(_COMPOSITE):
            is_sdpa = func is torch.ops.aten.scaled_dot_product_attention.default
            with self:  # in any other mode, autograd has taken `linear` and its like apart already
                return (fused_attention if is_sdpa else func.decompose)(*args, **kwargs)
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}:
                raise Untraceable("what it does depends on the data") from None
            raise
        self._allocated([args, kwargs], result)
        made = {storage_id(tensor) for tensor in tensors_in(result) if tensor.numel()}
        if func._schema.name in operators.ALLOCATIONS:
            self.unwritten |= made
        elif counted := operators.count(func, args, kwargs, result, self.device):
            self.unwritten -= made
            trace.operators.append(counted)
            self._note_autocast()
            if counted.kind == "unknown" and not trace.blind:
                trace.blind = f"there is no formula for {counted.call.name}"
            if any(f.f_code.co_name == "compile_wrapper" for f, _ in traceback.walk_stack(None)):
                trace.fused = "torch.compile chooses its kernels"
        return result


class _AboveDispatch(TorchFunctionMode):
    """The calls that never reach the dispatcher, or reach it in pieces."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr:
            raise Untraceable("it hands a tensor's address to other code")
        if func in (F.rms_norm, torch.rms_norm) and self._recorder.device.is_gpu:
            return self._recorder.as_one_kernel("aten::_fused_rms_norm", func, args, kwargs or {})
        return func(*args, **kwargs or {})


def follow(call: Callable[[], Any], device: Device, describe: Callable[[Exception], str]) -> Trace:
    """`call`'s inputs are meta tensors already."""
    trace = Trace()
    recorder = _Recorder(trace, device)
    try:
        with gpu_kernels(), standing_in_for(device), _AboveDispatch(recorder), recorder:
            trace.outputs = tensors_in(call())
    except Untraceable as error:
        trace.blind = str(error)
    except Exception as error:
        trace.blind = f"it fails on tensors without data ({describe(error)})"
        # Triton's interpreter asks no driver, and fails when it copies its arguments.
        if any("triton/runtime" in at.filename for at in traceback.extract_tb(error.__traceback__)):
            trace.blind = TRITON
    kinds = {each.kind: each.call.name for each in trace.operators}
    if "sort" in kinds and "product" not in kinds:
        trace.blind = trace.blind or f"there is no formula for {kinds['sort']}"
    if not trace.blind and any(storage_id(t) in recorder.unwritten for t in trace.outputs or ()):
        trace.blind = "its result is written outside torch's operators"
    return trace
