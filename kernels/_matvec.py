"""One token's linear layer, y = W x, on Hopper, with the steps around it in the same kernel.

It does two FLOPs with each weight, so its time is the time to read W, and tensor cores are of no
use. Each program keeps all of x in registers, and streams an equal share of W's rows through shared
memory. As it has all of x, it can take the residual sum and the RMSNorm for itself. As it has whole
rows, no sum is shared, and it can apply SwiGLU to its results.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from perfcore.kernels._dependent_launch import dependent_launch, wait_for_inputs
from perfcore.kernels._launch import hardware, launching
from perfcore.kernels.splits import MATVEC_BUFFERS, matvec_block


class AddNorm(NamedTuple):
    """The input is RMSNorm(x + branch) · gain. The sum goes to `total`, as others still read x."""

    branch: torch.Tensor | None
    total: torch.Tensor
    gain: torch.Tensor
    eps: float


@triton.jit(do_not_specialize=["n"])
def _matvec_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    branch_ptr: tl.tensor,
    total_ptr: tl.tensor,
    gain_ptr: tl.tensor,
    eps: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    GATED: tl.constexpr,  # output i has its gate in row i, and its up projection in row n + i
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    OUTPUTS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N  # of a block
    program = tl.program_id(0).to(tl.int64)
    begin = (program * n // tl.num_programs(0)).to(tl.int32)
    end = ((program + 1) * n // tl.num_programs(0)).to(tl.int32)
    at, cols = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)[None, :]
    x = tl.full((1, BLOCK_K), 1.0, tl.float32)
    if gain_ptr is not None:
        x = tl.load(gain_ptr + cols, cols < k, other=0.0).to(tl.float32)

    for first in tl.range(begin, end, OUTPUTS, num_stages=STAGES):
        rows, real = first + at % OUTPUTS + at // OUTPUTS * n, first + at % OUTPUTS < end
        offsets = rows.to(tl.int64)[:, None] * k + cols
        weights = tl.load(weight_ptr + offsets, real[:, None] & (cols < k), other=0.0)
        # Triton starts the first blocks' loads before the loop. So, with the wait inside it, they
        # are on their way while the kernel that makes x is still running.
        if first == begin:
            wait_for_inputs(DEPENDENT)
            given = tl.load(x_ptr + cols, cols < k, other=0.0).to(tl.float32)
            if branch_ptr is not None:
                given += tl.load(branch_ptr + cols, cols < k, other=0.0).to(tl.float32)
            if gain_ptr is not None:
                total = given.to(total_ptr.dtype.element_ty)
                tl.store(total_ptr + cols, total, (cols < k) & (program == 0))
                given *= tl.rsqrt(tl.sum(given * given) / k + eps)
            x *= given
        bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + rows, real, other=0.0)
        y = tl.sum(weights.to(tl.float32) * x, axis=1) + bias
        if GATED:
            gate, up = y.reshape(2, OUTPUTS).T.split()
            y = gate * tl.sigmoid(gate) * up
        outputs = first + tl.arange(0, OUTPUTS)
        tl.store(y_ptr + outputs, y.to(y_ptr.dtype.element_ty), outputs < end)


def matvec(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    norm: AddNorm | None = None,
    *,
    gated: bool = False,
) -> torch.Tensor:
    """`F.linear` of one token, and then SwiGLU if `gated`, on contiguous tensors.

    It is a dependent launch, so the kernels just before it must write neither weight nor gain.
    """
    with launching("matvec", x, weight):
        n, k = len(weight) // (1 + gated), weight.shape[1]
        y, block = x.new_empty(1, n), matvec_block(k, x.element_size(), gated)
        _matvec_kernel[(min(n, block.programs_per_sm * hardware(x)[0]),)](
            *(x, weight, bias, y, *(norm or (None, None, None, 0.0)), n, k),
            *(gated, block.rows, block.columns, MATVEC_BUFFERS + 1),
            **dependent_launch(True),
            num_warps=16 // block.programs_per_sm,
            enable_fp_fusion=True,
        )
        return y
