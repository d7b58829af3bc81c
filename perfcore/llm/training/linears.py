"""A linear layer on a tape: trained whole, or frozen, perhaps quantized, under a LoRA adapter."""

from functools import partial

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Elementwise
from perfcore.llm.blocks import Matrix
from perfcore.llm.training.adapters import is_expert, is_module, rank_of
from perfcore.llm.training.operators import Operators
from perfcore.llm.training.setup import Packed, Setup, Style
from perfcore.llm.training.tape import FP32, Shape, Tensor

_ADAPTERS, DEQUANTIZING, _CASTS = "LoRA adapters", "dequantization", "autocast copies"
_SCALED_BLOCK = 64  # weights


class Linears(Operators):
    def __init__(self, style: Style, setup: Setup, packed: Packed | None) -> None:
        super().__init__(setup)
        self.style, self._packed = style, packed

    def _dequantize(self, stored: Tensor, elements: int, size: int) -> Tensor:
        """The scales, themselves quantized, and then a whole copy that lives for one GEMM."""
        outer, self.operator = self.operator, DEQUANTIZING
        scales = Tensor(ceil_div(elements, _SCALED_BLOCK), FP32, "copies")
        scales = self.launch(scales.like(), self.launch(scales, opaque=True), opaque=True)
        weight = Tensor(elements, size, "copies", constant=True)
        unpack = Shape(Elementwise("unpack 16", elements), ())
        self.launch(weight, stored, scales, shape=unpack, opaque=True)
        self.operator = outer
        return weight

    def _merge(self, weight: Tensor, matrix: Matrix, rank: int) -> Tensor:
        """peft adds B · A to a copy of a bare parameter, which then gets a whole gradient."""
        self.operator = _ADAPTERS
        a, b = (
            self.cast(self.weight(matrix.stored * rank * side, FP32, adapter=True), weight.size)
            for side in (matrix.inputs, matrix.outputs)
        )
        merged = self.launch(Tensor(weight.elements, weight.size, "copies"), weight, opaque=True)
        return self.matmul(b, a, merged, (matrix.inputs, rank), matrix.stored)

    def _base(self, x: Tensor, matrix: Matrix, part: str, rank: int) -> tuple[Tensor, bool]:
        """Its output, and whether it is quantized. Autocast passes over experts."""
        elements, packed = matrix.inputs * matrix.outputs * matrix.stored, self._packed
        size = self.weight_size if is_expert(matrix) else self.matmul_size
        gemms, remake = "logits GEMM" if part == "logits" else "layer GEMMs", None
        quantized = packed is not None and (
            packed.experts if is_expert(matrix) else packed.linears and is_module(matrix)
        )
        if packed and quantized:
            stored = self.weight(ceil_div(elements * packed.stored_bytes, packed.parameters), 1)
            weight = (remake := partial(self._dequantize, stored, elements, size))()
        else:
            weight = self.weight(elements)
        if rank and not is_module(matrix):
            weight, remake = self._merge(weight, matrix, rank), None
        self.operator = _CASTS
        weight, narrow = self.cast(weight, size), self.cast(x, size)
        self.operator = gemms
        y = Tensor(self.seq * matrix.used * matrix.outputs, size, part)
        self.matmul(narrow, weight, y, (matrix.outputs, matrix.inputs), matrix.stored, remake)
        # A bias is added inside the product, and its gradient is a sum over the tokens.
        if matrix.bias and self.varies(bias := self.weight(matrix.outputs * matrix.stored)):
            self.record([y, bias], [y], lambda grad: [grad, self.launch(bias.gradient(), grad)])
        self.operator = _CASTS
        return (self.cast(y, x.size) if quantized else y), quantized

    def _adapt(self, x: Tensor, y: Tensor, matrix: Matrix, rank: int, *, quantized: bool) -> Tensor:
        """y + B(A(x)) · scaling.

        peft casts x to the adapter's fp32 and autocast casts it back, so each adapter saves a copy
        of its own. On a quantized layer peft skips that cast, and clones y. Inductor drops both.
        """
        self.operator, size = _ADAPTERS, self.matmul_size
        if not self.setup.compiled:
            x, y = (x, self.copy(y, strided=False)) if quantized else (self.cast(x, FP32), y)
        low = x
        for inputs, outputs in ((matrix.inputs, rank), (rank, matrix.outputs)):
            factor = self.cast(self.weight(inputs * outputs, FP32, adapter=True), size)
            out = Tensor(self.seq * outputs, size)
            low = self.matmul(self.cast(low, size), factor, out, (outputs, inputs))
        y = self.add(y, self.scale(low))
        self.hold(x)
        return y

    def linear(self, x: Tensor, matrix: Matrix, part: str = "activations") -> Tensor:
        """Autocast copies the input for each layer that reads it."""
        outer, rank = self.operator, rank_of(matrix, self.style, self.setup)
        y, quantized = self._base(x, matrix, part, rank)
        if rank and is_module(matrix):
            y = self._adapt(x, y, matrix, rank, quantized=quantized)
        self.hold(x)
        self.operator = outer
        return y
