"""Catching the launches of Triton and CUDA C++ kernels, and compiling them for a named card.

The real launchers run, so the grid, the tile and the specialisation are those of that card.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.backends.compiler import GPUTarget
from triton.runtime import Autotuner, KernelInterface

from perfcore.analysis.code.listing import CUDA, TRITON, Kernel
from perfcore.costmodel.occupancy import WARP_THREADS
from perfcore.hardware.device import Device
from perfcore.kernels import _nvrtc
from perfcore.measure.code import binaries

TUNED = "{} times {} configurations on the card and keeps the fastest. This is the first."

_RUN, _TUNE, _INDEX = triton.JITFunction.run, Autotuner.run, KernelInterface.__getitem__


class _Addresses(TorchFunctionMode):
    """A kernel is specialised on its pointers' alignment, and every allocation is aligned."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            return args[0].storage_offset() * args[0].element_size()
        return func(*args, **kwargs or {})


def compile_for(device: Device) -> None:
    """Triton keeps binaries by device number, so each architecture gets one of its own."""
    arch = 10 * device.capability[0] + device.capability[1]
    driver = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, WARP_THREADS),
        get_active_torch_device=lambda: torch.device(device.address),
        get_benchmarker=lambda: None,
    )
    triton.runtime.driver.set_active(driver)


@cache
def cuda_facts(file: str, name: str, capability: tuple[int, int]) -> dict[str, Any]:
    from cuda import core
    from cuda.bindings import nvrtc

    programs, make = [], core.Program

    def kept(*arguments: Any) -> Any:
        programs.append(make(*arguments))
        return programs[-1]

    with patch.object(core, "Program", kept):
        cubin = _nvrtc.compiled.__wrapped__(file, name, capability)
    ptx = b" " * nvrtc.nvrtcGetPTXSize(programs[0].handle)[1]
    nvrtc.nvrtcGetPTX(programs[0].handle, ptx)
    symbol = cubin.symbol_mapping[name].decode()
    whole = ptx.decode()  # of all the file's kernels
    head = whole[: whole.index("\n", whole.index(".address_size"))]
    text = "\n".join([head, *re.findall(rf"^[. \w]*entry {symbol}\(.*?^}}", whole, re.M | re.S)])
    return binaries.facts(symbol, text, bytes(cubin.code), capability)


@contextmanager
def catching(
    device: Device,
    on_source: Callable[[Any], None] = lambda source: None,
    on_launch: Callable[[Kernel], None] = lambda kernel: None,
    *,
    addresses: bool = True,
) -> Iterator[None]:
    """`on_source` gets a Triton function or a .cu file's name, even if that does not compile."""
    notes: list[str] = []

    def run(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        on_source(function)
        binary = _RUN(function, *args, grid=grid, warmup=True, **kwargs)
        if not warmup:
            if callable(grid):
                named = {k: v for k, v in kwargs.items() if k in function.arg_names}
                bound = function.signature.bind(*args, **named)
                bound.apply_defaults()
                grid = grid(bound.arguments)
            on_launch(binaries.of_triton(binary, grid, TRITON, " ".join(notes)))
        return binary

    def untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        configs = tuner.configs
        if len(configs) > 1:
            notes.append(TUNED.format("triton.autotune", len(configs)))
            with patch.object(
                tuner, "nargs", dict(zip(tuner.arg_names, args, strict=False)), create=True
            ):
                configs = tuner.prune_configs(kwargs)
        try:
            with patch.object(tuner, "configs", configs[:1]):
                return _TUNE(tuner, *args, **kwargs)
        finally:
            notes.clear()

    def launch(
        file: str, name: str, blocks: _nvrtc.Grid, threads: int, *_: object, **options: Any
    ) -> None:
        on_source(file)
        own = cuda_facts(file, name, device.capability)
        own = own | {"shared_bytes": own["shared_bytes"] + options.get("shared_bytes", 0)}
        on_launch(Kernel(name, CUDA, _nvrtc.xyz(blocks), threads, **own))

    with (
        patch.object(KernelInterface, "__getitem__", _INDEX),
        patch.object(triton.JITFunction, "run", run),
        patch.object(Autotuner, "run", untuned),
        patch.object(_nvrtc, "launch", launch),
        _Addresses() if addresses else nullcontext(),
    ):
        yield
