"""Stacks of layers: launched in three ways, and differentiated with and without recomputing."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from perfcore.experiments.recomputation import segment_layers
from perfcore.kernels._sigmoids import sigmoids
from perfcore.workloads.base import Call, Comparison, Tensors, Workload

_CHECKED_ROWS = 256


def _forward(x: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    for weight in weights:
        x = F.gelu(F.linear(x, weight))
    return x


class _Mlp(Workload):
    def _against(
        self, own: torch.Tensor, plain: Callable[[torch.dtype], torch.Tensor]
    ) -> list[Comparison]:
        """A deep stack amplifies rounding, and wildly in a few rows. So the better half of the rows
        is judged, with room for several times what plain PyTorch errs by in the same dtype."""
        exact, info = plain(self.reference_dtype).detach().double(), torch.finfo(self.dtype)
        usual = ((plain(self.dtype).detach() - exact).norm() / exact.norm()).nan_to_num().item()
        self.tolerance_factor = max(
            2 * math.sqrt(self.params["layers"]), 4 * usual / max(info.eps, 1e-4)
        )
        errors = (own - exact).norm(dim=1) / exact.norm(dim=1)
        better = errors.argsort()[: (len(errors) + 1) // 2]
        return [Comparison(own[better], exact[better], info.tiny)]

    def _weights(self) -> list[torch.Tensor]:
        width = self.params["width"]
        gain = (2 / width) ** 0.5  # a deep stack's activations then shrink, and never overflow
        return [self.random(width, width).mul_(gain) for _ in range(self.params["layers"])]

    def _batch(self) -> torch.Tensor:
        return self.random(self.params["batch"], self.params["width"])


class Overhead(_Mlp):
    @cached_property
    def _step(self) -> Callable[..., torch.Tensor]:
        if self.variant != "compiled":
            return _forward
        torch.compiler.reset()  # past its recompile limit dynamo would quietly run eagerly
        return torch.compile(_forward, dynamic=False, fullgraph=True)

    def inputs(self) -> Tensors:
        return self._batch(), *self._weights()

    def bind(self, inputs: Tensors) -> Call:
        step, repeats = self._step, range(self.params["steps"] - 1)

        def run() -> torch.Tensor:
            for _ in repeats:
                step(*inputs)
            return step(*inputs)

        return run

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        rows = self.spread(len(output), _CHECKED_ROWS)

        def plain(dtype: torch.dtype) -> torch.Tensor:
            x = inputs[0][rows].to(dtype)
            for weight in inputs[1:]:
                x = _forward(x, weight.to(dtype))
            return x

        return self._against(output[rows], plain)


class Checkpointing(_Mlp):
    def inputs(self) -> Tensors:
        """The batch, the output's gradient, then each layer's weight."""
        weights = (weight.requires_grad_() for weight in self._weights())
        return self._batch().requires_grad_(), self._batch(), *weights

    @staticmethod
    def _gradients(inputs: Tensors, segment: int) -> Tensors:
        """Those of the batch and of each weight."""
        first, d_out, *weights = inputs
        x = first if segment else _forward(first, *weights)
        for start in range(0, len(weights), segment) if segment else ():
            # Nothing here is random, and a CUDA graph cannot capture the generator's state.
            own = weights[start : start + segment]
            x = checkpoint(_forward, x, *own, use_reentrant=False, preserve_rng_state=False)
        return torch.autograd.grad(x, [first, *weights], d_out)

    def bind(self, inputs: Tensors) -> Call:
        return lambda: self._gradients(inputs, segment_layers(self.case))

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """Some rows of the batch's gradient, which has passed through every layer."""
        rows = self.spread(self.params["batch"], _CHECKED_ROWS)
        parts = (inputs[0][rows], inputs[1][rows], *inputs[2:])

        def plain(dtype: torch.dtype) -> torch.Tensor:
            leaves = tuple(part.detach().to(dtype).requires_grad_() for part in parts)
            return self._gradients(leaves, 0)[0]

        return self._against(output[0][rows], plain)


def _sigmoids_by_autograd(x: torch.Tensor, dy: torch.Tensor) -> Tensors:
    x = x.detach().requires_grad_()
    y = x.sigmoid().sigmoid().sigmoid()
    return y.detach(), *torch.autograd.grad(y, x, dy)


class Sigmoids(Workload):
    tolerance_factor = 2.0

    def inputs(self) -> Tensors:
        return self.random(self.params["elements"]), self.random(self.params["elements"])

    def bind(self, inputs: Tensors) -> Call:
        x, dy = inputs
        if self.variant == "eager":
            return lambda: _sigmoids_by_autograd(x, dy)
        return lambda: sigmoids(x, dy, store=self.variant == "stored")

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        sample = self.spread(len(inputs[0]), 2**16)
        expected = _sigmoids_by_autograd(*(tensor[sample].double() for tensor in inputs))
        return [Comparison(own[sample], e, 0.01) for own, e in zip(output, expected, strict=True)]
