"""Flash attention's backward pass, which recomputes the weights P from each row's saved log-sum.

    dV = Pᵀ·dO      dS = P ∘ (dO·Vᵀ − δ), with δ = Σ O ∘ dO along each row
    dQ = dS·K / √d  dK = dSᵀ·Q / √d

dQ sums over keys, and dK and dV over queries, so each sum has a kernel of its own. Both recompute
P and dS: seven products where five would do. One kernel that adds up dQ with atomics is slower in
Triton, and its result changes from run to run.
"""

import math

import torch
import triton
import triton.language as tl

from perfcore.kernels._attention_blocks import (
    Plan,
    hide_keys,
    load_rows,
    own_block,
    sequence,
    store_rows,
)

_LN_2 = tl.constexpr(math.log(2))  # turns SCALE, which is for exp2, back into 1/√d


@triton.jit(do_not_specialize=["group", "tokens", "per_head", "band"])
def _query_gradient_kernel(
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    v_rows: tl.tensor,
    o_rows: tl.tensor,
    do_rows: tl.tensor,
    dq_rows: tl.tensor,
    log_sum_ptr: tl.tensor,
    delta_ptr: tl.tensor,  # written here, for the other kernel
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
    do = load_rows(do_rows, queries, row, BLOCK_M, HEAD_DIM, BLOCK_D)
    o = load_rows(o_rows, queries, row, BLOCK_M, HEAD_DIM, BLOCK_D)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), axis=1)
    rows = row + tl.arange(0, BLOCK_M)
    tl.store(delta_ptr + queries[1] + rows, delta, mask=rows < seq)
    log_sum = tl.load(log_sum_ptr + queries[1] + rows, mask=rows < seq, other=0.0)

    dq = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for key in tl.range(0, tl.minimum(row + BLOCK_M, seq) if CAUSAL else seq, BLOCK_N):
        k = load_rows(k_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)
        v = load_rows(v_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)
        scores = tl.dot(q, k.T, input_precision="ieee")
        dp = tl.dot(do, v.T, input_precision="ieee")
        p = tl.exp2(hide_keys(scores, row, key, seq, CAUSAL) * SCALE - log_sum[:, None])
        dq = tl.dot((p * (dp - delta[:, None])).to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_rows, queries, row, dq * (SCALE * _LN_2), HEAD_DIM)


@triton.jit(do_not_specialize=["tokens", "per_head", "band"])
def _key_gradient_kernel(
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    v_rows: tl.tensor,
    do_rows: tl.tensor,
    dk_rows: tl.tensor,
    dv_rows: tl.tensor,
    log_sum_ptr: tl.tensor,
    delta_ptr: tl.tensor,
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
    kv_head, start, seq, key = own_block(table_ptr, tokens, per_head, band, BLOCK_N, False)
    keys = sequence(kv_head, tokens, start, seq)
    k = load_rows(k_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)
    v = load_rows(v_rows, keys, key, BLOCK_N, HEAD_DIM, BLOCK_D)

    # Scores are transposed here, (keys, queries), so that Pᵀ and dSᵀ never leave their registers.
    # Queries past the end need no mask: their Q and dO are zeros, and add nothing.
    dk = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    dv = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    first_row = key if CAUSAL else 0
    steps = tl.cdiv(seq - first_row, BLOCK_M)
    for step in tl.range(0, group * steps):  # as two nested loops, the registers would spill
        queries = sequence(kv_head * group + step // steps, tokens, start, seq)
        row = first_row + step % steps * BLOCK_M
        q = load_rows(q_rows, queries, row, BLOCK_M, HEAD_DIM, BLOCK_D)
        do = load_rows(do_rows, queries, row, BLOCK_M, HEAD_DIM, BLOCK_D)
        rows = row + tl.arange(0, BLOCK_M)
        log_sum = tl.load(log_sum_ptr + queries[1] + rows, mask=rows < seq, other=0.0)
        delta = tl.load(delta_ptr + queries[1] + rows, mask=rows < seq, other=0.0)
        scores = tl.dot(k, q.T, input_precision="ieee")
        dp = tl.dot(v, do.T, input_precision="ieee")
        if CAUSAL and row < key + BLOCK_N:
            visible = (key + tl.arange(0, BLOCK_N))[:, None] <= rows[None, :]
            scores = tl.where(visible, scores, -float("inf"))
        p = tl.exp2(scores * SCALE - log_sum[None, :])
        dv = tl.dot(p.to(q.dtype), do, dv, input_precision="ieee")
        dk = tl.dot((p * (dp - delta[None, :])).to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_rows, keys, key, dk * (SCALE * _LN_2), HEAD_DIM)
    store_rows(dv_rows, keys, key, dv, HEAD_DIM)


def gradients(
    plan: Plan,
    d_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sum: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """dQ, dK and dV."""
    dq, dk, dv = (t.new_empty(t.shape) for t in (q, k, v))
    if not q.numel():
        return dq, dk.zero_(), dv.zero_()
    shared = (log_sum, torch.empty_like(log_sum), q.shape[1] // k.shape[1])
    _, for_queries, for_keys = plan.blocks(q)

    m, n = for_queries[:2]
    tensors = ((q, m), (k, n), (v, n), (out, m), (d_out, m), (dq, m))
    operands = [plan.rows_of(*each) for each in tensors]
    plan.launch(_query_gradient_kernel, q, m, for_queries, *operands, *shared)

    m, n = for_keys[:2]
    tensors = ((q, m), (k, n), (v, n), (d_out, m), (dk, n), (dv, n))
    operands = [plan.rows_of(*each) for each in tensors]
    plan.launch(_key_gradient_kernel, k, n, for_keys, *operands, *shared)
    return dq, dk, dv
