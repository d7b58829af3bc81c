"""What values and their formats do: to a product, to a long sum, and to the power drawn."""

from typing import Any

import torch

from perfcore.experiments.linear import BITS
from perfcore.experiments.precision import borrowed
from perfcore.experiments.spec import Case
from perfcore.kernels._running_sum import running_sum
from perfcore.kernels.quantize import quantize
from perfcore.workloads.base import TORCH_DTYPES, Call, Comparison, Tensors, Workload
from perfcore.workloads.linear import Linear
from perfcore.workloads.matmul import Matmul

_SAMPLED = 256  # rows and columns of a product, or sums, whose error is taken


def _deviation(actual: torch.Tensor, exact: torch.Tensor) -> dict[str, Any]:
    return {"result_deviation": ((actual.double() - exact).norm() / exact.norm()).item()}


def _originals(workload: Workload, rows: int) -> Tensors:
    """x and w in fp32, before any format has rounded them."""
    shapes = (
        (min(count, _SAMPLED), workload.params["k"]) for count in (rows, workload.params["n"])
    )
    return tuple(torch.randn(shape, device=workload.device) for shape in shapes)


class _FloatGemm(Matmul):
    def details(self) -> dict[str, Any]:
        x, w = _originals(self, self.params["m"])
        result = self.bind((x.to(self.dtype), w.to(self.dtype).T))()
        return _deviation(result, x.double() @ w.double().T)


class _IntegerGemm(Linear):
    def details(self) -> dict[str, Any]:
        x, w = _originals(self, self.params["tokens"])
        packed = quantize(w.to(self.dtype), BITS[self.variant])
        result = self.bind((x.to(self.dtype), packed.words, packed.scales))()
        return _deviation(result, x.double() @ w.double().T)


def precision(case: Case) -> Workload:
    return (_IntegerGemm if case.variant in BITS else _FloatGemm)(borrowed(case)[1])


def _sum_row_by_row(x: torch.Tensor, accumulator: torch.dtype) -> torch.Tensor:
    total = x.new_zeros(x.shape[1], dtype=accumulator)
    for row in x:
        total += row
    return total


class Accumulation(Workload):
    def inputs(self) -> Tensors:
        return (torch.rand(self.params["length"], self.params["sums"], device=self.device),)

    def bind(self, inputs: Tensors) -> Call:
        add_up = running_sum if self.case.device.is_gpu else _sum_row_by_row
        return lambda: add_up(inputs[0], TORCH_DTYPES[self.variant])

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """Against the same roundings, made on the host. Their error is a result."""
        columns = self.spread(len(output), _SAMPLED)
        x, sums = inputs[0][:, columns].cpu(), output[columns].cpu()
        self._details = _deviation(sums, x.double().sum(0))
        return [Comparison(sums, _sum_row_by_row(x, output.dtype), 1.0)]

    def details(self) -> dict[str, Any]:
        return self._details


class Power(Matmul):
    def __init__(self, case: Case) -> None:
        params = dict.fromkeys("mnk", case.params["size"]) | {"layout": "nt"}
        super().__init__(Case(case.params | params, "torch", case.device))
        self._zeros = case.variant == "zeros"

    def random(self, *shape: int) -> torch.Tensor:
        if self._zeros:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)
        return super().random(*shape)
