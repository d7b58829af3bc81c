"""What the GPU was doing at each moment."""

import numpy as np

from perfcore.traces.intervals import Union
from perfcore.traces.model import Ints, Kind, Trace

PARTS = ("compute_s", "exposed_communication_s", "exposed_copy_s", "idle_s")


class Layers:
    """Each moment counts once: as compute, else as communication, else as a copy, else as idle."""

    def __init__(self, trace: Trace) -> None:
        gpu = trace.gpu
        self.compute = Union(gpu.take(gpu.kind == Kind.KERNEL))
        self.kernels, self.busy = Union(gpu.take(gpu.is_kernel)), Union(gpu)

    def split(self, start_ns: Ints, end_ns: Ints) -> list[dict[str, float]]:
        covered = [u.within(start_ns, end_ns) for u in (self.compute, self.kernels, self.busy)]
        parts_ns = np.diff([*covered, end_ns - start_ns], axis=0, prepend=0)
        return [dict(zip(PARTS, row, strict=True)) for row in (parts_ns.T / 1e9).tolist()]
