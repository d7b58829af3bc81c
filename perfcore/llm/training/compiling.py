"""A tape under torch.compile, by the cost model's account of Inductor's fusion."""

from collections.abc import Collection, Sequence

from perfcore.costmodel.aten import call as aten
from perfcore.costmodel.kernels import Elementwise
from perfcore.costmodel.steps.fusion import fused_kernels
from perfcore.costmodel.steps.operations import Allocation, Operation, Recording
from perfcore.llm.training.tape import Event, Shape, Tensor

_POINTWISE = aten.Work("pointwise", 0, 0)


def _described(tensor: Tensor, width: int = 0) -> aten.Tensor:
    whole = tensor.base or tensor
    storage = aten.Storage(id(whole), 0, whole.bytes, tensor.size)
    sizes = (tensor.elements // width, width) if width else (tensor.elements,)
    return aten.Tensor(sizes, "bool" if tensor.size == 1 else "fp32", None, storage)


def _operation(event: Event, phase: str) -> Operation:
    """Fusion knows a softmax and a dropout by their names."""
    width = getattr(event.shape and event.shape.kernel, "width", 0)
    name = "softmax" if width else "native_dropout" if event.writes[1:] else "pointwise"
    inputs = tuple(_described(tensor, width) for tensor in event.reads)
    call = aten.Call(name, inputs, tuple(map(_described, event.writes)))
    return Operation(call, _POINTWISE, phase=phase, compiled=not event.opaque)


def _launches(events: Sequence[Event], given: Collection[Tensor]) -> dict[int, Event]:
    """By position. A tensor without a kernel of its own is `given`, or the next one writes it."""
    launches, received = {}, list[Tensor]()
    for position, event in enumerate(events):
        if not event.operator:
            received += [tensor for tensor in event.writes if tensor not in given]
            continue
        reads = [tensor for tensor in event.reads if tensor not in received]
        launches[position] = event._replace(reads=reads, writes=(*event.writes, *received))
        received = []
    return launches


def compiled(
    events: Sequence[Event], turn: int, given: Collection[Tensor], stored: Collection[Tensor]
) -> list[Event]:
    """The same moments, with a fused kernel at the first of its operators and nothing at the rest.

    The backward pass begins at `turn`. `given` enter the tape, and `stored` must be written out.
    """
    wholes, launches = {tensor.base or tensor for tensor in stored}, _launches(events, given)
    result = [Event("", (), [tensor for tensor in e.writes if tensor in given]) for e in events]
    positions = list(launches)
    tensors = {id(t.base or t): t.base or t for e in events for t in (*e.reads, *e.writes)}
    operations = tuple(
        _operation(event, "forward" if position < turn else "backward")
        for position, event in launches.items()
    )
    allocations = {id(whole): Allocation(whole.bytes, 0, len(operations)) for whole in wholes}
    for kernel in fused_kernels(Recording(operations, allocations)):
        first = launches[position := positions[kernel.position]]
        if not kernel.generated:
            result[position] = first
            continue
        reads = [tensors[i].view(size // tensors[i].size) for i, size in kernel.reads.items()]
        writes = [tensors[identity] for identity in kernel.writes]
        if kernel.again_bytes:
            reads.append(max(reads, key=lambda tensor: tensor.bytes))
        largest = max((*reads, *writes), key=lambda tensor: (tensor.grows, tensor.elements))
        stream = Elementwise("compiled rmsnorm" if kernel.again_bytes else "copy", largest.elements)
        shape = Shape(stream, ("elements",) * largest.grows)
        result[position] = Event(first.operator, reads, writes, shape=shape)
    return result
