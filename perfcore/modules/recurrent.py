"""LSTMs, GRUs and plain RNNs, written out as the kernels of cuDNN's standard algorithm.

Each layer has one GEMM over the whole sequence. Each time step then has a small GEMM and one
elementwise kernel. On meta tensors torch would run a dozen operators a step, all from Python.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

aten = torch.ops.aten
Tensor = torch.Tensor
in_cudnn = ContextVar("in_cudnn", default=False)


@contextmanager
def _launched_by_cudnn() -> Iterator[None]:
    token = in_cudnn.set(True)
    try:
        yield
    finally:
        in_cudnn.reset(token)


class _Layer(torch.autograd.Function):
    """One direction of one layer. x is (steps, batch, features)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, input_weight: Tensor, state_weight: Tensor) -> Tensor:
        gates = x.flatten(0, 1) @ input_weight.T
        states = x.new_empty(*x.shape[:2], state_weight.shape[1])
        state, own = states[0], gates[: x.shape[1]]
        with _launched_by_cudnn():
            for _ in range(len(x)):
                own.add_(state @ state_weight.T)
        ctx.save_for_backward(x, input_weight, state_weight, gates, states)
        return states

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        x, input_weight, state_weight, gates, states = ctx.saved_tensors
        own = gates[: x.shape[1]]
        with _launched_by_cudnn():
            for _step in range(len(x)):
                torch.mm(own * own, state_weight)
        into_x = (gates @ input_weight).view(x.shape)
        return into_x, gates.T @ x.flatten(0, 1), gates.T @ states.flatten(0, 1)


def _network(operator: Any, x: Tensor, initial: Any, weights: list[Tensor], *settings: Any) -> Any:
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    each = 4 if has_biases else 2
    if len(weights) != each * layers * (1 + bidirectional):  # it has projections
        return operator.decompose(x, initial, weights, *settings)
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
    pairs = (
        (weights[at].to(dtype), weights[at + 1].to(dtype)) for at in range(0, len(weights), each)
    )
    x = (x.transpose(0, 1) if batch_first else x).to(dtype).contiguous()
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer else x
        outputs = [_Layer.apply(x, *next(pairs)) for _ in range(1 + bidirectional)]  # type: ignore[no-untyped-call]
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    final = [
        x[-1, :1, : s.shape[-1]].expand(s.shape)
        for s in (initial if isinstance(initial, list) else [initial])
    ]
    return (x.transpose(0, 1) if batch_first else x), *(state.contiguous() for state in final)


def _packed(operator: Any, x: Tensor, batch_sizes: Tensor, *rest: Any) -> Any:
    """As if every time step had the mean batch."""
    steps = x.new_empty(-len(x) % len(batch_sizes), x.shape[1])
    steps = torch.cat([x, steps]).unflatten(0, (len(batch_sizes), -1))
    y, *final = _network(operator, steps, *rest, False)
    return y.flatten(0, 1)[: len(x)], *final


def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """pack_padded_sequence, whose lengths and batch sizes are the host's."""
    batch_sizes = (lengths[:, None] > torch.arange(int(lengths.max()), device="cpu")).sum(0)
    return x.flatten(0, 1)[: int(lengths.sum())].clone(), batch_sizes


NETWORKS: dict[Any, Any] = {
    overload: partial(written, operator.input)
    for operator in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)
    for overload, written in ((operator.input, _network), (operator.data, _packed))
}
