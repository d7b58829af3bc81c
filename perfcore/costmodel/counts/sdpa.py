"""`F.scaled_dot_product_attention`: the backend that torch chooses on a card, and its cost.

The rule follows ATen/native/transformers/cuda/sdp_utils.cpp, with the default backends enabled.
"""

from dataclasses import replace
from typing import Literal

from perfcore.costmodel.counts.attention import AttentionShape, fused_cost, naive_cost
from perfcore.costmodel.counts.attention_workspace import (
    cudnn_workspace_bytes,
    flash_workspace_bytes,
)
from perfcore.costmodel.kernels import Cost, Elementwise, KernelCall
from perfcore.hardware.device import Device

Backend = Literal["cudnn", "flash", "efficient", "math"]

_CUDNN_FIRST = ((9, 0), (10, 0), (10, 3))
_SMALL_SHARED_MEMORY = ((8, 6), (8, 7), (8, 9), (12, 0), (12, 1))


def sdpa_backend(
    capability: tuple[int, int],
    dtype: str,
    head_dim: int,
    *,
    value_dim: int | None = None,
    grouped: bool = False,
    masked: bool = False,
    causal_rectangle: bool = False,
    one_key: bool = False,
    training: bool = False,
    dropout: bool = False,
) -> Backend:
    """The first backend that takes the call, in torch's order.

    `grouped` is fewer KV heads than query heads, not repeated beforehand. `masked` is an explicit
    `attn_mask`. `causal_rectangle` is `is_causal` with unequal numbers of queries and keys.
    """
    sizes, half = (head_dim, value_dim or head_dim), dtype in ("fp16", "bf16")
    if half and capability in _CUDNN_FIRST and not one_key:
        widest = 256 if capability == (9, 0) else 192 if sizes == (192, 128) else 128
        if all(size <= widest and size % 8 == 0 for size in sizes):
            return "cudnn"
    if half and capability >= (8, 0) and not (masked or causal_rectangle):
        too_wide = 192 < head_dim <= 224 or (head_dim > 224 and dropout)
        no_room = training and too_wide and capability in _SMALL_SHARED_MEMORY
        if sizes[0] == sizes[1] <= 256 and not no_room:
            return "flash"
    dtypes = ("fp32", "fp16", "bf16") if capability >= (8, 0) else ("fp32", "fp16")
    multiple = 8 if half else 4 if capability >= (8, 0) else 1
    if dtype in dtypes and not grouped and not any(size % multiple for size in sizes):
        return "efficient"
    return "math"


def backend_for(shape: AttentionShape, device: Device, *, backward: bool) -> Backend:
    if not device.is_gpu:
        return "flash"  # the CPU's own, which takes every dtype
    return sdpa_backend(
        device.capability,
        shape.dtype,
        shape.head_dim,
        grouped=shape.grouped,
        one_key=shape.seq == 1,
        training=backward,
    )


def _math_cost(shape: AttentionShape, *, backward: bool) -> Cost:
    """Naive attention in fp32 whatever the inputs are, with a guard against fully masked rows."""
    wide = replace(shape, dtype="fp32")
    cost, scores = naive_cost(wide, backward=backward), wide.query_rows * wide.seq
    calls, memory_bytes = list(cost.kernels), cost.memory_bytes
    if not backward:
        # `isneginf` and `all` make and read a byte for each score, and `where` rewrites them.
        kernel = Elementwise("broadcast", scores, reused_bytes=wide.score_bytes)
        calls.append(KernelCall("guard masked rows", 0, 14 * scores / 3, count=3, kernel=kernel))
        memory_bytes += scores + (4 * shape.seq**2 if shape.causal else 0)
    input_bytes = cost.input_bytes if backward else shape.query_bytes + 2 * shape.key_bytes
    if shape.dtype != "fp32":
        elements = (wide.query_bytes + wide.key_bytes) // 8  # the mean of Q, K, V and O
        kernel = Elementwise("copy", elements)
        calls.append(KernelCall("to and from fp32", 0, 6 * elements, count=4, kernel=kernel))
        memory_bytes += 0 if backward else wide.query_bytes + 2 * wide.key_bytes
    return replace(cost, kernels=tuple(calls), input_bytes=input_bytes, memory_bytes=memory_bytes)


def backend_cost(shape: AttentionShape, backend: str, device: Device, *, backward: bool) -> Cost:
    """Self-attention through one of torch's backends, with what it allocates."""
    if backend == "math":
        return _math_cost(shape, backward=backward)
    workspace_bytes = 0
    if backend == "cudnn":
        workspace_bytes = cudnn_workspace_bytes(shape, backward=backward)
    elif backend == "efficient":  # sums of dQ in fp32
        workspace_bytes = 4 * shape.query_rows * (shape.head_dim + 1) if backward else 0
    elif device.is_gpu:
        workspace_bytes = flash_workspace_bytes(shape, device.sm_count, backward=backward)
    return fused_cost(shape, workspace_bytes, backward=backward, backend=backend)
