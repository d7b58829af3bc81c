"""The second launch of split-K: y = Σ partial[part], added in fp32 and in order.

Atomic adds would save the launch, but their order changes from run to run, and so would the
result. Counters that elect the last program to do the sum have to start at zero, which takes a
launch too, or state that streams and CUDA graphs would share. Here each call owns its partial sums.

On Hopper this kernel is a programmatic dependent launch: it starts while the product still runs,
and waits on the GPU, which hides most of its launch.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from perfcore.kernels._launch import hardware

_MOST_LOADS = 4096  # of one program: 32 for each thread


@triton.jit(do_not_specialize=["split"])
def _split_sum_kernel(
    partial_ptr: tl.tensor,
    y_ptr: tl.tensor,
    size: tl.tensor,
    split: tl.tensor,
    STARTS_EARLY: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    if STARTS_EARLY:
        gdc_wait()  # until the product has ended and its stores are visible
    y = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(PARTS):  # unrolled, so that the loads are in flight together
        y += tl.load(partial_ptr + at, mask=(at < size) & (part < split), other=0.0)
        partial_ptr += size
    tl.store(y_ptr + at, y.to(y_ptr.dtype.element_ty), mask=at < size)


def starts_early(y: torch.Tensor) -> bool:
    """Whether the sum into y can be launched while the product runs."""
    return not triton.knobs.runtime.interpret and hardware(y)[1] >= (9, 0)


def partial_sums(y: torch.Tensor, split: int) -> torch.Tensor:
    """Where the product's programs store: y itself, unless k is split."""
    return y.new_empty(split, *y.shape, dtype=torch.float32) if split > 1 else y


def add_up(partial: torch.Tensor, y: torch.Tensor) -> None:
    if partial is not y:
        parts = max(4, triton.next_power_of_2(len(partial)))  # three compilations at most
        block = _MOST_LOADS // parts
        _split_sum_kernel[(triton.cdiv(y.numel(), block),)](
            *(partial, y, y.numel(), len(partial), starts_early(y), parts, block),
            launch_pdl=starts_early(y),
        )
