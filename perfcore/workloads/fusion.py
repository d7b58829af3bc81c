"""GeLU, sin² + cos², softmax and RMSNorm: written out, built in, compiled and in our kernels."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F

from perfcore.costmodel.counts.fusion import whole_rows
from perfcore.experiments.fusion import ROW_OPS
from perfcore.kernels.gelu import gelu
from perfcore.kernels.gelu_cuda import gelu_cuda
from perfcore.kernels.rmsnorm import rmsnorm
from perfcore.kernels.sincos import sincos
from perfcore.kernels.softmax import softmax
from perfcore.workloads.base import Call, Comparison, Tensors, Workload

_Function = Callable[..., torch.Tensor]
_EPS = 1e-6


def _gelu(x: torch.Tensor) -> torch.Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))


def _sincos(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(x) ** 2 + torch.cos(x) ** 2


def _softmax(x: torch.Tensor) -> torch.Tensor:
    weights = torch.exp(x - x.amax(-1, keepdim=True))
    return weights / weights.sum(-1, keepdim=True)


def _rmsnorm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + _EPS) * weight


def _copy(x: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
    """Negation rather than `clone`, which a CUDA graph may hand to the copy engines."""
    return -x


_EAGER: dict[str, _Function] = {
    "gelu": _gelu,
    "sincos": _sincos,
    "softmax": _softmax,
    "rmsnorm": _rmsnorm,
}
_BUILTIN: dict[str, _Function] = {
    "gelu": partial(F.gelu, approximate="tanh"),
    "softmax": partial(F.softmax, dim=-1),
    "rmsnorm": lambda x, weight: F.rms_norm(x, weight.shape, weight, _EPS),
}
_TRITON: dict[str, _Function] = {
    "gelu": gelu,
    "sincos": sincos,
    "softmax": softmax,
    "rmsnorm": partial(rmsnorm, eps=_EPS),
}
_FUNCTIONS = {"eager": _EAGER, "builtin": _BUILTIN, "triton": _TRITON}


class Fusion(Workload):
    @cached_property
    def _function(self) -> _Function:
        if self.variant == "copy":
            return _copy
        if self.variant == "cuda":
            return gelu_cuda
        if self.variant != "compiled":
            return _FUNCTIONS[self.variant][self.params["op"]]
        # Compile afresh for this shape. Past its recompile limit dynamo would quietly run eagerly.
        torch.compiler.reset()
        return torch.compile(_EAGER[self.params["op"]], dynamic=False, fullgraph=True)

    def inputs(self) -> Tensors:
        if self.params["op"] not in ROW_OPS:
            return (self.random(self.params["elements"]),)
        x = self.random(*whole_rows(self.params["elements"], self.params["width"]))
        return (x, self.random(x.shape[1])) if self.params["op"] == "rmsnorm" else (x,)

    def bind(self, inputs: Tensors) -> Call:
        return partial(self._function, *inputs)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        op, (x, *weight) = self.params["op"], inputs
        sample = self.spread(len(output), 64 if op in ROW_OPS else 2**16)
        reference = _copy if self.variant == "copy" else _EAGER[op]
        expected = reference(x[sample].double(), *weight)
        return [Comparison(output[sample], expected, 1 / x.shape[1] if op == "softmax" else 0.5)]
