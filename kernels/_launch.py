"""Checks that every launcher makes before it hands pointers to a kernel."""

from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

import torch
import triton

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
DTYPE_NAMES = {
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "fp8",
}


def launching(
    kernel: str, *tensors: torch.Tensor, dtypes: Collection[torch.dtype] = FLOATS
) -> AbstractContextManager[object]:
    """Refuse tensors that `kernel` cannot take; the context makes their GPU the current one."""
    first = tensors[0]
    if any(t.dtype != first.dtype or t.device != first.device for t in tensors):
        found = ", ".join(f"{t.dtype} on {t.device}" for t in tensors)
        raise ValueError(f"{kernel} needs one dtype and one device, got {found}")
    if first.dtype not in dtypes:
        raise ValueError(f"{kernel} takes {', '.join(map(str, dtypes))}, got {first.dtype}")
    if torch.is_grad_enabled() and any(t.requires_grad for t in tensors):
        raise ValueError(f"{kernel} has no backward pass: detach its inputs or use torch.no_grad()")
    if triton.knobs.runtime.interpret:
        if first.dtype not in (torch.float32, torch.float16):
            raise ValueError(f"Triton's interpreter computes {first.dtype} wrongly")
        return nullcontext()
    if not first.is_cuda:
        raise ValueError(f"{kernel} needs CUDA tensors (or TRITON_INTERPRET=1), got {first.device}")
    if (capability := hardware(first)[1]) < (8, 0):
        raise ValueError(
            f"{kernel} needs compute capability 8.0, got {capability[0]}.{capability[1]}"
        )
    return torch.cuda.device(first.device)


def hardware(tensor: torch.Tensor) -> tuple[int, tuple[int, int]]:
    """SM count and compute capability. The interpreter plays a four-SM Hopper."""
    if not tensor.is_cuda:
        return 4, (9, 0)
    properties = torch.cuda.get_device_properties(tensor.device)
    return properties.multi_processor_count, (properties.major, properties.minor)


def aligned(x: torch.Tensor) -> torch.Tensor:
    """x, contiguous and starting on a 16-byte boundary, as TMA and wide loads need."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x
