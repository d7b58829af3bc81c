"""The probes behind the measured ceilings."""

import torch

from perfcore.experiments.spec import Case
from perfcore.workloads.base import TORCH_DTYPES, Call, Comparison, Tensors, Workload
from perfcore.workloads.matmul import Matmul


class _Copy(Workload):
    """Negation rather than `copy_`, which a CUDA graph may hand to the copy engines."""

    def inputs(self) -> Tensors:
        source = self.random(self.params["elements"] if self.variant == "copy" else 1)
        return source, torch.empty_like(source)

    def bind(self, inputs: Tensors) -> Call:
        source, target = inputs
        return lambda: torch.neg(source, out=target)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        sample = self.spread(output.numel(), 2**16)
        return [Comparison(output[sample], -inputs[0][sample].double(), 1.0)]


def ceiling_probe(case: Case) -> Workload:
    if case.variant not in TORCH_DTYPES:
        return _Copy(case)
    params = dict.fromkeys("mnk", case.params["size"]) | {"dtype": case.variant, "layout": "nt"}
    return Matmul(Case(params, "torch", case.device))
