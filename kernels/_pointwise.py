"""The launcher that pointwise kernels share: one block of a flat tensor per program."""

import torch
import triton

from perfcore.kernels._launch import launching

_WARPS = 4


def launch_pointwise(
    name: str, kernel: triton.JITFunction, x: torch.Tensor, bytes_per_thread: int
) -> torch.Tensor:
    """Run `kernel(x_ptr, y_ptr, count, BLOCK)` over x, copying x first if it is strided."""
    with launching(name, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        block = _WARPS * 32 * bytes_per_thread // x.element_size()
        if x.numel():
            kernel[(triton.cdiv(x.numel(), block),)](
                x, y, x.numel(), block, num_warps=_WARPS, enable_fp_fusion=True
            )
        return y
