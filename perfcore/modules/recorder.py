"""The operators that code calls, and the memory that it holds, recorded on meta tensors."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from perfcore.costmodel.aten.call import Call, Tensor, Work
from perfcore.costmodel.steps.operations import Allocation, Operation, Recording, known_work
from perfcore.hardware.device import Device
from perfcore.modules import cuda_paths, operators, shapes
from perfcore.modules.autocast import autocasting
from perfcore.modules.constants import Constants
from perfcore.modules.layers import LayerTracker
from perfcore.modules.meta_device import SPARSE, Untraceable, standing_in_for
from perfcore.modules.tensors import described, storage_id, tensors_in

TRITON = "it launches a Triton kernel"
ON_DATA = "what it does depends on the data"
_OURS = tuple(str(Path(each).parent) for each in (torch.__file__, triton.__file__, __file__))
_PUSH_HOOKS: Any = torch._C._autograd._push_saved_tensors_default_hooks
_FOREVER = sys.maxsize
_INTO_ZEROS = {
    torch.ops.aten.scatter.src: torch.ops.aten.scatter_.src,
    torch.ops.aten.scatter_add.default: torch.ops.aten.scatter_add_.default,
    torch.ops.aten.index_add.default: torch.ops.aten.index_add_.default,
    torch.ops.aten.index_put.default: torch.ops.aten.index_put_.default,
}


def _frames() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        yield frame


def calling_line() -> str:
    """The innermost line outside torch."""
    frame = next(each for each in _frames() if not each.f_code.co_filename.startswith(_OURS))
    return f"{Path(frame.f_code.co_filename).name} line {frame.f_lineno}"


class _NoAddresses(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise Untraceable("it hands a tensor's address to other code")
        return func(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    """`on_gap` hears of what cannot be followed. If it returns, the code goes on by a guess."""

    def __init__(self, device: Device, on_gap: Callable[[str], None], most_operations: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device, self._on_gap, self._most = device, on_gap, most_operations
        self._composites = cuda_paths.composites(device)
        self.layers, self.constants = LayerTracker(), Constants()
        self.phase: str | None = None  # nothing is recorded without one
        self.operations: list[Operation] = []
        self.captured: list[torch.Tensor] = []  # stand-ins for the real tensors that it met
        self.unwritten: set[int] = set()
        self._allocations: dict[int, Allocation] = {}
        self._identities: dict[int, int] = {}  # of the storages that are alive, by their ids
        self._used: set[int] = set()
        self._serials = count()
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # with the real one
        self._compiled_nodes: set[int] = set()
        self._python: Counter[str] = Counter()  # what it has done since the last operation
        self._waits_at, self._on_host = "", False

    @contextmanager
    def following(self, *, by_default: bool) -> Iterator[None]:
        """Unless tensors are on the device `by_default`, work on real ones is the host's."""

        def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
            return lambda *args, **kwargs: self._on_gap(TRITON)

        def counted(hook: Callable[[Any], Any], saved: Any) -> Any:
            self._python["hooks"] += 1
            return hook(saved)

        def push(*hooks: Callable[[Any], Any]) -> None:
            self._python["checkpoints"] += 1
            _PUSH_HOOKS(*(partial(counted, hook) for hook in hooks))

        self._on_host = not by_default
        with (
            patch.object(torch._C._autograd, _PUSH_HOOKS.__name__, push),
            patch.object(triton.runtime.KernelInterface, "__getitem__", launcher),
            autocasting(self._device),
            cuda_paths.cuda_paths(self._device),
            torch.compiler.set_stance("force_eager"),
            standing_in_for(self._device, by_default=by_default),
            _NoAddresses(),
            self,
        ):
            yield

    def recording(self) -> Recording:
        """What is still alive counts as left behind by the step."""
        allocations = {
            identity: each
            for identity, each in self._allocations.items()
            if each.first >= 0 or identity in self._used  # and not left over from building
        }
        return Recording((*self.operations,), allocations, waits_at=self._waits_at)

    def hold(self, tensors: list[torch.Tensor], kind: str, *, from_start: bool = True) -> None:
        for tensor in (tensor for tensor in tensors if tensor.is_meta):
            self._used.add(identity := self._identity(tensor))
            allocation = self._allocations[identity]._replace(kind=kind)
            self._allocations[identity] = (
                allocation._replace(first=-1) if from_start else allocation
            )

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """A real tensor's. Views of one storage stay so."""
        if tensor.is_meta:
            return tensor
        if (storage := storage_id(tensor)) not in self._stand_ins:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.captured.append(torch.empty(size, dtype=tensor.dtype, device="meta"))
            self._stand_ins[storage] = self.captured[-1], tensor
        whole = self._stand_ins[storage][0]
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def _identity(self, tensor: torch.Tensor, first: int = -1) -> int:
        if (key := storage_id(tensor)) not in self._identities:
            self._identities[key] = next(self._serials)
            size_bytes = tensor.untyped_storage().nbytes() if tensor.is_meta else 0
            self._allocations[self._identities[key]] = Allocation(size_bytes, first, _FOREVER)
            weakref.finalize(tensor.untyped_storage(), self._freed, key)
        return self._identities[key]

    def _freed(self, key: int) -> None:
        allocation = self._allocations.pop(identity := self._identities.pop(key))
        if self.phase:
            self._allocations[identity] = allocation._replace(last=len(self.operations) - 1)

    def _describe(self, tensor: torch.Tensor) -> Tensor:
        self._used.add(identity := self._identity(tensor))
        return described(tensor, identity)

    def _is_compiled(self) -> bool:
        if (node := torch._C._current_autograd_node()) is not None:
            return node._sequence_nr() in self._compiled_nodes
        if compiled := any(frame.f_code.co_name == "compile_wrapper" for frame in _frames()):
            self._compiled_nodes.add(torch.autograd._get_sequence_nr() - 1)
        return compiled

    def _are_new_zeros(self, tensor: torch.Tensor) -> bool:
        """Autograd scatters a gradient into new zeros in place, though not under a mode."""
        if torch._C._current_autograd_node() is None or torch.is_grad_enabled():
            return False
        zeros = (each.call for each in self.operations[-1:] if each.name.endswith("zeros"))
        return any(call.results == (self._describe(tensor),) for call in zeros)

    def _record(self, call: Call, work: Work | None, *, waits: bool = False) -> None:
        if self.phase is None:
            return
        if len(self.operations) >= self._most:
            raise Untraceable(f"it runs over {self._most:,} operators")
        if waits:
            self._waits_at = self._waits_at or calling_line()
        place = (self.layers.current, self.phase, self._is_compiled(), operators.allows_tf32(work))
        host: dict[str, Any] = {**self._python, "modules": self.layers.calls, "waits": waits}
        self.operations.append(Operation(call, work, *place, **host))
        self._python.clear()
        self.layers.calls = 0

    def _read(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A call that brings values to the host, which waits for them."""
        tensors = tensors_in(args)
        is_known, guessed = self.constants.knows(tensors), self.constants.is_guess(tensors)
        if guessed or not is_known:
            self._on_gap(ON_DATA)
        result = (self.constants.compute if is_known else _guess)(func, args, kwargs)
        if torch.is_tensor(result) and func is not torch.ops.aten._to_copy.default:
            value, result = result, torch.empty_like(result, device="meta")
            self._identity(result, len(self.operations))
            if not value.is_meta:
                self.constants.keep(result, value, guessed=guessed)
        call = operators.call_of(func, args, kwargs, result, self._describe)
        read_bytes = sum(each.stored_bytes for each in call.inputs())
        work = known_work(call) if call.name == operators.NMS else None
        self._record(call, work or Work("pointwise", 0, read_bytes, only_moves=True), waits=True)
        return result

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, traits = kwargs or {}, operators.traits(func)
        tensors, target = tensors_in([args, kwargs]), str(kwargs.get("device"))
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise Untraceable(SPARSE)
        real = [tensor for tensor in tensors if not tensor.is_meta]
        if len(real) == len(tensors) and target != "meta":
            is_literal = not tensors or func is torch.ops.aten.lift_fresh.default
            if self._on_host or is_literal:
                return func(*args, **kwargs)
        if (parts := cuda_paths.written_out(func, args)) or traits.is_composite:
            with self:  # outside inference mode, autograd has taken `linear` and its like apart
                return (parts or self._composites.get(func, func.decompose))(*args, **kwargs)
        is_upload = bool(real) and func is torch.ops.aten._to_copy.default and target == "meta"
        given = args, kwargs
        if real and not is_upload:
            args, kwargs = tree_map_only(
                torch.Tensor, lambda t: self.stand_in(t) if t.ndim else t, given
            )
        if func is torch.ops.aten.add.Tensor and _sums_gradients(*args):
            func = torch.ops.aten.add_.Tensor
        if func in _INTO_ZEROS and self._are_new_zeros(args[0]):
            func = _INTO_ZEROS[func]
        if traits.is_view:
            self._python["views"] += 1
            return func(*args, **kwargs)
        if tensors and target == "cpu":
            return self._read(func, args, kwargs)
        try:
            result = shapes.result_of(func, args, kwargs)
        except RuntimeError:
            if not traits.reads_data:
                raise
            return self._read(func, *given)
        results = tensors_in(result)
        for tensor in tensors_in([args, kwargs]):
            self._identity(tensor)
        for tensor in results:
            self._identity(tensor, len(self.operations) if self.phase else -1)
        made = {storage_id(tensor) for tensor in results if tensor.numel()}
        if traits.allocates_only:
            self.unwritten |= made
            return result
        self.unwritten -= made
        # Random numbers drawn while the model is built stand for weights and data.
        is_data = (
            traits.is_random and not self.phase and any(t.is_floating_point() for t in results)
        )
        if results and not is_data and self.constants.knows(tensors):
            self.constants.propagate(func, *given, results)
        else:
            self.constants.forget(tensors_in([results, args[:1] if traits.written else ()]))
            self.constants.guess(func, args, results)
        if self.phase:
            call = operators.call_of(func, args, kwargs, result, self._describe)
            work = operators.work_of(call, func, args, kwargs, result)
            waits = is_upload and not kwargs.get("non_blocking")
            self._record(call, work, waits=waits or cuda_paths.waits(call))
        return result


def _sums_gradients(a: Any, b: Any) -> bool:
    """Autograd sums a tensor's gradients in place, though not under a mode such as ours."""
    in_backward = torch._C._current_autograd_node() is not None and not torch.is_grad_enabled()
    is_alike = in_backward and torch.is_tensor(b) and (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_alike and a.untyped_storage().nbytes() == a.nbytes


def _guess(func: Any, args: Any, kwargs: Any) -> Any:
    """A value is taken as 0, and a mask as selecting everything."""
    if func is torch.ops.aten._to_copy.default:
        return torch.zeros((), dtype=args[0].dtype, device="cpu").expand(args[0].shape)
    if torch.Tag.data_dependent_output in func.tags:
        is_item = func is torch.ops.aten._local_scalar_dense.default
        return torch.zeros((), dtype=args[0].dtype, device="cpu").item() if is_item else False
    if func.name() == operators.NMS:
        return args[0].new_empty(len(args[0]), dtype=torch.int64)
    try:
        with fx_config.patch(meta_nonzero_assume_all_nonzero=True):  # type: ignore[attr-defined]
            return func(*args, **kwargs)
    except RuntimeError:
        raise Untraceable(ON_DATA) from None
