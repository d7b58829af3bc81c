"""Autograd on sizes alone: the kernels that a pass launches, and the tensors alive at each.

A tensor lives from the kernel that writes it to the last one that reads it, so what the backward
pass reads is what the forward pass has to keep. Sizes are those of one sequence.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from perfcore.costmodel.kernels import Kernel

FP32 = 4  # bytes


@dataclass(eq=False, slots=True)  # not frozen, which would double the time to make one
class Tensor:
    elements: int
    size: int  # bytes per element
    part: str = "activations"  # or "weights", or a field of `Live`
    base: "Tensor | None" = None  # of a view, which keeps all of it alive
    constant: bool = False  # has no gradient

    @property
    def bytes(self) -> int:
        return self.elements * self.size

    @property
    def grows(self) -> bool:
        """With the batch, or with the tokens in a chunk of it."""
        return self.part in ("activations", "logits", "chunk")

    def like(self, *, size: int = 0, elements: int = 0) -> "Tensor":
        return Tensor(elements or self.elements, size or self.size, self.part)

    def view(self, elements: int) -> "Tensor":
        return Tensor(elements, self.size, self.part, self.base or self, self.constant)

    def gradient(self, size: int = 0) -> "Tensor":
        part = "gradients" if self.part == "weights" else self.part
        return Tensor(self.elements, size or self.size, part)


class Live(NamedTuple):
    """Bytes held at one moment. Activations and logits are per sequence."""

    gradients: int = 0
    copies: int = 0
    activations: int = 0
    logits: int = 0
    chunk: int = 0  # the logits of a fused loss


class Shape(NamedTuple):
    """A kernel as the calibrated model knows it, on one sequence."""

    kernel: Kernel
    growing: tuple[str, ...]  # its fields that the batch multiplies

    def at(self, batch: float) -> Kernel:
        grown = {name: round(batch * getattr(self.kernel, name)) for name in self.growing}
        return self.kernel._replace(**grown)


class Event(NamedTuple):
    operator: str  # empty where nothing is launched
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]
    flops: float = 0  # of products, per sequence
    shape: Shape | None = None  # None for a pointwise kernel or a sum
    strided: bool = False  # its tensors are laid out differently
    opaque: bool = False  # a library's kernel, which torch.compile fuses with nothing


class _Node(NamedTuple):
    operator: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    saved: Sequence[Tensor]
    backward: Callable[..., Sequence[Tensor | None]]


class Tape:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.operator = ""  # under which the next kernels are reported
        self.residuals: set[Tensor] = set()  # which compiled code stores rather than recomputes
        self._nodes: list[_Node] = []
        self._constants: set[Tensor] = set()
        self._needed = 0  # the events that a recomputation runs at least

    def varies(self, tensor: Tensor) -> bool:
        """Whether it gets a gradient, as `requires_grad` says."""
        return not (tensor.constant or tensor in self._constants)

    @property
    def saved_count(self) -> int:
        return sum(len(node.saved) for node in self._nodes)

    def launch(
        self,
        output: Tensor,
        *reads: Tensor,
        flops: float = 0,
        shape: Shape | None = None,
        strided: bool = False,
        opaque: bool = False,
    ) -> Tensor:
        opaque |= flops > 0
        self.events.append(Event(self.operator, reads, (output,), flops, shape, strided, opaque))
        return output

    def hold(self, *tensors: Tensor) -> int:
        """Keep tensors alive until now, as a Python variable does. Returns the moment's index."""
        self.events.append(Event("", tensors, ()))
        return len(self.events) - 1

    def receive(self, tensor: Tensor) -> Tensor:
        """A tensor that comes alive without a kernel of its own."""
        self.events.append(Event("", (), (tensor,)))
        return tensor

    def record(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        backward: Callable[..., Sequence[Tensor | None]],
        saved: Sequence[Tensor] = (),
    ) -> None:
        """`backward` maps the outputs' gradients to those of the inputs that vary.

        Autograd keeps nothing for an operator on constants, and its outputs are constants too.
        """
        if inputs and not any(map(self.varies, inputs)):
            self._constants.update(outputs)
        else:
            self._nodes.append(_Node(self.operator, inputs, outputs, saved, backward))

    def forget(self) -> None:
        """Drop what was saved, as a checkpoint does."""
        self._nodes.clear()

    def stop_early(self) -> None:
        """A recomputation ends as soon as it has every tensor that the backward pass reads.

        What the rest would have read is still in Python's variables at that moment.
        """
        unread: list[Tensor] = []
        saved = {tensor.base or tensor for node in self._nodes for tensor in node.saved}
        while len(self.events) > self._needed and saved.isdisjoint(self.events[-1].writes):
            unread += self.events.pop().reads
        self.hold(*unread)

    def _fit(self, gradient: Tensor, tensor: Tensor) -> Tensor:
        """Sum over what was broadcast, and return to the tensor's own type."""
        if gradient.elements > tensor.elements:
            gradient = self.launch(tensor.gradient(gradient.size), gradient)
        if gradient.size != tensor.size:
            gradient = self.launch(tensor.gradient(), gradient)
        return gradient

    def backward(self, output: Tensor, gradient: Tensor) -> list[Tensor]:
        """Returns the gradients that are left: those of the weights and of the first input."""
        gradients = {output: gradient}
        for node in reversed(self._nodes):
            self.operator = node.operator
            given = [gradients.pop(tensor) for tensor in node.outputs]
            made = [
                (tensor, self._fit(result, tensor))
                for tensor, result in zip(node.inputs, node.backward(*given), strict=True)
                if result and self.varies(tensor)
            ]
            self.hold(*given, *node.saved)
            for tensor, result in made:
                earlier = gradients.get(tensor)
                gradients[tensor] = (
                    self.launch(tensor.gradient(), earlier, result) if earlier else result
                )
        return list(gradients.values())

    def timeline(self) -> list[Live]:
        """What is alive at each event."""
        spans: dict[Tensor, list[int]] = {}
        for index, event in enumerate(self.events):
            for tensor in event.writes:
                spans.setdefault(tensor.base or tensor, [index, index])
            for tensor in event.reads:
                if span := spans.get(tensor.base or tensor):
                    span[1] = index
        changes = {part: [0] * (len(self.events) + 1) for part in Live._fields}
        for tensor, (born, last_read) in spans.items():
            changes[tensor.part][born] += tensor.bytes
            changes[tensor.part][last_read + 1] -= tensor.bytes
        return [Live(*parts) for parts in zip(*map(accumulate, changes.values()), strict=True)][:-1]
