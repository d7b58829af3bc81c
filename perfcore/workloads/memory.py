"""Reading memory: over and over, link by link, with a stride, and once through."""

from typing import Any

import torch

from perfcore.experiments import coalescing, latency, working_set
from perfcore.kernels import _memory
from perfcore.kernels._thread_shapes import (
    KEPT_EVERY,
    LOADS_IN_FLIGHT,
    NODE_BYTES,
    THREADS,
    VECTOR_BYTES,
)
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, WrongResultError

_THROUGH = {"shared": "shared", "cached": "l1", "skip_l1": "l2"}
_SCALE = 1.5  # AXPY's a


def _read_by(blocks: torch.Tensor, threads: torch.Tensor) -> torch.Tensor:
    """A row for each thread, of the indices that it loads."""
    loads = blocks[:, None] * LOADS_IN_FLIGHT + torch.arange(LOADS_IN_FLIGHT, device=blocks.device)
    return loads * THREADS + threads[:, None]


class WorkingSet(Workload):
    rotates = False

    def inputs(self) -> Tensors:
        return (self.random(self.params["size_bytes"] // VECTOR_BYTES, VECTOR_BYTES // 4),)

    def bind(self, inputs: Tensors) -> Call:
        blocks = working_set.blocks(self.case)
        return lambda: _memory.reread(inputs[0], blocks)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        (x,), kept = inputs, self.spread(len(output), 4096)
        read = _read_by(kept // THREADS * KEPT_EVERY, kept % THREADS)
        return [Comparison(output[kept], x[read % len(x)].double().sum((1, 2)), 1.0)]


class Latency(Workload):
    rotates = False

    def inputs(self) -> Tensors:
        """The chain, the position on it, and the order of its nodes."""
        order = torch.randperm(latency.nodes(self.case), device=self.device)
        return *_memory.link(order), order

    def bind(self, inputs: Tensors) -> Call:
        chain, position, _ = inputs
        through, warm = _THROUGH[self.variant], chain.nbytes <= self.case.device.l2_bytes
        self._call: Call = lambda: _memory.chase(chain, position, latency.HOPS, through, warm=warm)
        return self._call

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        chain, _, order = inputs
        first, last = ((int(address) - chain.data_ptr()) // NODE_BYTES for address in output[:2])
        if last != order[(int((order == first).nonzero()) + latency.HOPS) % len(order)]:
            raise WrongResultError(f"the chase ended at node {last}, where the chain does not lead")
        return []

    def details(self) -> dict[str, Any]:
        cycles = sorted(int(self._call()[2]) for _ in range(3))[1]
        return {"latency_cycles": cycles / latency.HOPS}


class Coalescing(Workload):
    def inputs(self) -> Tensors:
        return (self.random(self.params["elements"], coalescing.stride(self.case)),)

    def bind(self, inputs: Tensors) -> Call:
        return lambda: _memory.strided_sums(inputs[0], *inputs[0].shape)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        column, threads = inputs[0][:, 0], self.spread(len(output), 4096)
        read = _read_by(threads // THREADS, threads % THREADS)
        loaded = column[read.clamp(max=len(column) - 1)].double() * (read < len(column))
        return [Comparison(output[threads], loaded.sum(1), 1.0)]


class Elementwise(Workload):
    def inputs(self) -> Tensors:
        """x, AXPY's y, and the output: a host takes longer to allocate that than to fill it."""
        tensors = 3 if self.variant == "axpy" else 2
        return tuple(self.random(self.params["elements"]) for _ in range(tensors))

    def bind(self, inputs: Tensors) -> Call:
        if self.variant == "relu":
            return lambda: torch.clamp_min(inputs[0], 0, out=inputs[1])
        return lambda: torch.add(inputs[1], inputs[0], alpha=_SCALE, out=inputs[2])

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        sample = self.spread(len(output), 2**16)
        x, *y = (tensor[sample].double() for tensor in inputs[:-1])
        return [Comparison(output[sample], _SCALE * x + y[0] if y else x * (x > 0), 0.5)]
