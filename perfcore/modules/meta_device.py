"""Running code that was written for a GPU on meta tensors, which have shapes and no data.

torch's fake tensors would say that they are on the GPU by themselves, but in a build of torch
without CUDA they raise at the first index and abort the process in autograd.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._device import _device_constructors

from perfcore.hardware.device import Device

SPARSE = "it has a sparse tensor"
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class Untraceable(BaseException):
    """The function has left torch's operators. Not an `Exception`, which it might catch."""


def _is_literal(index: object) -> bool:
    return isinstance(index, list) and bool(index) and all(isinstance(i, int) for i in index)


class DeviceMode(TorchFunctionMode):
    """Tensors say that they are on `device`. Wherever they are sent, they go to `really`.

    Unless `by_default`, those made without a device, or for the CPU, stay on the host, and say so.
    """

    def __init__(self, device: Device, really: str, by_default: bool) -> None:
        super().__init__()
        self._really, self._by_default = really, by_default
        self._answers = {
            torch.Tensor.device.__get__: torch.device(device.address),
            torch.Tensor.get_device: device.index if device.is_gpu else -1,
            torch.Tensor.is_cuda.__get__: device.is_gpu,  # type: ignore[attr-defined]
            torch.Tensor.is_cpu.__get__: not device.is_gpu,  # type: ignore[attr-defined]
        }

    def _placed(self, device: Any) -> Any:
        is_host = not self._by_default and str(device) == "cpu"
        return device if is_host else self._really

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._answers and (self._by_default or args[0].is_meta):
            return self._answers[func]
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0].to(self._placed(func.__name__))
        if func in _INDEXING:  # as below, a list's values would be lost
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(_is_literal, index)):
                index = (*(torch.tensor(i, device="cpu") if _is_literal(i) else i for i in index),)
                args = [args[0], index, *args[2:]]
        if func is torch.Tensor.new_tensor and not torch.is_tensor(args[1]):
            return torch.tensor(args[1], dtype=kwargs.get("dtype", args[0].dtype)).to(
                args[0].device
            )
        if func is torch.Tensor.numpy:
            args = [args[0].detach().cpu()]
        if func is torch.Tensor.to:
            args = [self._placed(a) if isinstance(a, str | torch.device) else a for a in args]
        if kwargs.get("device") is not None or (
            self._by_default and func in _device_constructors()
        ):
            kwargs["device"] = target = self._placed(kwargs.get("device"))
            if func in _FROM_DATA and args and not torch.is_tensor(args[0]):
                # torch would drop the values before any mode saw them.
                return func(*args, **kwargs | {"device": "cpu"}).to(target)
        return func(*args, **kwargs)


class _CpuGenerator(torch.Generator):
    """A prediction for a GPU needs none in this machine."""

    def __new__(cls, device: object = None) -> "_CpuGenerator":
        return super().__new__(cls)


@contextmanager
def standing_in_for(
    device: Device, really: str = "meta", *, by_default: bool = True
) -> Iterator[None]:
    mode, run_backward = DeviceMode(device, really, by_default), torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def backward_in_mode(*args: Any, **kwargs: Any) -> Any:
        """A mode is off inside a call that it handles, and a backward pass runs Python too."""
        with mode, torch.autograd.set_multithreading_enabled(False):
            return run_backward(*args, **kwargs)

    with (
        patch.object(torch, "Generator", _CpuGenerator),  # no mode sees one being made
        # It compares devices, which it asks for once inside a call and once outside.
        patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=lambda tensor: None),
        # Once CUDA has started, it would save the real GPU's random state.
        patch.object(checkpoint, "get_device_states", lambda *_: ([], [])),
        patch.object(torch.autograd, "_engine_run_backward", backward_in_mode),
        mode,
    ):
        yield
