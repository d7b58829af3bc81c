"""The CUDA C++ GeLU in gelu.cu, compiled on first use by the NVRTC that comes with torch."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import torch

from perfcore.kernels._compiles import announce
from perfcore.kernels._launch import aligned, hardware, launching

_TYPES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
_THREADS = 128
_BYTES_PER_THREAD = 16


@cache
def _compiled(name: str, capability: tuple[int, int]) -> Any:
    from cuda.core import Program, ProgramOptions  # it needs a CUDA build of torch beside it

    announce("CUDA C++ GeLU")
    source = Path(__file__).with_name("gelu.cu").read_text("utf-8")
    options = ProgramOptions(std="c++17", arch=f"sm_{capability[0]}{capability[1]}", ftz=True)
    return Program(source, "c++", options).compile("cubin", name_expressions=(name,))


def gelu_cuda(x: torch.Tensor) -> torch.Tensor:
    """`F.gelu(x, approximate="tanh")` for fp32, fp16 or bf16 of any shape."""
    if not x.is_cuda:
        raise ValueError(f"gelu_cuda needs a CUDA tensor, got {x.device}")
    with launching("gelu_cuda", x):
        from cuda.core import Device, LaunchConfig, Stream, launch

        x = aligned(x)
        y = torch.empty_like(x)
        if x.numel():
            name = f"gelu_kernel<{_TYPES[x.dtype]}>"
            Device(x.device.index).set_current()  # a new thread has no current context
            launch(
                Stream.from_handle(torch.cuda.current_stream().cuda_stream),
                LaunchConfig(grid=-(-x.nbytes // (_THREADS * _BYTES_PER_THREAD)), block=_THREADS),
                _compiled(name, hardware(x)[1]).get_kernel(name),
                *(x.data_ptr(), y.data_ptr(), ctypes.c_int64(x.numel())),
            )
        return y
