"""The profiled workloads that no other experiment has."""

import torch
import torch.nn.functional as F

from perfcore.experiments.profiler import MLP_LAYERS, borrowed
from perfcore.experiments.spec import Case
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, maker_of


class Add(Workload):
    def inputs(self) -> Tensors:
        size = self.params["size"]
        return self.random(size, size), self.random(size, size)

    def bind(self, inputs: Tensors) -> Call:
        a, b = inputs
        return lambda: a + b

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        rows = self.spread(len(output), 64)
        return [Comparison(output[rows], inputs[0][rows].double() + inputs[1][rows], 1.0)]


class Mlp(Workload):
    """Linear layers with GeLU. The backward case runs both passes, for the weights' gradients."""

    tolerance_factor = 3.0

    def inputs(self) -> Tensors:
        """The batch, the output's gradient, then each layer's weight."""
        size, backward = self.params["size"], self.params["op"] == "mlp_backward"
        weights = [self.random(size, size).mul_((2 / size) ** 0.5) for _ in range(MLP_LAYERS)]
        x, d_out = self.random(size, size), self.random(size, size)
        return x, d_out, *(weight.requires_grad_(backward) for weight in weights)

    def _run(self, inputs: Tensors) -> Tensors:
        x, d_out, *weights = inputs
        for weight in weights:
            x = F.gelu(F.linear(x, weight))
        return torch.autograd.grad(x, weights, d_out) if x.requires_grad else (x,)

    def bind(self, inputs: Tensors) -> Call:
        return lambda: self._run(inputs)

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        precise = (
            t.detach().to(self.reference_dtype).requires_grad_(t.requires_grad) for t in inputs
        )
        expected = self._run(tuple(precise))
        return [Comparison(*pair, 0.5) for pair in zip(output, expected, strict=True)]


def profiled(case: Case) -> Workload:
    if other := borrowed(case):
        return maker_of(other[0])(other[1])
    return Add(case) if case.params["op"] == "add" else Mlp(case)
