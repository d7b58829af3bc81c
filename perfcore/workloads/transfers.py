"""Work that involves the host: copies, and columns."""

import math

import numpy as np
import torch

from perfcore.experiments.columnar import GROUPS
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, WrongResultError


class Copies(Workload):
    rotates = False

    def inputs(self) -> Tensors:
        """The source and the target."""
        size_bytes, pinned = self.params["size_bytes"], self.variant == "pinned"
        there = torch.randint(256, (size_bytes,), dtype=torch.uint8, device=self.device)
        here = torch.zeros(size_bytes, dtype=torch.uint8, pin_memory=pinned)
        if self.params["direction"] == "to_host":
            return there, here
        return here.copy_(there), there.zero_()

    def bind(self, inputs: Tensors) -> Call:
        source, target = inputs
        return lambda: target.copy_(source)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        step = max(1, len(output) // 2**16)
        if not torch.equal(output[::step].cpu(), inputs[0][::step].cpu()):
            raise WrongResultError("the copy differs from its source")
        return []


def _operate(op: str, values: torch.Tensor, keys: torch.Tensor | None = None) -> torch.Tensor:
    if keys is not None:
        return values.new_zeros(GROUPS).index_add_(0, keys, values)
    if op == "filter":
        return values[values > 0]
    # On a host, torch sorts many times slower than NumPy does, which would flatter the GPU.
    return values.sort().values if values.is_cuda else torch.from_numpy(np.sort(values.numpy()))


class Columnar(Workload):
    rotates = False

    def inputs(self) -> Tensors:
        """The values and, for a group-by, their keys."""
        columns = [self.random(self.params["rows"])]
        if self.params["op"] == "group_sum":
            columns.append(torch.randint(GROUPS, columns[0].shape, device=self.device))
        if self.variant == "gpu":
            return (*columns,)
        return tuple(c.cpu() if self.variant == "host" else c.cpu().pin_memory() for c in columns)

    def bind(self, inputs: Tensors) -> Call:
        op = self.params["op"]
        if self.variant != "gpu_transfer":
            return lambda: _operate(op, *inputs)
        landing = torch.empty(max(self.params["rows"], GROUPS), pin_memory=True)

        def there_and_back() -> torch.Tensor:
            result = _operate(op, *(column.to(self.device, non_blocking=True) for column in inputs))
            return landing[: len(result)].copy_(result)

        return there_and_back

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        values, *keys = (column.cpu().numpy() for column in inputs)
        if keys:
            expected = np.bincount(keys[0], values, GROUPS)
        else:
            expected = np.sort(values) if self.params["op"] == "sort" else values[values > 0]
        if len(expected) != len(output):
            raise WrongResultError(f"it gave {len(output):,} rows, not {len(expected):,}")
        step, typical = max(1, len(output) // 2**16), math.sqrt(len(values) / len(output))
        return [Comparison(output[::step].cpu(), torch.from_numpy(expected[::step]), typical)]
