"""PyTorch's operators on a tape: what each launches, saves, and launches again going backward."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.counts.matmul import ceil_div, round_up
from perfcore.costmodel.kernels import FusedAttention, Gemm
from perfcore.costmodel.steps.changes import ALIGNMENT
from perfcore.llm.training.setup import Setup
from perfcore.llm.training.tape import FP32, Shape, Tape, Tensor

_SHARED_BYTES = 48 * 1024


class Operators(Tape):
    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup, self.seq = setup, setup.seq
        self.weight_size, self.matmul_size = setup.stored.weight_bytes, setup.stored.matmul_bytes
        self.weights: list[Tensor] = []
        self.autocast_cache: list[Tensor] = []  # lives until the forward pass ends
        self._casts: dict[tuple[Tensor, int], Tensor] = {}

    def forget(self) -> None:
        super().forget()
        self._casts.clear()

    def weight(self, elements: int, size: int = 0, *, adapter: bool = False) -> Tensor:
        frozen = self.setup.lora_rank > 0 and not adapter
        self.weights.append(Tensor(elements, size or self.weight_size, "weights", constant=frozen))
        return self.weights[-1]

    def copy(self, x: Tensor, *, size: int = 0, times: int = 1, strided: bool = True) -> Tensor:
        """A cast, a change of layout or a repetition."""
        y = x.like(size=size, elements=x.elements * times)
        if x.part == "weights":
            y = replace(y, part="copies")
            self.autocast_cache += [y] * self.varies(x)
        self.launch(y, x, strided=strided and y.size == x.size)
        self.record([x], [y], lambda grad: [grad])
        return y

    def cast(self, x: Tensor, size: int) -> Tensor:
        """Compiled code makes each cast once."""
        if x.size != size and not (self.setup.compiled and (x, size) in self._casts):
            self._casts[x, size] = self.copy(x, size=size)
        return self._casts.get((x, size), x)

    def widened(self, x: Tensor) -> Tensor:
        """The input of an operator that autocast runs in fp32."""
        return self.cast(x, FP32) if self.setup.autocast else x

    def shift(self, x: Tensor) -> Tensor:
        """x plus a number."""
        y = self.launch(x.like(), x)
        self.record([x], [y], lambda grad: [grad])
        return y

    def scale(self, x: Tensor) -> Tensor:
        """x times a number."""
        y = self.launch(x.like(), x)
        self.record([x], [y], lambda grad: [self.launch(x.gradient(), grad)])
        return y

    def unary(self, x: Tensor, *, saves_output: bool = False, kernels: int = 1) -> Tensor:
        """A function whose gradient takes `kernels` passes, the last of which reads `grad`."""
        y = self.launch(x.like(), x)
        saved = y if saves_output else x

        def backward(grad: Tensor) -> list[Tensor]:
            slopes = [saved]
            for _ in range(kernels - 1):
                slopes.append(self.launch(x.gradient(), slopes[-1]))
            result = self.launch(x.gradient(), grad, slopes[-1])
            self.hold(*slopes)  # temporaries of one C++ expression
            return [result]

        self.record([x], [y], backward, [saved])
        return y

    def power(self, x: Tensor) -> Tensor:
        return self.unary(self.widened(x), kernels=3)  # grad · (n · x^(n-1))

    def softmax(self, x: Tensor, width: int, *, log: bool = False) -> Tensor:
        rows = Shape(builtin_softmax(x.elements, width), ("elements",))
        kept = width * FP32 <= _SHARED_BYTES  # a longer row is read again for each sum over it
        y = self.launch(x.like(), *[x] * (1 if kept else 3), shape=rows)

        def backward(grad: Tensor) -> list[Tensor]:
            # Unless it is of a logarithm, the product is a tensor of its own on CUDA.
            product = grad if log else self.launch(x.gradient(), grad, y)
            return [self.launch(x.gradient(), *[product] * (1 if kept else 2), y, shape=rows)]

        self.record([x], [y], backward, [y])
        return y

    def dropout(self, x: Tensor, active: bool) -> Tensor:
        if not active:
            return x
        mask = self.receive(x.like(size=1))
        y = self.launch(x.like(), x, mask)
        self.record([x], [y], lambda grad: [self.launch(x.gradient(), grad, mask)], [mask])
        return y

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        y = self.launch(a.like(size=max(a.size, b.size)), a, b)
        self.record([a, b], [y], lambda grad: [grad, grad])
        return y

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """`b` may be broadcast. Each factor is saved for the other's gradient."""
        y = self.launch(a.like(size=max(a.size, b.size)), a, b)
        inputs = [x for x in (a, b) if self.varies(x)] or [a]
        saved = [b if x is a else a for x in inputs]
        self.record(
            inputs, [y], lambda grad: [self.launch(y.like(), grad, t) for t in saved], saved
        )
        return y

    def reduce(self, x: Tensor, elements: int) -> Tensor:
        y = self.launch(x.like(elements=elements), x)
        self.record([x], [y], lambda grad: [self.launch(x.gradient(), grad)])
        return y

    def slice(self, x: Tensor, elements: int) -> Tensor:
        """A view, whose gradient is copied into a whole tensor of zeros."""

        def backward(grad: Tensor) -> list[Tensor]:
            zeros = self.launch(x.gradient())
            self.launch(zeros.view(elements), grad)
            return [zeros]

        self.record([x], [y := x.view(elements)], backward)
        return y

    def split(self, x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        views = [x.view(elements) for elements in sizes]
        self.record([x], views, lambda *grads: [self.launch(x.gradient(), *grads)])
        return views

    def concatenate(self, *pieces: Tensor) -> Tensor:
        y = Tensor(sum(p.elements for p in pieces), max(p.size for p in pieces))
        self.launch(y, *pieces)
        self.record(pieces, [y], lambda grad: [grad.view(p.elements) for p in pieces])
        return y

    def gemm(self, m: int, n: int, k: int, size: int, layout: str, stacked: int = 1) -> Gemm:
        """Inductor pads the rows that tensor cores would find misaligned."""
        if self.setup.compiled and size < FP32:
            n, k = (round_up(side, ALIGNMENT) if side > ALIGNMENT else side for side in (n, k))
        return Gemm(m, n, k, "fp32" if size == FP32 else "bf16", layout, stacked)

    def matmul(
        self,
        a: Tensor,
        b: Tensor,
        y: Tensor,
        sizes: tuple[int, int],
        stacked: int = 1,
        remake: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """`stacked` products whose N and K are `sizes`. Each operand is saved for the other's
        gradient, unless `remake` makes `b` again.

        The batch adds to the rows that weights multiply, and otherwise to the stack.
        """
        (n, k), shared, flops = sizes, not b.grows, 2 * y.elements * sizes[1]
        m, for_a, for_b = ceil_div(y.elements, n * stacked), self.varies(a), self.varies(b)

        def product(out: Tensor, *reads: Tensor, mnk: tuple[int, int, int], rows: str) -> Tensor:
            gemm = self.gemm(*mnk, y.size, "nt" if out is y else "nn", stacked)
            growing = ((rows if shared else "batch"),) * (y.grows or a.grows)
            return self.launch(out, *reads, flops=flops, shape=Shape(gemm, growing))

        def backward(grad: Tensor) -> list[Tensor | None]:
            weight = remake() if remake else b
            return [
                product(a.gradient(), grad, weight, mnk=(m, k, n), rows="m") if for_a else None,
                product(b.gradient(), grad, a, mnk=(n, k, m), rows="k") if for_b else None,
            ]

        if for_a and not remake:  # a checkpoint runs until this weight is saved
            self._needed = len(self.events)
        product(y, a, b, mnk=(m, n, k), rows="m")
        self.record([a, b], [y], backward, [a] * for_b + [b] * (for_a and not remake))
        return y

    def fused(
        self,
        inputs: Sequence[Tensor],
        y: Tensor,
        saved: Sequence[Tensor],
        flops: tuple[float, float] = (0, 0),
        workspace_bytes: int = 0,
        attend: FusedAttention | None = None,
        opaque: bool = True,
    ) -> Tensor:
        """One kernel each way. `flops` are forward and backward; the workspace is backward's."""
        there, back = (
            attend and Shape(attend._replace(backward=way), ("heads",)) for way in (False, True)
        )
        self.launch(y, *inputs, flops=flops[0], shape=there, opaque=opaque)

        def backward(grad: Tensor) -> list[Tensor]:
            first, *rest = [tensor.gradient() for tensor in inputs]
            written = [self.receive(t) for t in (*rest, Tensor(workspace_bytes, 1))]
            self.launch(first, grad, *saved, *written, flops=flops[1], shape=back, opaque=opaque)
            return [first, *rest]

        self.record(inputs, [y], backward, saved)
        return y
