"""The launchers of attention's warp-specialized kernels, which are CUDA C++ for Hopper."""

from math import ceil, e, log2, sqrt
from typing import Any

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._launch import hardware
from perfcore.kernels.attention_plans import (
    BACKWARD_TILES,
    FORWARD_TILES,
    STRIP,
    forward_tiles,
    shared_heads,
    width,
)

_WARPGROUP = 128
_SHARED_BYTES = 227 * 1024
_BAND_BYTES = 16 * 2**20  # of keys and values: about what stays in L2
_BAND_TOKENS = 16384  # of keys: about what all SMs hold at once in the backward pass


def _rows(x: torch.Tensor, rows: int) -> _nvrtc.TensorMap:
    """Boxes of `rows` rows and 64 columns, with heads counted across the batch."""
    return _nvrtc.TensorMap(x.view(1, -1, *x.shape[2:]), (1, 1, rows, 64))


def _scale(head_dim: int) -> float:
    return log2(e) / sqrt(head_dim)  # exp2 is one instruction, exp two


def forward(
    causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, log_sum: torch.Tensor | None
) -> torch.Tensor:
    batch, heads, seq, head_dim = q.shape
    kv_heads, group, sms = batch * k.shape[1], heads // k.shape[1], hardware(q)[0]
    keys, strips = FORWARD_TILES[width(head_dim)]
    tiles = forward_tiles(batch * heads, group, seq, head_dim)
    band = min(max(_BAND_BYTES // (4 * seq * head_dim), 1), kv_heads)
    out = q.new_empty(q.shape)
    queue = q.new_zeros(1, dtype=torch.int32) if causal and tiles > sms else None
    _nvrtc.launch(
        "_attention_forward.cu",
        f"attention_forward_kernel<{_nvrtc.TYPES[q.dtype]}, {width(head_dim)}, {keys}, {strips}>",
        min(tiles, sms),
        (strips + 1) * _WARPGROUP,
        *(_rows(q, STRIP), _rows(k, keys), _rows(v, keys), out, log_sum, queue),
        *(kv_heads, group, seq, head_dim, causal, band, _scale(head_dim)),
        shared_bytes=_SHARED_BYTES,
    )
    return out


def gradients(
    causal: bool,
    d_out: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    log_sum: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """dQ, dK and dV."""
    seq, head_dim = q.shape[2:]
    heads, group, sms = q.shape[0] * q.shape[1], q.shape[1] // k.shape[1], hardware(q)[0]
    dtype, padded_dim, scale = _nvrtc.TYPES[q.dtype], width(head_dim), _scale(head_dim)
    keys, queries = BACKWARD_TILES[padded_dim]
    share = shared_heads(heads, group, seq, head_dim, causal, sms)
    parts, band = heads // share, ceil(_BAND_TOKENS / seq)
    blocks = ceil(seq / queries)
    padded = blocks * queries

    dq, dk_dv = q.new_empty(q.shape), q.new_empty(2, *k.shape[:2], group // share, seq, head_dim)
    of_rows = log_sum.new_empty(2, heads * padded)  # log-sums and δ
    counters = q.new_empty(1 + heads * blocks, dtype=torch.int32)
    by_query, by_key = (_rows(q, queries), _rows(d_out, queries)), (_rows(k, keys), _rows(v, keys))
    sizes = (group, seq, padded, head_dim, causal)

    def small(name: str, grid: int, *arguments: Any) -> None:
        kernel = f"attention_{name}_kernel<{dtype}, {padded_dim}>"
        _nvrtc.launch("_attention_backward.cu", kernel, grid, 2 * _WARPGROUP, *arguments)

    def specialized(file: str, kernel: str, grid: int, *arguments: Any) -> None:
        _nvrtc.launch(file, kernel, grid, 3 * _WARPGROUP, *arguments, shared_bytes=_SHARED_BYTES)

    tensors = (out, d_out, log_sum, *of_rows, counters)
    small("delta", heads * padded // 32, *tensors, len(counters), seq, padded, head_dim)
    if padded_dim == 256:
        specialized(
            "_attention_wide.cu",
            f"attention_wide_kernel<{dtype}, true>",
            parts * blocks,
            *(*by_key, *by_query, *of_rows, *dk_dv),
            *(parts, share, *sizes, min(band, parts), scale),
        )
        specialized(
            "_attention_wide.cu",
            f"attention_wide_kernel<{dtype}, false>",
            heads * blocks,
            *(*by_query, *by_key, *of_rows, dq, None),
            *(heads, 1, *sizes, min(band * group, heads), scale),
        )
    else:
        # Blocks that start at their diagonals spread over the sequence, which L2 must then hold.
        early = max(parts - band, 0) if causal and share * padded_dim <= 128 else 0
        dq_sums = log_sum.new_empty(heads * padded, padded_dim)
        specialized(
            "_attention_backward.cu",
            f"attention_backward_kernel<{dtype}, {padded_dim}>",
            min(parts * ceil(seq / keys), sms),
            *(*by_query, *by_key, *of_rows, dq_sums, *dk_dv, counters),
            *(parts, share, *sizes, early, min(band, parts), scale),
        )
        small("dq", heads * blocks, dq_sums, dq, seq, head_dim, scale)
        del dq_sums  # so that the sum below can have its memory
    dk, dv = dk_dv.sum(3) if share < group else dk_dv.squeeze(3)
    return dq, dk, dv
