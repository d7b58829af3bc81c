"""PyTorch's operators on a tape: what each launches, saves, and launches again going backward."""

from collections.abc import Sequence
from dataclasses import replace

from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import FusedAttention, Gemm
from perfcore.llm.blocks import Matrix
from perfcore.llm.training.setup import Precision
from perfcore.llm.training.tape import FP32, Shape, Tape, Tensor

_SHARED_BYTES = 48 * 1024


class Operators(Tape):
    def __init__(self, precision: Precision, seq: int) -> None:
        super().__init__()
        self.seq = seq
        self.weight_size, self.matmul_size = precision.weight_bytes, precision.matmul_bytes
        self.autocast_cache: list[Tensor] = []  # lives until the forward pass ends

    def weight(self, elements: int) -> Tensor:
        return Tensor(elements, self.weight_size, "weights")

    def copy(self, x: Tensor, *, size: int = 0, times: int = 1) -> Tensor:
        """A cast, a change of layout or a repetition."""
        y = x.like(size=size, elements=x.elements * times)
        if x.part == "weights":
            self.autocast_cache.append(y := replace(y, part="copies"))
        self.record([x], [self.launch(y, x, strided=y.size == x.size)], lambda grad: [grad])
        return y

    def cast(self, x: Tensor, size: int) -> Tensor:
        return x if x.size == size else self.copy(x, size=size)

    def widened(self, x: Tensor) -> Tensor:
        """The input of an operator that autocast runs in fp32."""
        return self.cast(x, FP32) if self.weight_size > self.matmul_size else x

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
        inputs = [a] if b.constant else [a, b]
        self.record(inputs, [y], lambda grad: [grad] * len(inputs))
        return y

    def multiply(self, a: Tensor, b: Tensor) -> Tensor:
        """`b` may be broadcast. Each factor is saved for the other's gradient."""
        y = self.launch(a.like(size=max(a.size, b.size)), a, b)
        inputs, saved = ([a], [b]) if b.constant else ([a, b], [b, a])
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

    def matmul(
        self, a: Tensor, b: Tensor, y: Tensor, sizes: tuple[int, int], stacked: int = 1
    ) -> Tensor:
        """`stacked` products whose N and K are `sizes`. The batch adds to the rows that weights
        multiply, and otherwise to the stack."""
        (n, k), dtype, shared = sizes, "fp32" if y.size == FP32 else "bf16", not b.grows
        m, flops = ceil_div(y.elements, n * stacked), 2 * y.elements * k

        def shape(mnk: tuple[int, int, int], layout: str, rows: str) -> Shape:
            return Shape(Gemm(*mnk, dtype, layout, stacked), (rows if shared else "batch",))

        self.launch(y, a, b, flops=flops, shape=shape((m, n, k), "nt", "m"))

        def backward(grad: Tensor) -> list[Tensor]:
            return [
                self.launch(a.gradient(), grad, b, flops=flops, shape=shape((m, k, n), "nn", "m")),
                self.launch(b.gradient(), grad, a, flops=flops, shape=shape((n, k, m), "nn", "k")),
            ]

        self.record([a, b], [y], backward, [a, b])
        return y

    def linear(self, x: Tensor, matrix: Matrix, part: str = "activations") -> Tensor:
        """Autocast copies the input for each layer that reads it. It passes over experts."""
        outer, self.operator = self.operator, "autocast copies"
        size = self.weight_size if matrix.name.startswith("expert") else self.matmul_size
        weight = self.cast(self.weight(matrix.inputs * matrix.outputs * matrix.stored), size)
        x = self.cast(x, size)
        self.operator = "logits GEMM" if part == "logits" else "layer GEMMs"
        y = Tensor(self.seq * matrix.used * matrix.outputs, size, part)
        self.matmul(x, weight, y, (matrix.outputs, matrix.inputs), matrix.stored)
        if matrix.bias:  # added inside the product; its gradient is a sum over the tokens
            bias = self.weight(matrix.outputs * matrix.stored)
            self.record([y, bias], [y], lambda grad: [grad, self.launch(bias.gradient(), grad)])
        self.operator = outer
        return y

    def fused(
        self,
        inputs: Sequence[Tensor],
        y: Tensor,
        saved: Sequence[Tensor],
        flops: tuple[float, float] = (0, 0),
        workspace_bytes: int = 0,
        attend: FusedAttention | None = None,
    ) -> Tensor:
        """One kernel each way. `flops` are forward and backward; the workspace is backward's."""
        there, back = (
            attend and Shape(attend._replace(backward=way), ("heads",)) for way in (False, True)
        )
        self.launch(y, *inputs, flops=flops[0], shape=there)

        def backward(grad: Tensor) -> list[Tensor]:
            first, *rest = [tensor.gradient() for tensor in inputs]
            written = [self.receive(t) for t in (*rest, Tensor(workspace_bytes, 1))]
            return [self.launch(first, grad, *saved, *written, flops=flops[1], shape=back), *rest]

        self.record(inputs, [y], backward, saved)
        return y
