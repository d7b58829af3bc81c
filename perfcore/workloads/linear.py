"""A linear layer through torch, or through our kernel on quantised weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from perfcore.experiments.linear import BITS
from perfcore.kernels.linear import linear
from perfcore.kernels.quantize import QuantizedWeight, quantize
from perfcore.workloads.base import Call, Comparison, Tensors, Workload

_REFERENCE_WEIGHTS = 2**22  # the most that a reference holds at once


class Linear(Workload):
    def _quantized(self, words: torch.Tensor, scales: torch.Tensor) -> QuantizedWeight:
        return QuantizedWeight(words, scales, BITS[self.variant], self.params["k"])

    def inputs(self) -> Tensors:
        """x and the weight; or x, the weight's words and its scales."""
        tokens, n, k = (self.params[name] for name in ("tokens", "n", "k"))
        x, weight = self.random(tokens, k), self.random(n, k)
        if self.variant not in BITS:
            return x, weight
        packed = quantize(weight, BITS[self.variant])
        return x, packed.words, packed.scales

    def bind(self, inputs: Tensors) -> Call:
        if self.variant not in BITS:
            return lambda: F.linear(*inputs)
        weight = self._quantized(*inputs[1:])
        return lambda: linear(inputs[0], weight)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """Against the values that the integers stand for: this checks the kernel, not rounding."""
        x, *stored = inputs
        most = min(256, _REFERENCE_WEIGHTS // self.params["k"])
        tokens, rows = self.spread(len(x), most), self.spread(self.params["n"], most)
        stored = [tensor[rows] for tensor in stored]
        weight = self._quantized(*stored).dequantize() if self.variant in BITS else stored[0]
        expected = x[tokens].double() @ weight.double().T
        return [Comparison(output[tokens[:, None], rows], expected, math.sqrt(self.params["k"]))]

    def details(self) -> dict[str, Any]:
        """How far rounding moves normally distributed weights, and so the layer's output."""
        if self.variant not in BITS:
            return {}
        weight = self.random(_REFERENCE_WEIGHTS // max(self.params["k"], 1024), self.params["k"])
        change = quantize(weight, BITS[self.variant]).dequantize() - weight
        return {"rounding_error": (change.norm() / weight.float().norm()).item()}
