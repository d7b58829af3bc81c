"""Flash attention: O = softmax(Q·Kᵀ / √d) · V, without storing the S × S scores.

4·S²·d FLOPs a head (half when causal) over one read of Q, K and V and one write of O. A program
owns a block of queries and streams keys and values past it. It keeps each row's running maximum
and running sum, and rescales what it has accumulated whenever the maximum grows: online softmax.
For the backward pass it saves one number a row, the logarithm of the softmax's denominator.

The Triton kernel here is the plain form, and runs on every card. On Hopper the default is the
warp-specialized form, in _attention_forward.cu.
"""

from collections.abc import Sequence
from functools import partial
from operator import index
from typing import Any

import torch
import triton
import triton.language as tl
from torch.autograd.function import once_differentiable

from perfcore.kernels import _attention_hopper
from perfcore.kernels._attention_backward import gradients
from perfcore.kernels._attention_blocks import (
    Plan,
    hide_keys,
    load_rows,
    own_block,
    sequence,
    store_rows,
)
from perfcore.kernels._launch import DTYPE_NAMES, aligned, hardware, launching
from perfcore.kernels._online_softmax import absorb
from perfcore.kernels.attention_plans import why_not_specialized

_MAX_HEAD_DIM = 256
_MAX_SEQ = 2**30


@triton.jit(do_not_specialize=["group", "tokens", "per_head", "band"])
def _attention_kernel(
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    v_rows: tl.tensor,
    o_rows: tl.tensor,
    log_sum_ptr: tl.tensor,  # None where no backward pass follows
    group: tl.tensor,
    table_ptr: tl.tensor,
    tokens: tl.tensor,
    per_head: tl.tensor,
    band: tl.tensor,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    head, start, seq, row = own_block(table_ptr, tokens, per_head, band, BLOCK_M, True)
    queries, keys = sequence(head, tokens, start, seq), sequence(head // group, tokens, start, seq)
    q = load_rows(q_rows, queries, row, BLOCK_M, HEAD_DIM, BLOCK_D)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    for key in tl.range(0, tl.minimum(row + BLOCK_M, seq) if CAUSAL else seq, BLOCK_N):
        k = load_rows(k_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)
        scores = hide_keys(tl.dot(q, k.T, input_precision="ieee"), row, key, seq, CAUSAL)
        weights, rescale, row_max, row_sum = absorb(scores, row_max, row_sum, SCALE)
        v = load_rows(v_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale, input_precision="ieee")

    if log_sum_ptr is not None:
        rows = row + tl.arange(0, BLOCK_M)
        tl.store(log_sum_ptr + queries[1] + rows, row_max + tl.log2(row_sum), mask=rows < seq)
    store_rows(o_rows, queries, row, acc * (1.0 / row_sum)[:, None], HEAD_DIM)


def _forward(
    plan: Plan, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_sum: torch.Tensor | None
) -> torch.Tensor:
    out, blocks = q.new_empty(q.shape), plan.blocks(q)[0]
    if q.numel():
        plan.launch(
            *(_attention_kernel, q, blocks.queries, blocks),
            plan.rows_of(q, blocks.queries),
            plan.rows_of(k, blocks.keys),
            plan.rows_of(v, blocks.keys),
            plan.rows_of(out, blocks.queries),
            *(log_sum, q.shape[1] // k.shape[1]),
        )
    return out


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, forward: Any, backward: Any
    ) -> torch.Tensor:
        log_sum = q.new_empty(q.shape[:3], dtype=torch.float32)
        out: torch.Tensor = forward(q, k, v, log_sum)
        ctx.save_for_backward(q, k, v, out, log_sum)
        ctx.gradients = backward
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *ctx.gradients(aligned(d_out), *ctx.saved_tensors), None, None


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    got = f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        raise ValueError(
            "attention needs q as (batch, heads, seq, head_dim) and k and v as "
            f"(batch, kv_heads, seq, head_dim), {got}"
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"attention needs kv_heads to divide heads, {got}")
    if q.shape[3] > _MAX_HEAD_DIM or q.shape[2] > _MAX_SEQ:
        raise ValueError(f"attention needs head_dim ≤ {_MAX_HEAD_DIM} and seq ≤ 2³⁰, {got}")


def _checked_lengths(lengths: Sequence[int], tokens: int) -> tuple[int, ...]:
    try:
        whole = tuple(map(index, lengths))
    except TypeError as error:
        raise ValueError(f"attention needs lengths as a list of whole numbers: {error}") from None
    if min(whole, default=0) < 0 or sum(whole) != tokens:
        raise ValueError(
            f"attention needs lengths of 0 or more that add up to seq, {tokens}; these add up to "
            f"{sum(whole)}, and the least is {min(whole, default=0)}"
        )
    return whole


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    *,
    lengths: Sequence[int] | None = None,
    tma: bool = True,
    specialized: bool | None = None,
) -> torch.Tensor:
    """Self-attention over (batch, heads, seq, head_dim), under autograd.

    k and v may have fewer heads (grouped queries). With `lengths`, seq holds that many sequences
    packed end to end, and each attends only to itself. `tma=False` takes the path of cards
    without TMA. Strided inputs are copied first. Scores, Q·Kᵀ / √d, must stay below 10⁷.

    Hopper's warp-specialized kernels run wherever TMA does. `specialized=False` takes the Triton
    kernels instead, and `specialized=True` raises a ValueError if those would run.
    """
    _check_shapes(q, k, v)
    packed = None if lengths is None else _checked_lengths(lengths, q.shape[2])
    with launching("attention", q.detach(), k.detach(), v.detach()):
        # TMA needs rows of whole 16 bytes. It zeroes what lies past a head, but would read on from
        # one packed sequence into the next.
        reason = why_not_specialized(DTYPE_NAMES[q.dtype], q.shape[3], hardware(q)[1])
        tma = tma and packed is None and not reason
        can_specialize = tma and not triton.knobs.runtime.interpret
        if specialized and not can_specialize:
            raise ValueError(
                "attention's specialized kernels need a Hopper GPU with TMA, fp16 or bf16, a "
                "head_dim that is a multiple of 8, and no lengths"
            )
        if can_specialize and specialized is not False and q.numel():
            forward = partial(_attention_hopper.forward, bool(causal))
            backward = partial(_attention_hopper.gradients, bool(causal))
        else:
            plan = Plan(bool(causal), packed, tma)
            forward, backward = partial(_forward, plan), partial(gradients, plan)
        q, k, v = aligned(q), aligned(k), aligned(v)
        if torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v)):
            out: torch.Tensor = _Attention.apply(q, k, v, forward, backward)  # type: ignore[no-untyped-call]
            return out
        return forward(q, k, v, None)
