"""Running code that was written for a GPU on meta tensors, which have shapes and no data.

torch's fake tensors would say that they are on the GPU by themselves, but in a build of torch
without CUDA they raise at the first index and abort the process in autograd.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode

from perfcore.hardware.device import Device

TRITON = "it launches a Triton kernel"


class Untraceable(BaseException):
    """The function has left torch's operators. Not an `Exception`, which it might catch."""


class DeviceMode(TorchFunctionMode):
    """Tensors say that they are on `device`. Wherever they are sent, they go to `really`."""

    def __init__(self, device: Device, really: str) -> None:
        super().__init__()
        self._really = really
        self._answers = {
            torch.Tensor.device.__get__: torch.device(device.address),
            torch.Tensor.is_cuda.__get__: device.is_gpu,  # type: ignore[attr-defined]
            torch.Tensor.is_cpu.__get__: not device.is_gpu,  # type: ignore[attr-defined]
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "generator"}
        if func in self._answers:
            return self._answers[func]
        if func in (torch.Tensor.cuda, torch.Tensor.cpu):
            return args[0].to(self._really)
        if func is torch.Tensor.to:
            args = [self._really if isinstance(a, str | torch.device) else a for a in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = self._really
        return func(*args, **kwargs)


class _CpuGenerator(torch.Generator):
    """A prediction for a GPU needs none in this machine."""

    def __new__(cls, device: object = None) -> "_CpuGenerator":
        return super().__new__(cls)


class _NoTritonDriver:
    """A launch begins by asking the active driver for the current device."""

    def __getattr__(self, name: str) -> None:
        raise Untraceable(TRITON)


def fused_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    """On meta tensors torch would store the S × S scores, as no real device does."""
    aten, cuda = torch.ops.aten, torch.backends.cuda
    fused = cuda.flash_sdp_enabled() or cuda.cudnn_sdp_enabled() or cuda.mem_efficient_sdp_enabled()
    if q.ndim != 4 or not fused:
        written_out = aten.scaled_dot_product_attention.default.decompose
        return written_out(q, k, v, mask, dropout, causal, **options)
    return aten._scaled_dot_product_efficient_attention(
        q, k, v, mask, q.requires_grad, 0.0, causal
    )[0]


@contextmanager
def standing_in_for(device: Device, really: str = "meta") -> Iterator[None]:
    # No mode sees a generator being made, so its class is the one name that has to be replaced.
    generator, torch.Generator = torch.Generator, _CpuGenerator  # type: ignore[misc]
    try:
        with torch.device(really), DeviceMode(device, really):
            yield
    finally:
        torch.Generator = generator  # type: ignore[misc]


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Attention is fused as on a GPU, and a Triton launch is `Untraceable`."""
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    library.impl("scaled_dot_product_attention", fused_attention, "AutogradMeta")  # type: ignore[no-untyped-call]
    triton.runtime.driver.set_active(_NoTritonDriver())
    try:
        yield
    finally:
        triton.runtime.driver.set_active(None)  # the real one is found again when it is needed
        library._destroy()  # type: ignore[no-untyped-call]
