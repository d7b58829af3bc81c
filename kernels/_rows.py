"""The launcher that row-wise kernels share: one whole row in each program's registers."""

import torch
import triton

from perfcore.kernels._launch import launching

_MAX_WIDTH = 32768  # 32 warps × 32 threads × 32 registers
_MAX_ROWS = 2**31 - 1  # the longest grid


def launch_rows(
    name: str, kernel: triton.JITFunction, x: torch.Tensor, *extras: torch.Tensor | float
) -> torch.Tensor:
    """Run `kernel(x_ptr, y_ptr, *extras, width, BLOCK)`, copying x first if it is strided."""
    if x.ndim == 0 or x.shape[-1] > _MAX_WIDTH:
        raise ValueError(f"{name} needs rows of at most {_MAX_WIDTH}, got shape {tuple(x.shape)}")
    if x.numel() > _MAX_ROWS * x.shape[-1]:
        raise ValueError(f"{name} needs fewer than 2³¹ rows, got shape {tuple(x.shape)}")
    with launching(name, x, *(extra for extra in extras if isinstance(extra, torch.Tensor))):
        x = x.contiguous()
        y = torch.empty_like(x)
        if x.numel():
            width = x.shape[-1]
            block = triton.next_power_of_2(width)
            warps = min(max(block // 512, 1), 32)
            kernel[(x.numel() // width,)](
                x, y, *extras, width, block, num_warps=warps, enable_fp_fusion=True
            )
        return y
