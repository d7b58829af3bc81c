"""The calls of a step in order, and the tensors that live between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from perfcore.costmodel.aten.call import Call, NoModelError, Work
from perfcore.costmodel.aten.table import work_of

PHASES = ("forward", "backward", "optimizer")
THE_REST = "the rest of the step"
MEMORY_KINDS = ("weights", "optimizer", "inputs", "gradients", "activations")


class Operation(NamedTuple):
    """A call that launches kernels."""

    call: Call
    work: Work | None  # None where there is no formula
    layer: str = ""  # the innermost module's path; the model itself has none
    phase: str = "forward"
    compiled: bool = False  # it runs under torch.compile
    tf32: bool = False  # its fp32 products run on tensor cores
    # What else Python did since the operation before, and whether it then waits for the GPU.
    views: int = 0
    modules: int = 0
    hooks: int = 0  # that pack or unpack a saved tensor, as a checkpoint's do
    checkpoints: int = 0  # begun or recomputed: each installs such hooks
    waits: bool = False

    @property
    def name(self) -> str:
        return self.call.name.removeprefix("aten::")

    def calling(self, call: Call) -> "Operation":
        """Another call in the same place."""
        return self._replace(call=call, work=known_work(call))


class Allocation(NamedTuple):
    """A tensor's storage, alive from one operation to another, both included."""

    size_bytes: int
    first: int  # -1 for what the step finds
    last: int  # past the last operation for what the step leaves
    kind: str = "activations"


class Unpriced(NamedTuple):
    name: str
    reason: str
    layer: str = ""
    calls: int = 1


class Layer(NamedTuple):
    type: str
    parameters: int  # with its children's


@dataclass(frozen=True, eq=False)
class Recording:
    """What following a step finds. It does not depend on the card."""

    operations: tuple[Operation, ...]
    allocations: Mapping[int, Allocation] = field(default_factory=dict)  # by a storage's identity
    unpriced: tuple[Unpriced, ...] = ()  # what could not be followed
    layers: Mapping[str, Layer] = field(default_factory=dict)  # by path, parents first
    graphed: bool = False  # it is replayed as one CUDA graph
    waits_at: str = ""  # the first line that waits for the GPU

    @property
    def is_cut_short(self) -> bool:
        return any(each.name == THE_REST for each in self.unpriced)


def known_work(call: Call) -> Work | None:
    try:
        return work_of(call)
    except NoModelError:
        return None


def live_bytes(recording: Recording) -> dict[str, list[int]]:
    """By kind, what is allocated while each operation runs, its workspace included."""
    count = len(recording.operations)
    changes = {kind: [0] * (count + 1) for kind in MEMORY_KINDS}
    for size_bytes, first, last, kind in recording.allocations.values():
        if max(first, 0) <= min(last, count - 1):
            changes[kind][max(first, 0)] += size_bytes
            changes[kind][min(last + 1, count)] -= size_bytes
    live = {kind: list(accumulate(each[:count])) for kind, each in changes.items()}
    for index, operation in enumerate(recording.operations):
        live["activations"][index] += operation.work.workspace_bytes if operation.work else 0
    return live


def total_bytes(recording: Recording) -> list[int]:
    return [sum(column) for column in zip(*live_bytes(recording).values(), strict=True)]


def held_bytes(recording: Recording) -> int:
    """What is allocated before the step begins."""
    return sum(each.size_bytes for each in recording.allocations.values() if each.first < 0)
