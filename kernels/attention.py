"""Flash attention, forward: O = softmax(Q·Kᵀ / √d) · V, without storing the S × S scores.

4·S²·d FLOPs a head (half when causal) over one read of Q, K and V and one write of O. A program
owns a block of queries and streams keys and values past it. It keeps each row's running maximum
and running sum, and rescales what it has accumulated whenever the maximum grows: online softmax.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from perfcore.kernels._launch import hardware, launching

_MAX_HEAD_DIM = 256


class _Blocks(NamedTuple):
    queries: int  # a multiple of `keys`, so the causal diagonal starts on a key block
    keys: int
    warps: int
    stages: int


def _blocks(head_dim: int, element_bytes: int, capability: tuple[int, int]) -> _Blocks:
    if element_bytes == 4:
        return _Blocks(32, 16, 4, 2)
    if head_dim > 128:
        return _Blocks(64, 32, 4, 2)
    if capability[0] != 9:
        return _Blocks(128, 32, 4, 3)  # fits the 99 KiB of shared memory on sm_86 and sm_89
    return _Blocks(128, 64, 8, 3)


@triton.jit
def _attend(
    acc: tl.tensor,  # (BLOCK_M, BLOCK_D)
    row_max: tl.tensor,  # (BLOCK_M,)
    row_sum: tl.tensor,  # (BLOCK_M,)
    q: tl.tensor,  # (BLOCK_M, BLOCK_D)
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    rows: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    seq: tl.tensor,
    SCALE: tl.constexpr,
    MASKED: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    dims = tl.arange(0, BLOCK_D)[None, :]
    for start in tl.range(first_key, end_key, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        offsets = keys[:, None] * HEAD_DIM + dims
        inside = dims < HEAD_DIM
        if MASKED:
            inside = inside & (keys[:, None] < seq)
        k = tl.load(k_ptr + offsets, mask=inside, other=0.0)
        scores = tl.dot(q, k.T, input_precision="ieee")
        if MASKED:
            visible = keys[None, :] <= rows[:, None] if CAUSAL else keys[None, :] < seq
            scores = tl.where(visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, axis=1)
        v = tl.load(v_ptr + offsets, mask=inside, other=0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
        row_max = new_max
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["seq", "group"])
def _attention_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    o_ptr: tl.tensor,
    seq: tl.tensor,
    group: tl.tensor,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    blocks = tl.cdiv(seq, BLOCK_M)
    head = (tl.program_id(0) // blocks).to(tl.int64)  # counted across the batch
    # Late queries see the most keys under a causal mask, so they start first.
    first_row = (blocks - 1 - tl.program_id(0) % blocks) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)
    dims = tl.arange(0, BLOCK_D)[None, :]
    offsets = (head * seq + rows[:, None]) * HEAD_DIM + dims
    inside = (rows[:, None] < seq) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + offsets, mask=inside, other=0.0)
    k_ptr += head // group * seq * HEAD_DIM
    v_ptr += head // group * seq * HEAD_DIM

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    # Key blocks that every row sees whole need no mask; only the diagonal or the ragged end does.
    whole = first_row if CAUSAL else seq // BLOCK_N * BLOCK_N
    end = tl.minimum(first_row + BLOCK_M, seq) if CAUSAL else seq
    acc, row_max, row_sum = _attend(
        acc, row_max, row_sum, q, k_ptr, v_ptr, rows, 0, whole, seq,
        SCALE, False, CAUSAL, HEAD_DIM, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    acc, row_max, row_sum = _attend(
        acc, row_max, row_sum, q, k_ptr, v_ptr, rows, whole, end, seq,
        SCALE, True, CAUSAL, HEAD_DIM, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    tl.store(o_ptr + offsets, (acc / row_sum[:, None]).to(o_ptr.dtype.element_ty), mask=inside)


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    got = f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    if q.ndim != 4 or k.shape != v.shape or k.shape[:1] + k.shape[2:] != q.shape[:1] + q.shape[2:]:
        raise ValueError(
            "attention needs q as (batch, heads, seq, head_dim) and k and v as "
            f"(batch, kv_heads, seq, head_dim), {got}"
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"attention needs kv_heads to divide heads, {got}")
    if q.shape[3] > _MAX_HEAD_DIM or q.shape[2] * q.shape[3] >= 2**30:
        raise ValueError(f"attention needs head_dim ≤ {_MAX_HEAD_DIM}, seq·head_dim < 2³⁰, {got}")


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False
) -> torch.Tensor:
    """Self-attention over (batch, heads, seq, head_dim), forward only.

    k and v may have fewer heads (grouped queries). Strided inputs are copied first.
    """
    _check_shapes(q, k, v)
    with launching("attention", q, k, v):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        out = torch.empty_like(q)
        if not q.numel():
            return out
        batch, heads, seq, head_dim = q.shape
        blocks = _blocks(head_dim, q.element_size(), hardware(q)[1])
        _attention_kernel[(batch * heads * triton.cdiv(seq, blocks.queries),)](
            *(q, k, v, out, seq, heads // k.shape[1]),
            SCALE=math.log2(math.e) / math.sqrt(head_dim),  # exp2 is one instruction, exp two
            CAUSAL=bool(causal),
            HEAD_DIM=head_dim,
            BLOCK_M=blocks.queries,
            BLOCK_N=blocks.keys,
            BLOCK_D=max(triton.next_power_of_2(head_dim), 16),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            enable_fp_fusion=True,
        )
        return out
