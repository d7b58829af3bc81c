"""A stack of square linear layers, each followed by GeLU."""

from perfcore.analytic.fusion import pointwise_step
from perfcore.analytic.matmul import matmul_step
from perfcore.analytic.roofline import DTYPE_BYTES, Cost


def mlp_cost(batch: int, width: int, layers: int, dtype: str, *, backward: bool) -> Cost:
    """The forward pass, or forward and backward with gradients for the weights only."""
    activation = batch * width
    weights = layers * width * width
    steps = [
        matmul_step("linear", batch, width, width, dtype, layers),
        pointwise_step("GeLU", activation, 2, dtype, layers),
    ]
    live = 3 * activation
    if backward:
        steps += [
            pointwise_step("GeLU gradient", activation, 3, dtype, layers),
            matmul_step("weight gradient", width, width, batch, dtype, layers),
            matmul_step("input gradient", batch, width, width, dtype, layers - 1),
        ]
        live = max((2 * layers + 1) * activation + width * width, weights + 3 * activation)
    flops = sum(step.flops * step.count for step in steps)
    element_bytes = DTYPE_BYTES[dtype]
    input_bytes = (weights + 2 * activation) * element_bytes
    return Cost(flops, dtype, tuple(steps), input_bytes, live * element_bytes)
