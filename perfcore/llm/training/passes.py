"""One forward and backward pass as segments: the embedding, each layer, and the loss.

Equal layers are traced once, and only for one sequence, so any batch and depth cost little.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from perfcore.costmodel.kernels import Elementwise
from perfcore.llm.model import Layer, Model
from perfcore.llm.training.adapters import packed
from perfcore.llm.training.compiling import compiled
from perfcore.llm.training.network import Network
from perfcore.llm.training.setup import Packed, Setup, Style
from perfcore.llm.training.tape import FP32, Event, Live, Shape, Tensor


class Kernel(NamedTuple):
    operator: str
    phase: str  # "forward", "recompute" or "backward"
    flops: float  # per sequence
    fixed_bytes: int
    sequence_bytes: int
    fp32: bool
    shape: Shape
    chunked: bool  # it runs on each chunk of a fused loss, and its figures are per chunk


@dataclass(frozen=True, eq=False)
class Segment:
    """Its moments count its own tensors, its input and the gradients that pass through it."""

    forward: tuple[Live, ...]
    backward: tuple[Live, ...]
    saved: Live  # between the two
    cached_bytes: int  # autocast copies that it did not save but that outlive its forward pass
    gradient_bytes: int  # of its weights
    weight_bytes: int
    trained: tuple[int, ...]  # the elements of each weight that has a gradient
    varies: bool  # its output has a gradient
    hooked: int  # the saved tensors that go through a checkpoint's hooks
    kernels: Counter[Kernel]


def _stream_kind(event: Event) -> str:
    """PyTorch has wide loads for whole tensors of one shape and type, and for narrowing a type.

    Any other pointwise kernel works out each element's place or type, as `masked_fill` does, and
    those instructions take longer than its bytes.
    """
    output, tensors = event.writes[0], (*event.reads, *event.writes)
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
    chunked = any(tensor.part == "chunk" for tensor in tensors)
    return Kernel(event.operator, phase, event.flops, fixed, growing, fp32, shape, chunked)


def _frontier(moments: list[Live]) -> tuple[Live, ...]:
    """The moments that can be the peak at some batch."""
    kept: list[Live] = []
    for live in sorted(
        moments, key=lambda m: (-m.gradients - m.copies - m.chunk, -m.activations - m.logits)
    ):
        if not kept or live.activations + live.logits > kept[-1].activations + kept[-1].logits:
            kept.append(live)
    return tuple(kept)


def _trace(
    net: Network, body: Callable[[Tensor], Tensor], x: Tensor, *, checkpointed: bool = False
) -> Segment:
    y = returned = body(net.receive(x))
    weights, hooked = list(net.weights), net.saved_count * (checkpointed and not net.setup.compiled)
    forward_end = net.hold(x, y, *net.autocast_cache)
    turn = net.hold()
    gradient = net.receive(y.gradient())
    if checkpointed:
        net.forget()
        y = body(x)
        net.stop_early()
    recomputed = len(net.events)
    left = net.backward(y, gradient) if net.varies(y) else []
    end = net.hold(*left, *([x] if checkpointed else []))
    if net.setup.compiled and x.elements:  # the embedding has nothing to fuse
        events = compiled(net.events, turn, (x, gradient), (returned, *left, *net.residuals))
        events[forward_end], events[end] = Event("", (returned,), ()), net.events[end]
        net.events = events
    timeline = net.timeline()
    ends = {"forward": (0, turn), "recompute": (turn, recomputed), "backward": (recomputed, None)}
    found = [(p, e) for p, (a, b) in ends.items() for e in net.events[a:b] if e.operator]
    pairs = pairwise([*found[:1], *found])
    return Segment(
        forward=_frontier(timeline[:turn]),
        backward=_frontier(timeline[turn:]),
        saved=timeline[turn],
        cached_bytes=timeline[forward_end].copies - timeline[turn].copies,
        gradient_bytes=timeline[-1].gradients,
        weight_bytes=sum(weight.bytes for weight in weights),
        trained=tuple(weight.elements for weight in weights if not weight.constant),
        varies=net.varies(y),
        kernels=Counter(_kernel(event, before, phase) for (_, before), (phase, event) in pairs),
        hooked=hooked,
    )


@lru_cache(maxsize=256)
def _layer(
    layer: Layer, width: int, style: Style, setup: Setup, quantized: Packed | None, varies: bool
) -> Segment:
    net = Network(style, setup, quantized)
    x = Tensor(setup.seq * width, net.weight_size, constant=not varies)
    body = partial(net.layer, layer=layer, width=width)
    return _trace(net, body, x, checkpointed=setup.checkpointing)


@lru_cache(maxsize=128)
def _segments(model: Model, style: Style, setup: Setup, loss_rows: int) -> tuple[Segment, ...]:
    """No gradient flows below the first adapter, unless checkpointing asks for the embedding's."""
    quantized, varies = packed(model, style, setup), not setup.lora_rank or setup.checkpointing
    first, last = (Network(style, replace(setup, fused_loss=loss_rows > 0), None) for _ in range(2))
    traced = [_trace(first, lambda _: first.embedding(model), Tensor(0, first.weight_size))]
    for layer in model.layers:
        traced.append(_layer(layer, model.width, style, setup, quantized, varies))
        varies = traced[-1].varies
    loss = partial(last.fused_loss, rows=loss_rows) if loss_rows else last.loss
    x = Tensor(setup.seq * model.width, last.weight_size)
    return (*traced, _trace(last, partial(loss, model=model), x))


def segments(model: Model, style: Style, setup: Setup) -> tuple[Segment, ...]:
    return _segments(model, style, setup.of_one_layer(), setup.loss_rows)
