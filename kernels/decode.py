"""Decode attention: one new token's queries against every key and value in a cache.

4·context·d FLOPs a query head over one read of the cache, so bandwidth is the limit. The query
heads of a group go through together, and share that read. A small batch has too few heads to
occupy the SMs, so the context is split: each program attends to a part, and a second kernel
merges the parts, weighting each by its share of the softmax's denominator.
"""

import math

import torch
import triton
import triton.language as tl

from perfcore.kernels._dependent_launch import dependent_launch, wait_for_inputs
from perfcore.kernels._launch import aligned, hardware, launching
from perfcore.kernels._online_softmax import absorb
from perfcore.kernels.splits import MAX_SPLITS, QUERY_BLOCK, decode_splits

_MAX_HEAD_DIM = 256
_MAX_CONTEXT = 2**30


@triton.jit(do_not_specialize=["capacity", "page_count", "kv_heads", "group"])
def _decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    out_ptr: tl.tensor,  # (batch, heads, splits, head_dim)
    log_sum_ptr: tl.tensor,  # (batch, heads, splits), or None for one split
    lengths_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    capacity: tl.tensor,
    page_count: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    page_stride: tl.tensor,  # a contiguous cache has one page for each sequence
    head_stride: tl.tensor,
    token_stride: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    pair, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    sequence, kv_head = pair // kv_heads, pair % kv_heads
    members = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    heads, dims = pair * group + members, tl.arange(0, BLOCK_D)[None, :]
    real = (members[:, None] < group) & (dims < HEAD_DIM)
    q = tl.load(q_ptr + heads[:, None] * HEAD_DIM + dims, mask=real, other=0.0)

    given = capacity if lengths_ptr is None else tl.load(lengths_ptr + sequence)
    length = tl.minimum(tl.maximum(given, 0), capacity).to(tl.int32)
    share = tl.cdiv(tl.cdiv(length, BLOCK_N), tl.num_programs(1)) * BLOCK_N
    end = tl.minimum(length, (split + 1) * share)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    invalid = tl.zeros((BLOCK_N,), tl.int1) | (given != length)
    for first in tl.range(split * share, end, BLOCK_N):
        tokens = first + tl.arange(0, BLOCK_N)
        readable = tokens < end
        if pages_ptr is None:
            offsets = sequence * page_stride + tokens.to(tl.int64) * token_stride
        else:
            entries = pages_ptr + sequence * (capacity // PAGE_SIZE) + tokens // PAGE_SIZE
            pages = tl.load(entries, mask=readable, other=0)
            exists = (pages >= 0) & (pages < page_count)
            invalid, readable = invalid | ~exists, readable & exists
            offsets = (
                pages.to(tl.int64) * page_stride + (tokens % PAGE_SIZE).to(tl.int64) * token_stride
            )
        offsets = kv_head * head_stride + offsets[:, None] + dims
        inside = readable[:, None] & (dims < HEAD_DIM)
        k = tl.load(k_ptr + offsets, mask=inside, other=0.0)
        v = tl.load(v_ptr + offsets, mask=inside, other=0.0)
        scores = tl.dot(q, k.T, input_precision="ieee")
        scores = tl.where(tokens[None, :] < end, scores, -float("inf"))
        weights, rescale, row_max, row_sum = absorb(scores, row_max, row_sum, SCALE)
        acc = tl.dot(weights.to(v.dtype), v, acc * rescale, input_precision="ieee")

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a split with no tokens
    row_sum = tl.where(tl.max(invalid.to(tl.int32), axis=0) > 0, float("nan"), row_sum)
    slots = heads * tl.num_programs(1) + split
    out = (acc / row_sum[:, None]).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + slots[:, None] * HEAD_DIM + dims, out, mask=real)
    if log_sum_ptr is not None:
        tl.store(log_sum_ptr + slots, row_max + tl.log2(row_sum), mask=members < group)


@triton.jit(do_not_specialize=["splits"])
def _merge_kernel(
    parts_ptr: tl.tensor,
    log_sum_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    head, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    slots, used = head * splits + tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S) < splits
    log_sum = tl.load(log_sum_ptr + slots, mask=used, other=-float("inf"))
    inside = used[:, None] & (dims[None, :] < HEAD_DIM)
    parts = tl.load(parts_ptr + slots[:, None] * HEAD_DIM + dims[None, :], mask=inside, other=0.0)
    largest = tl.max(log_sum, axis=0)
    weights = tl.exp2(log_sum - tl.where(largest == -float("inf"), 0.0, largest))
    # The largest weight is 1, unless the sequence is empty and all are 0.
    out = tl.sum(parts * weights[:, None], axis=0) / tl.maximum(tl.sum(weights, axis=0), 1.0)
    tl.store(out_ptr + head * HEAD_DIM + dims, out.to(out_ptr.dtype.element_ty), dims < HEAD_DIM)


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, paged: bool) -> None:
    got = f"got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
    cache = "(pages, kv_heads, page_size," if paged else "(batch, kv_heads, context,"
    shaped = q.ndim == 3 and k.ndim == 4 and k.shape == v.shape and k.shape[3] == q.shape[2]
    if not shaped or (0 in k.shape[:3] if paged else k.shape[0] != q.shape[0]):
        raise ValueError(
            f"decode_attention needs q as (batch, heads, head_dim) and k and v as {cache} "
            f"head_dim), {got}"
        )
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"decode_attention needs kv_heads to divide heads, {got}")
    if q.shape[2] > _MAX_HEAD_DIM:
        raise ValueError(f"decode_attention needs head_dim ≤ {_MAX_HEAD_DIM}, {got}")


def _indices(name: str, x: torch.Tensor | None, ndim: int, q: torch.Tensor) -> torch.Tensor | None:
    if x is None:
        return None
    is_index = isinstance(x, torch.Tensor) and x.dtype in (torch.int32, torch.int64)
    if not is_index or (x.ndim, x.shape[:1], x.device) != (ndim, q.shape[:1], q.device):
        raise ValueError(
            f"decode_attention needs {name} as a {ndim}-D tensor of int32 or int64 on {q.device}, "
            f"with an entry for each of the {len(q)} sequences"
        )
    return x.contiguous()


def decode_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: torch.Tensor | None = None,
    *,
    pages: torch.Tensor | None = None,
    dependent: bool = False,
) -> torch.Tensor:
    """Attend q (batch, heads, head_dim) to a cache (batch, kv_heads, context, head_dim).

    `lengths` (batch,) says how much of each sequence's cache is filled. With `pages` (batch, pages
    in a sequence), the cache is a pool (pages, kv_heads, page_size, head_dim), and each row lists
    a sequence's pages in order. Both are read on the GPU, so a CUDA graph sees their changes; a
    length or page that is out of range makes that sequence's result NaN. An empty one gives zeros.

    `dependent` lets the launch overlap the kernels before and after it. It needs Hopper.
    """
    _check_shapes(q, k, v, pages is not None)
    lengths, pages = _indices("lengths", lengths, 1, q), _indices("pages", pages, 2, q)
    capacity = k.shape[2] * (1 if pages is None else pages.shape[1])
    if capacity > _MAX_CONTEXT:
        raise ValueError(f"decode_attention needs a context of at most 2³⁰, got {capacity}")
    with launching("decode_attention", q, k, v):
        if k.stride() != v.stride() or k.stride(3) != 1:  # a slice of a larger cache is not copied
            k, v = k.contiguous(), v.contiguous()
        (batch, heads, head_dim), kv_heads, out = q.shape, k.shape[1], q.new_empty(q.shape)
        if not q.numel():
            return out
        sms, capability = hardware(q)
        if dependent and capability < (9, 0):
            raise ValueError("decode_attention needs compute capability 9.0 for a dependent launch")
        splits, group = decode_splits(batch, heads, kv_heads, capacity, sms), heads // kv_heads
        parts, log_sum = out, None
        if splits > 1:
            parts = q.new_empty(batch, heads, splits, head_dim, dtype=torch.float32)
            log_sum = q.new_empty(batch, heads, splits, dtype=torch.float32)
        block_d = max(triton.next_power_of_2(head_dim), 16)
        block_bytes = (32 if capability[0] == 9 and q.element_size() == 2 else 16) * 2**10
        _decode_kernel[(batch * kv_heads, splits, triton.cdiv(group, QUERY_BLOCK))](
            *(aligned(q), k, v, parts, log_sum, lengths, pages),
            *(capacity, len(k), kv_heads, group, *k.stride()[:3]),
            PAGE_SIZE=0 if pages is None else k.shape[2],
            SCALE=math.log2(math.e) / math.sqrt(head_dim),
            HEAD_DIM=head_dim,
            BLOCK_M=QUERY_BLOCK,
            BLOCK_N=min(block_bytes // (block_d * q.element_size()), 128),
            BLOCK_D=block_d,
            **dependent_launch(dependent),
            num_stages=3 if pages is None else 5,  # looking up a page takes two more stages
            enable_fp_fusion=True,
        )
        if splits > 1:
            _merge_kernel[(batch * heads,)](
                *(parts, log_sum, out, splits, head_dim, MAX_SPLITS, block_d),
                **dependent_launch(dependent),
                enable_fp_fusion=True,
            )
        return out
