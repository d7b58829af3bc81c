"""CUDA C++ kernels in this folder, compiled on first use by the NVRTC that comes with torch."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from perfcore.kernels._compiles import announce
from perfcore.kernels._launch import hardware

TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}  # _formats.cuh's
_FOLDER = Path(__file__).parent


@cache
def compiled(file: str, name: str, capability: tuple[int, int]) -> Any:
    from cuda.core import Program, ProgramOptions  # it needs a CUDA build of torch beside it

    announce(f"CUDA C++ {name.partition('_kernel')[0].replace('_', ' ')} kernel")
    arch = f"sm_{capability[0]}{capability[1]}"
    options = ProgramOptions(std="c++17", arch=arch, ftz=True, include_path=str(_FOLDER))
    source = (_FOLDER / file).read_text("utf-8")
    return Program(source, "c++", options).compile("cubin", name_expressions=(name,))


def launch(file: str, name: str, blocks: int, threads: int, *arguments: torch.Tensor | int) -> None:
    """On torch's current stream. Tensors arrive as pointers, and numbers as `long long`."""
    from cuda import core

    first = next(each for each in arguments if isinstance(each, torch.Tensor))
    core.Device(first.device.index).set_current()  # a new thread has no current context
    core.launch(
        core.Stream.from_handle(torch.cuda.current_stream().cuda_stream),
        core.LaunchConfig(grid=blocks, block=threads),
        compiled(file, name, hardware(first)[1]).get_kernel(name),
        *(ctypes.c_int64(a) if isinstance(a, int) else a.data_ptr() for a in arguments),
    )
