"""Register tiles and branches, in CUDA C++."""

import torch

from perfcore.experiments.divergence import together
from perfcore.experiments.tiling import thread_tile
from perfcore.kernels._branching import branch
from perfcore.kernels._tiling import tiled_matmul
from perfcore.workloads.base import Call, Comparison, Tensors, Workload
from perfcore.workloads.matmul import Matmul


class Tiling(Matmul):
    def inputs(self) -> Tensors:
        size = self.params["size"]
        return self.random(size, size), self.random(size, size)

    def bind(self, inputs: Tensors) -> Call:
        (a, b), tile = inputs, thread_tile(self.case)
        return lambda: tiled_matmul(a, b, *tile)


class Divergence(Workload):
    def inputs(self) -> Tensors:
        return (self.random(self.params["threads"]),)

    def bind(self, inputs: Tensors) -> Call:
        numbers = self.params["branches"], together(self.case), self.params["steps"]
        return lambda: branch(inputs[0], *numbers)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """Against the closed form of the recurrence."""
        threads = self.spread(len(output), 4099)
        loss = (threads // together(self.case) % self.params["branches"] + 1).double() / 256
        kept = (1 - loss) ** self.params["steps"]
        return [Comparison(output[threads], kept * inputs[0][threads] + (1 - kept) / loss, 1.0)]
