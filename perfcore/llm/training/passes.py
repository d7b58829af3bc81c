"""One forward and backward pass as segments: the embedding, each layer, and the loss.

Equal layers are traced once, and only for one sequence, so any batch and depth cost little.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from perfcore.costmodel.kernels import Elementwise
from perfcore.llm.model import Model
from perfcore.llm.training.network import Network
from perfcore.llm.training.setup import Precision, Setup, Style
from perfcore.llm.training.tape import FP32, Event, Live, Shape, Tensor


class Kernel(NamedTuple):
    operator: str
    phase: str  # "forward", "recompute" or "backward"
    flops: float  # per sequence
    fixed_bytes: int
    sequence_bytes: int
    fp32: bool
    shape: Shape


@dataclass(frozen=True, eq=False)
class Segment:
    """Its moments count its own tensors, its input and the gradients that pass through it."""

    forward: tuple[Live, ...]
    backward: tuple[Live, ...]
    saved: Live  # between the two
    cached_bytes: int  # autocast copies that it did not save but that outlive its forward pass
    gradient_bytes: int  # of its weights
    kernels: Counter[Kernel]


def _stream_kind(event: Event) -> str:
    """PyTorch has wide loads for whole tensors of one shape and type, and for narrowing a type.

    Any other pointwise kernel works out each element's place or type, as `masked_fill` does, and
    those instructions take longer than its bytes.
    """
    (output,), tensors = event.writes, (*event.reads, *event.writes)
    if any(t.elements > output.elements for t in event.reads):
        return "broadcast"  # a sum, which takes about as long
    whole = not event.strided and all(t.elements == output.elements and not t.base for t in tensors)
    narrows = len(event.reads) == 1 and event.reads[0].size > output.size
    one_type = len({t.size for t in tensors} - {1}) == 1  # dropout's mask aside
    return "copy" if whole and (one_type or narrows) else "mask"


def _pointwise(event: Event, before: Event) -> Shape:
    largest = max((*event.reads, *event.writes), key=lambda t: (t.grows, t.elements))
    reused_bytes = sum(tensor.bytes for tensor in before.writes if tensor in event.reads)
    stream = Elementwise(_stream_kind(event), largest.elements, 0, reused_bytes)
    return Shape(stream, ("elements", "reused_bytes") if largest.grows else ())


def _kernel(event: Event, before: Event, phase: str) -> Kernel:
    tensors = (*event.reads, *event.writes)
    growing = sum(tensor.bytes for tensor in tensors if tensor.grows)
    fixed = sum(tensor.bytes for tensor in tensors) - growing
    fp32, shape = event.writes[0].size == FP32, event.shape or _pointwise(event, before)
    return Kernel(event.operator, phase, event.flops, fixed, growing, fp32, shape)


def _frontier(moments: list[Live]) -> tuple[Live, ...]:
    """The moments that can be the peak at some batch."""
    kept: list[Live] = []
    for live in sorted(
        moments, key=lambda m: (m.gradients + m.copies, m.activations + m.logits), reverse=True
    ):
        if not kept or live.activations + live.logits > kept[-1].activations + kept[-1].logits:
            kept.append(live)
    return tuple(kept)


def _trace(
    net: Network, body: Callable[[Tensor], Tensor], inputs: int, *, checkpointed: bool = False
) -> Segment:
    x = net.receive(Tensor(inputs, net.weight_size))
    y = body(x)
    forward_end = net.hold(x, y, *net.autocast_cache)
    turn = net.hold()
    gradient = net.receive(y.gradient())
    if checkpointed:
        net.forget()
        y = body(x)
        net.stop_early()
    recomputed = len(net.events)
    net.hold(*net.backward(y, gradient), *([x] if checkpointed else []))
    timeline = net.timeline()
    launched = [(i, event) for i, event in enumerate(net.events) if event.operator]
    kernels = Counter(
        _kernel(
            event, last, "forward" if i < turn else "recompute" if i < recomputed else "backward"
        )
        for (_, last), (i, event) in pairwise([launched[0], *launched])
    )
    return Segment(
        forward=_frontier(timeline[:turn]),
        backward=_frontier(timeline[turn:]),
        saved=timeline[turn],
        cached_bytes=timeline[forward_end].copies - timeline[turn].copies,
        gradient_bytes=timeline[-1].gradients,
        kernels=kernels,
    )


@lru_cache(maxsize=64)
def _segments(
    model: Model,
    style: Style,
    precision: Precision,
    seq: int,
    attention: str,
    checkpointing: bool,
    capability: tuple[int, int],
) -> tuple[Segment, ...]:
    new = partial(Network, style, precision, seq, attention, capability)
    stream = seq * model.width
    layers = {}
    for layer in dict.fromkeys(model.layers):
        body = partial((net := new()).layer, layer=layer, width=model.width)
        layers[layer] = _trace(net, body, stream, checkpointed=checkpointing)
    first, last = new(), new()
    return (
        _trace(first, lambda _: first.embedding(model, checkpointed=checkpointing), 0),
        *(layers[layer] for layer in model.layers),
        _trace(last, partial(last.loss, model=model), stream),
    )


def segments(model: Model, style: Style, setup: Setup) -> tuple[Segment, ...]:
    choices = (setup.seq, setup.attention, setup.checkpointing, setup.capability)
    return _segments(model, style, setup.running, *choices)
