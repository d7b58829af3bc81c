"""How weights and the cache are stored, and which unit multiplies them."""

from collections.abc import Collection
from dataclasses import dataclass

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.dtypes import DTYPE_BYTES
from perfcore.llm.blocks import Matrix

CACHE_DTYPES = ("bf16", "fp8")

# Quantized checkpoints leave these alone: their errors change which expert or token is picked.
_NOT_QUANTIZED = ("logits", "router", "shared gate")


@dataclass(frozen=True)
class WeightFormat:
    bits: int
    scale_bits: int  # per group, a zero point included
    group: int | None  # inputs that share a scale; None is all those of one output
    description: str


WEIGHT_FORMATS = {
    "bf16": WeightFormat(16, 0, None, "16 bits a weight"),
    "fp8": WeightFormat(8, 32, None, "8 bits a weight and an fp32 scale per output"),
    "int8": WeightFormat(8, 16, None, "8 bits a weight and a 16-bit scale per output"),
    "int4": WeightFormat(
        4, 20, 128, "4 bits a weight, and a 16-bit scale and a 4-bit zero point per 128"
    ),
}


@dataclass(frozen=True)
class Precision:
    weights: str = "bf16"
    cache: str = "bf16"
    dtype: str = "bf16"  # of the activations, and of whatever is not quantized
    has_fp8: bool = True

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    def _format(self, matrix: Matrix) -> str:
        return "bf16" if matrix.name in _NOT_QUANTIZED else self.weights

    def matrix_bytes(self, matrix: Matrix) -> int:
        """One copy, with its scales and its bias."""
        if (name := self._format(matrix)) == "bf16":
            return matrix.parameters_each * self.element_bytes
        stored = WEIGHT_FORMATS[name]
        groups = ceil_div(matrix.inputs, stored.group or matrix.inputs)
        bits = matrix.outputs * (matrix.inputs * stored.bits + groups * stored.scale_bits)
        return ceil_div(bits, 8) + matrix.bias * matrix.outputs * self.element_bytes

    def integer_bits(self, matrix: Matrix) -> int | None:
        name = self._format(matrix)
        return WEIGHT_FORMATS[name].bits if name.startswith("int") else None

    def unit(self, matrix: Matrix) -> str:
        """Integer weights are widened inside the kernel, so they save traffic but no arithmetic."""
        return "fp8" if self._format(matrix) == "fp8" and self.has_fp8 else self.dtype

    @property
    def substitutions(self) -> tuple[str, ...]:
        """What the card lacks, and what stands in. Each clause follows the card's name."""
        clauses = []
        if self.dtype != "bf16":
            clauses.append(f"lacks bf16, so {self.dtype} stands in")
        if self.weights == "fp8" and not self.has_fp8:
            clauses.append(f"lacks fp8, so fp8 weights are widened and multiplied in {self.dtype}")
        if self.cache == "fp8" and not self.has_fp8:
            clauses.append("lacks fp8, so an fp8 cache needs a kernel that converts it in software")
        return tuple(clauses)


def precision_on(units: Collection[str], weights: str, cache: str) -> Precision:
    """For a card that has arithmetic `units`."""
    return Precision(weights, cache, "bf16" if "bf16" in units else "fp16", "fp8" in units)
