"""LSTMs, GRUs and plain RNNs, as the one cuDNN call that torch makes of each on CUDA.

On meta tensors torch would run a dozen operators for each time step, all from Python.
"""

from functools import partial
from typing import Any

import torch

from perfcore.costmodel.aten.recurrent import GATES, MODES

aten = torch.ops.aten
Tensor = torch.Tensor


def _network(mode: int, x: Tensor, batch_sizes: list[int], initial: Any, *rest: Any) -> Any:
    weights, _, layers, dropout, train, bidirectional, batch_first = rest
    states = initial if isinstance(initial, list | tuple) else [initial]
    dtype = torch.float16 if torch.is_autocast_enabled("cuda") else x.dtype  # even under bf16
    hidden, width = states[-1].shape[-1], states[0].shape[-1]
    sizes = mode, hidden, width * (width != hidden), layers, False, dropout, train, bidirectional
    with torch._C._DisableAutocast():
        x = (x.transpose(0, 1) if batch_first else x).to(dtype).contiguous()
        weights = [each.to(dtype) for each in weights]
        hx, cx, *_ = *(each.to(dtype) for each in states), None
        per_layer = len(weights) // len(hx)
        y, *final = aten._cudnn_rnn(x, weights, per_layer, None, hx, cx, *sizes, batch_sizes, None)
    return y.transpose(0, 1) if batch_first else y, *final[: len(states)]


def _padded(mode: int, x: Tensor, *rest: Any) -> Any:
    return _network(mode, x, [], *rest)


def _packed(mode: int, x: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
    return _network(mode, x, batch_sizes.tolist(), *rest, False)


def results(args: Any) -> tuple[Tensor, ...]:
    """Of `_cudnn_rnn`. In training it keeps every step's gates and states."""
    x, _, _, _, hx, cx, mode, hidden, _, _, _, _, train, bidirectional, *_ = args
    y = x.new_empty(*x.shape[:-1], hx.shape[-1] * (1 + bidirectional))
    kept = train * len(hx) * x.shape[:-1].numel() * hidden * (GATES[mode] + 1 + (cx is not None))
    final = (x.new_empty(0 if each is None else each.shape) for each in (hx, cx))
    return y, *final, x.new_empty(kept), x.new_empty(0)


def gradients(args: Any) -> tuple[Any, ...]:
    x, weights, _, _, hx, cx, *_ = args
    made = [None if each is None else torch.empty_like(each) for each in (x, hx, cx, *weights)]
    return *made[:3], made[3:]


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """pack_padded_sequence, whose lengths and batch sizes are the host's."""
    batch_sizes = (lengths[:, None] > torch.arange(int(lengths.max()), device="cpu")).sum(0)
    return x.flatten(0, 1)[: int(lengths.sum())].clone(), batch_sizes


NETWORKS: dict[Any, Any] = {
    getattr(getattr(aten, name), overload): partial(written, mode)
    for mode, name in enumerate(MODES)
    for overload, written in (("input", _padded), ("data", _packed))
}
