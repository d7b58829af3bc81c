"""A stack of square linear layers, each followed by GeLU."""

from dataclasses import replace

from perfcore.costmodel.counts.fusion import elementwise_call
from perfcore.costmodel.counts.matmul import ceil_div, matmul_call
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import DTYPE_BYTES


def mlp_cost(batch: int, width: int, layers: int, dtype: str, *, backward: bool) -> Cost:
    """The forward pass, or forward and backward with gradients for the weights only."""
    activation = batch * width
    weights = layers * width * width
    calls = [
        matmul_call("linear", batch, width, width, dtype, layers),
        elementwise_call("GeLU", activation, 2, dtype, layers),
    ]
    live = 3 * activation
    if backward:
        calls += [
            elementwise_call("GeLU gradient", activation, 3, dtype, layers),
            matmul_call("weight gradient", width, width, batch, dtype, layers),
            matmul_call("input gradient", batch, width, width, dtype, layers - 1),
        ]
        live = max((2 * layers + 1) * activation + width * width, weights + 3 * activation)
    flops = sum(call.flops * call.count for call in calls)
    element_bytes = DTYPE_BYTES[dtype]
    input_bytes = (weights + 2 * activation) * element_bytes
    return Cost(flops, dtype, tuple(calls), input_bytes, live * element_bytes)


def checkpointed_mlp_cost(batch: int, width: int, layers: int, dtype: str, segment: int) -> Cost:
    """Forward and backward, with the batch's gradient too. Runs of `segment` layers keep only
    their input, and run forward again when their turn comes; with 0, every activation is kept."""
    activation, element_bytes = batch * width, DTYPE_BYTES[dtype]
    useful = [
        matmul_call("linear", batch, width, width, dtype, layers),
        elementwise_call("GeLU", activation, 2, dtype, layers),
        elementwise_call("GeLU gradient", activation, 3, dtype, layers),
        matmul_call("weight gradient", width, width, batch, dtype, layers),
        matmul_call("input gradient", batch, width, width, dtype, layers),
    ]
    again = []
    if segment:  # the repeat stops once it has all that the backward pass needs: before a last GeLU
        gelus = layers - ceil_div(layers, segment)
        again = [useful[0], *([replace(useful[1], count=gelus)] if gelus else [])]

    def live(layer: int) -> int:
        """At a layer's backward pass: what is kept for the rest, and the gradients so far."""
        segments, within = divmod(layer, segment) if segment else (0, layer)
        kept = 1 + segments + 2 * within  # the output, segments' inputs, and two for each layer
        arriving, done = layer < layers - 1, (layers - 1 - layer) * width * width
        return done + max((kept + arriving + 2) * activation, (kept + 2) * activation + width**2)

    flops = sum(call.flops * call.count for call in useful)
    input_bytes = (layers * width * width + 2 * activation) * element_bytes
    peak_bytes = max(map(live, range(layers))) * element_bytes
    return Cost(flops, dtype, (*useful, *again), input_bytes, peak_bytes)
