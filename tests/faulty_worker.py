"""The real worker, with a matmul that can be told to go wrong."""

import torch

from perfcore.runner import worker
from perfcore.workloads.matmul import Matmul

_FAULTS = {
    None: lambda product: product,
    "sync": lambda product: product * product[0, 0].ne(1e9).item(),
    "assert": lambda product: product[torch.full((1,), 10**6, device=product.device)],
}


def time_point(report, point, device, fault):
    Matmul.bind = lambda self, inputs: lambda: _FAULTS[fault](torch.mm(*inputs))
    return worker.time_point(report, point, device)
