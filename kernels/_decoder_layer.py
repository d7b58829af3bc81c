"""The three fused kernels that a Llama-style layer needs besides its products and attention.

Each passes over its tensors once. Eager PyTorch takes about thirty launches a layer for the same
work, and at one token each launch costs more than its bytes. Their one caller passes contiguous
tensors of matching shapes.
"""

import torch
import triton
import triton.language as tl

from perfcore.kernels._dependent_launch import dependent_launch, wait_for_inputs
from perfcore.kernels._launch import launching
from perfcore.kernels._rows import launch_rows

_BLOCK = 1024  # elements that a program writes


@triton.jit
def _add_rmsnorm_kernel(
    branch_ptr: tl.tensor,
    y_ptr: tl.tensor,
    stream_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    eps: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    cols = tl.arange(0, BLOCK)
    offsets, real = tl.program_id(0).to(tl.int64) * width + cols, cols < width
    x = tl.load(stream_ptr + offsets, real, other=0.0).to(tl.float32)
    x += tl.load(branch_ptr + offsets, real, other=0.0).to(tl.float32)
    tl.store(stream_ptr + offsets, x.to(stream_ptr.dtype.element_ty), real)
    y = x * tl.rsqrt(tl.sum(x * x, axis=0) / width + eps)
    y *= tl.load(weight_ptr + cols, real).to(tl.float32)
    tl.store(y_ptr + offsets, y.to(y_ptr.dtype.element_ty), real)


def add_rmsnorm(
    stream: torch.Tensor, branch: torch.Tensor, weight: torch.Tensor, eps: float
) -> torch.Tensor:
    """Add `branch` to the residual `stream` in place, and return the sum's RMSNorm."""
    return launch_rows("add_rmsnorm", _add_rmsnorm_kernel, branch, stream, weight, eps)


@triton.jit
def _swiglu_kernel(
    x_ptr: tl.tensor, y_ptr: tl.tensor, hidden: tl.tensor, BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(hidden, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    cols = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x_ptr + 2 * row * hidden + cols, cols < hidden, other=0.0).to(tl.float32)
    up = tl.load(x_ptr + (2 * row + 1) * hidden + cols, cols < hidden, other=0.0).to(tl.float32)
    y = gate * tl.sigmoid(gate) * up
    tl.store(y_ptr + row * hidden + cols, y.to(y_ptr.dtype.element_ty), cols < hidden)


def swiglu(x: torch.Tensor) -> torch.Tensor:
    """silu(gate) · up, where each row of x is the gate and then the up projection."""
    with launching("swiglu", x):
        hidden = x.shape[-1] // 2
        y = x.new_empty(*x.shape[:-1], hidden)
        programs = x.shape[:-1].numel() * triton.cdiv(hidden, _BLOCK)
        _swiglu_kernel[(programs,)](x, y, hidden, _BLOCK, enable_fp_fusion=True)
        return y


@triton.jit(do_not_specialize=["batch", "fed", "capacity"])
def _rotate_kernel(
    qkv_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    eps: tl.tensor,
    batch: tl.tensor,
    fed: tl.tensor,
    capacity: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,  # of a head: element i turns with element HALF + i
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_inputs(DEPENDENT)
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    BLOCKS: tl.constexpr = (ALL + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    heads = (tl.program_id(0) % BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    sequence, dims = token // fed, tl.arange(0, BLOCK_D)[None, :]
    position = tl.load(lengths_ptr + sequence) - fed + token % fed
    placed = (position >= 0) & (position < capacity) & (dims < HALF)
    real, is_value = (heads < ALL) & (dims < HALF), heads >= HEADS + KV_HEADS

    source = qkv_ptr + (token * ALL + heads) * (2 * HALF) + dims
    low = tl.load(source, real, other=0.0).to(tl.float32)
    high = tl.load(source + HALF, real, other=0.0).to(tl.float32)
    if norms_ptr is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, axis=1) / (2 * HALF) + eps)[:, None]
        gains = norms_ptr + tl.where(heads < HEADS, 0, 2 * HALF) + dims
        low *= tl.where(is_value, 1.0, scale * tl.load(gains, real, other=0.0).to(tl.float32))
        high *= tl.where(
            is_value, 1.0, scale * tl.load(gains + HALF, real, other=0.0).to(tl.float32)
        )
    turns = turns_ptr + position * (2 * HALF) + dims
    cos = tl.where(is_value, 1.0, tl.load(turns, placed, other=0.0))
    sin = tl.where(is_value, 0.0, tl.load(turns + HALF, placed, other=0.0))
    first = (low * cos - high * sin).to(q_ptr.dtype.element_ty)
    second = (high * cos + low * sin).to(q_ptr.dtype.element_ty)

    queries = q_ptr + ((sequence * HEADS + heads) * fed + token % fed) * (2 * HALF) + dims
    tl.store(queries, first, real & (heads < HEADS))
    tl.store(queries + HALF, second, real & (heads < HEADS))
    kept = tl.maximum(heads - HEADS, 0)
    row = ((kept // KV_HEADS * batch + sequence) * KV_HEADS + kept % KV_HEADS) * capacity + position
    tl.store(cache_ptr + row * (2 * HALF) + dims, first, real & placed & (heads >= HEADS))
    tl.store(cache_ptr + row * (2 * HALF) + HALF + dims, second, real & placed & (heads >= HEADS))


def rotate_and_store(
    qkv: torch.Tensor,
    cache: torch.Tensor,
    lengths: torch.Tensor,
    turns: torch.Tensor,
    norms: torch.Tensor | None,
    eps: float,
    dependent: bool = False,
) -> torch.Tensor:
    """Rotate queries and keys by their positions, and write keys and values into the cache.

    qkv is (batch, fed, all heads · head_dim), the cache (2, batch, kv_heads, capacity, head_dim),
    and the result the queries, (batch, heads, fed, head_dim). `lengths` counts the fed tokens too,
    and is read on the GPU. `turns` holds each position's cosines and sines in fp32. With `norms`
    (2, head_dim), each query and key is first normalised.
    """
    with launching("rotate_and_store", qkv, cache):
        (batch, fed, width), (kv_heads, capacity, head_dim) = qkv.shape, cache.shape[2:]
        heads, block_d = width // head_dim - 2 * kv_heads, triton.next_power_of_2(head_dim // 2)
        q = qkv.new_empty(batch, heads, fed, head_dim)
        block_h = min(_BLOCK // block_d, 16)
        _rotate_kernel[(batch * fed * triton.cdiv(width // head_dim, block_h),)](
            *(qkv, q, cache, lengths, turns, norms, eps, batch, fed, capacity),
            *(heads, kv_heads, head_dim // 2, block_h, block_d),
            **dependent_launch(dependent),
            enable_fp_fusion=True,
        )
        return q
