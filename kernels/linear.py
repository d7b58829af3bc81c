"""Weight-only quantised linear layer: y = x @ Wᵀ, with W in 8 or 4 bits as quantize.py packs it.

One token does two FLOPs with each weight, so its time is the time to read the weights, and a
quarter of the bytes can be up to four times as fast. That leaves about three instructions for each
weight, and the one-token kernel is built around that budget. More tokens go through the tensor
cores, after each block of weights has been unpacked.

These are the simple kernels. On Hopper, 4-bit weights go to the faster ones of _linear_int4.py.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._launch import DTYPE_NAMES, aligned, hardware, launching
from perfcore.kernels._linear_int4 import launch_int4
from perfcore.kernels.groups import GROUP, MOST_SINGLE_TOKENS, token_block
from perfcore.kernels.int4_plans import int4_plan, why_simple
from perfcore.kernels.quantize import QuantizedWeight

_GROUP = tl.constexpr(GROUP)
_MAX_FEATURES = 2**24


@triton.jit(do_not_specialize=["n"])
def _one_token_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,
    m: tl.tensor,  # a few tokens each run alone, and share the weights in L2
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_WORDS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = _GROUP * BITS // 32  # in a group
    BLOCK_GROUPS: tl.constexpr = BLOCK_WORDS // WORDS
    first_row, token = tl.program_id(0) // m * BLOCK_N, tl.program_id(0) % m
    words_ptr += first_row.to(tl.int64) * groups * WORDS
    scales_ptr += first_row.to(tl.int64) * groups
    x_ptr += token * k
    rows = tl.minimum(tl.arange(0, BLOCK_N), n - 1 - first_row)[:, None]  # repeats the last row

    acc = tl.zeros((BLOCK_N, BLOCK_WORDS), tl.float32)
    for first_group in tl.range(0, groups, BLOCK_GROUPS, num_stages=STAGES):
        at = first_group * WORDS + tl.arange(0, BLOCK_WORDS)[None, :]
        words = tl.load(words_ptr + (rows * groups * WORDS + at), at < groups * WORDS).to(tl.uint32)
        group = first_group + tl.arange(0, BLOCK_GROUPS)[None, :]
        scales = tl.load(scales_ptr + (rows * groups + group), group < groups, other=0.0)
        # Four activations to a thread, as it has four words: then none changes threads.
        cols = tl.max_contiguous(tl.multiple_of(at // WORDS * _GROUP + at % WORDS, (1, 4)), (1, 4))

        products = tl.zeros((BLOCK_N, BLOCK_WORDS), tl.float32)
        x_sum = tl.zeros((1, BLOCK_WORDS), tl.float32)
        for field in tl.static_range(32 // BITS):
            x = tl.load(x_ptr + cols + field * WORDS, cols < k - field * WORDS, other=0.0)
            products += _times_field(x.to(tl.float32), words, field * BITS, BITS)
            x_sum += x.to(tl.float32)
        products -= x_sum * 2.0 ** (BITS - 1 - 64)  # every field's offset of 2^(BITS − 1) at once
        scales = scales.to(tl.float32)[:, :, None] * 2.0**64
        acc += products * scales.broadcast_to(BLOCK_N, BLOCK_GROUPS, WORDS).reshape(acc.shape)

    outputs = first_row + tl.arange(0, BLOCK_N)
    y = tl.sum(acc, axis=1).to(y_ptr.dtype.element_ty)
    tl.store(y_ptr + token * n + outputs, y, mask=outputs < n)


@triton.jit
def _times_field(
    x: tl.tensor, words: tl.tensor, SHIFT: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """x · field · 2⁻⁶⁴, with neither a shift nor a conversion for most fields.

    Read as fp32, an integer below 2²⁴ is exactly that integer times 2⁻¹⁴⁹. So a mask is enough to
    make a float of a field, and its position goes into x, which every row shares.
    """
    DOWN: tl.constexpr = 8 if SHIFT >= 24 else 0
    masked = (words >> DOWN) & (((1 << BITS) - 1) << (SHIFT - DOWN))
    return masked.to(tl.float32, bitcast=True) * (x * 2.0 ** (149 - 64 - (SHIFT - DOWN)))


@triton.jit(do_not_specialize=["m", "groups"])
def _many_tokens_kernel(
    x_ptr: tl.tensor,
    words_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    y_ptr: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    groups: tl.tensor,
    BITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = _GROUP * BITS // 32
    down = tl.cdiv(m, BLOCK_M)  # neighbouring programs share their weights in L2
    tokens = (tl.program_id(0) % down).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    rows = (tl.program_id(0) // down).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    shifts = (tl.arange(0, 32 // BITS) * BITS)[None, :, None]

    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)  # yᵀ: the weights fill the product's long side
    for group in range(groups):
        at = rows * groups + group
        words = tl.load(words_ptr + at * WORDS + tl.arange(0, WORDS)[None, :], rows < n, other=0)
        scales = tl.load(scales_ptr + at, rows < n, other=0.0).to(tl.float32)
        fields = ((words[:, None, :] >> shifts) & ((1 << BITS) - 1)).reshape(BLOCK_N, _GROUP)
        cols = group * _GROUP + tl.arange(0, _GROUP)[:, None]
        x = tl.load(x_ptr + tokens * k + cols, (tokens < m) & (cols < k), other=0.0)
        integers = (fields - (1 << (BITS - 1))).to(tl.float32).to(x.dtype)  # exact, even in bf16
        acc += tl.dot(integers, x, input_precision="ieee") * scales
    tl.store(y_ptr + tokens * n + rows, acc.to(y_ptr.dtype.element_ty), (tokens < m) & (rows < n))


def _one_token_settings(bits: int, n: int) -> tuple[int, int, int, int]:
    """Rows and words in a block, stages and warps. Few rows need more warps to fill the SMs."""
    if bits == 8:
        return 8, 512, 1, 4
    return (16, 128, 2, 1) if n >= 8192 else (8, 256, 3, 2)


def linear(x: torch.Tensor, weight: QuantizedWeight, *, simple: bool = False) -> torch.Tensor:
    """`F.linear(x, weight.dequantize())` in x's dtype.

    Activations must lie between 2⁻⁶² and 2⁴³ in size, or be negligible, and scales below 2⁶⁴. The
    error follows the largest activation: 10⁶ times the others, it costs a few percent.

    `simple` keeps to the Triton kernels, which is what other cards, fp32 and 8-bit weights run.
    """
    if not isinstance(weight, QuantizedWeight):
        raise ValueError(f"linear needs a weight from quantize, got {type(weight).__name__}")
    (n, groups), k = weight.scales.shape, weight.in_features
    if x.shape[-1:] != (k,):
        raise ValueError(f"linear needs x as (..., {k}), got {tuple(x.shape)}")
    if max(n, k) > _MAX_FEATURES:
        raise ValueError(f"linear needs at most 2²⁴ input and output features, got {k} and {n}")
    with launching("linear", x, weight.scales):
        y = x.new_empty(*x.shape[:-1], n)
        tensors = (aligned(x), aligned(weight.words), aligned(weight.scales), y)
        m, (sm_count, capability) = x.shape[:-1].numel(), hardware(x)
        simple = simple or triton.knobs.runtime.interpret
        if (
            y.numel()
            and not simple
            and not why_simple(weight.bits, DTYPE_NAMES[x.dtype], capability)
        ):
            launch_int4(tensors[0].view(m, k), *tensors[1:], int4_plan(m, n, k, sm_count))
        elif 0 < m <= MOST_SINGLE_TOKENS:
            rows, words, stages, warps = _one_token_settings(weight.bits, n)
            _one_token_kernel[(triton.cdiv(n, rows) * m,)](
                *(*tensors, m, n, k, groups, weight.bits, rows, words, stages),
                num_warps=warps,
                enable_fp_fusion=True,
            )
        elif m:
            block = token_block(m, x.element_size())
            stages, warps = (4, 2) if block == 16 else (3, 4)
            _many_tokens_kernel[(triton.cdiv(m, block) * triton.cdiv(n, block),)](
                *(*tensors, m, n, k, groups, weight.bits, block, block),
                num_stages=stages,
                num_warps=warps,
                enable_fp_fusion=True,
            )
        return y
