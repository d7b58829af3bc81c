"""The int4 linear layer on tensor cores: yᵀ = W @ xᵀ, for a few tokens or a few dozen.

An H100's memory brings each SM 23 weights a cycle, and the SM issues 128 threads' instructions in
that cycle. Converting an integer to a float runs at 16 a cycle, so this kernel converts none:

- Read as fp16 or bf16, an integer below 256 is exactly that integer times the smallest float. So
  one mask makes floats of two weights, and one multiply-add brings both into the normal range.
- The weights are the product's first operand, which the tensor cores take from registers.
- A group's scale multiplies its sums, of which there are fewer than weights.
- Programs share the sum along k, so that each SM has several, and one's waits are another's turn.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from perfcore.kernels._split_sum import add_up, partial_sums, starts_early
from perfcore.kernels.groups import GROUP
from perfcore.kernels.plans import Plan

_GROUP, _WORDS = tl.constexpr(GROUP), tl.constexpr(GROUP // 8)
# GAIN, the largest power of two, and UNIT, which is GAIN times the smallest value.
POWERS = {torch.bfloat16: (2.0**127, 2.0**-6), torch.float16: (2.0**15, 2.0**-9)}


@triton.jit
def _floats(
    pairs: tl.tensor, dtype: tl.constexpr, GAIN: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """Each half of a word, read as a float, times GAIN, less the offset of 8 units."""
    halves = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(dtype, bitcast=True)
    return halves * GAIN - 8 * UNIT


@triton.jit
def _unpack(
    words: tl.tensor, dtype: tl.constexpr, GAIN: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """(rows, 16) words as (rows, 128) weights of −8 to 7 units, with none changing threads.

    A register of the operand holds two neighbouring weights. They are the same field of two
    neighbouring words, so those first trade halves.
    """
    even, odd = words.reshape(words.shape[0], _WORDS // 2, 2).split()
    halves = tl.join((even & 0xFFFF) | (odd << 16), (even >> 16) | (odd & 0xFFFF_0000))
    pairs = tl.join(halves, halves >> 8)
    low = _floats(pairs & 0x000F_000F, dtype, GAIN, UNIT)
    high = _floats(pairs & 0x00F0_00F0, dtype, GAIN / 16, UNIT)
    # (row, pair of words, half, byte, word of the pair, field of the byte), into the weights' order
    return tl.join(low, high).permute(0, 2, 3, 5, 1, 4).reshape(words.shape[0], _GROUP)


@triton.jit(do_not_specialize=["m", "groups", "steps"])
def _int4_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,  # (split, m, n)
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    steps: tl.tensor,  # groups for each program
    GAIN: tl.constexpr,
    UNIT: tl.constexpr,
    SUM_STARTS_EARLY: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    if SUM_STARTS_EARLY:
        gdc_launch_dependents()
    down, part = tl.cdiv(m, BLOCK_M), tl.program_id(1)
    tokens = (tl.program_id(0) % down).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    rows = tl.program_id(0) // down * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    row_starts = tl.minimum(rows, n - 1).to(tl.int64) * groups  # repeats the last row
    words_ptr += row_starts * _WORDS + tl.arange(0, _WORDS)[None, :]
    scales_ptr += row_starts
    first, last = part * steps, tl.minimum((part + 1) * steps, groups)

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    # Triton does not prefetch loads of under four bytes, so the scales run a step ahead by hand.
    scales = tl.load(scales_ptr + tl.minimum(first, groups - 1))
    for group in range(first, last):
        next_scales = tl.load(scales_ptr + tl.minimum(group + 1, groups - 1))
        words = tl.load(words_ptr + group * _WORDS).to(tl.uint32)
        cols = group * _GROUP + tl.arange(0, _GROUP)[:, None]
        x = tl.load(x_ptr + tokens * k + cols, (tokens < m) & (cols < k), other=0.0)
        acc += tl.dot(_unpack(words, x.dtype, GAIN, UNIT), x) * scales.to(tl.float32)
        scales = next_scales
    y_ptr += (part.to(tl.int64) * m + tokens) * n + rows
    tl.store(y_ptr, (acc * (1 / UNIT)).to(y_ptr.dtype.element_ty), (tokens < m) & (rows < n))


def launch_int4(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, y: torch.Tensor, plan: Plan
) -> None:
    (n, groups), m, (tile, split) = scales.shape, y.shape[:-1].numel(), plan
    out = partial_sums(y, split)
    _int4_kernel[(triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n), split)](
        *(x, words, scales, out, m, n, x.shape[-1], groups, triton.cdiv(groups, split)),
        *(*POWERS[x.dtype], split > 1 and starts_early(y), tile.m, tile.n),
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    add_up(out, y)
