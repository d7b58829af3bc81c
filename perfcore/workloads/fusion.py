"""GeLU, sin² + cos² and softmax: written out, built in, compiled and in Triton."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F

from perfcore.analytic.fusion import whole_rows
from perfcore.kernels.gelu import gelu
from perfcore.kernels.sincos import sincos
from perfcore.kernels.softmax import softmax
from perfcore.workloads.base import Call, Comparison, Tensors, Workload

_Function = Callable[[torch.Tensor], torch.Tensor]


def _gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def _sincos(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(x) ** 2 + torch.cos(x) ** 2


def _softmax(x: torch.Tensor) -> torch.Tensor:
    weights = torch.exp(x - x.amax(-1, keepdim=True))
    return weights / weights.sum(-1, keepdim=True)


_FUNCTIONS: dict[str, dict[str, _Function]] = {
    "eager": {"gelu": _gelu, "sincos": _sincos, "softmax": _softmax},
    "builtin": {"gelu": partial(F.gelu, approximate="tanh"), "softmax": partial(F.softmax, dim=-1)},
    "triton": {"gelu": gelu, "sincos": sincos, "softmax": softmax},
}


class Fusion(Workload):
    @cached_property
    def _function(self) -> _Function:
        if self.variant != "compiled":
            return _FUNCTIONS[self.variant][self.params["op"]]
        # Compile afresh for this shape. Past its recompile limit dynamo would quietly run eagerly.
        torch.compiler.reset()
        return torch.compile(_FUNCTIONS["eager"][self.params["op"]], dynamic=False, fullgraph=True)

    def inputs(self) -> Tensors:
        if self.params["op"] == "softmax":
            return (self.random(*whole_rows(self.params["elements"], self.params["width"])),)
        return (self.random(self.params["elements"]),)

    def bind(self, inputs: Tensors) -> Call:
        return partial(self._function, inputs[0])

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        by_rows = output.ndim == 2
        sample = self.spread(len(output), 64 if by_rows else 2**16)
        expected = _FUNCTIONS["eager"][self.params["op"]](inputs[0][sample].double())
        return [Comparison(output[sample], expected, 1 / output.shape[1] if by_rows else 0.5)]
