"""How weights and the cache are stored, and which unit multiplies them."""

from collections.abc import Collection
from dataclasses import dataclass

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.llm.blocks import Matrix

HALF_BYTES = 2  # activations, and whatever is not quantized
CACHE_DTYPES = ("bf16", "fp8")

# Quantized checkpoints leave these alone: their errors change which expert or token is picked.
_KEPT_IN_HALF = ("logits", "router", "shared gate")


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
    half: str = "bf16"  # the card's 16-bit unit
    has_fp8: bool = True

    def matrix_bytes(self, matrix: Matrix) -> int:
        """One copy, with its scales and its 16-bit bias."""
        stored = WEIGHT_FORMATS["bf16" if matrix.name in _KEPT_IN_HALF else self.weights]
        groups = ceil_div(matrix.inputs, stored.group or matrix.inputs)
        bits = matrix.outputs * (matrix.inputs * stored.bits + groups * stored.scale_bits)
        return ceil_div(bits, 8) + matrix.bias * matrix.outputs * HALF_BYTES

    def unit(self, matrix: Matrix) -> str:
        """Integer weights are widened inside the kernel, so they save traffic but no arithmetic."""
        in_fp8 = self.weights == "fp8" and self.has_fp8 and matrix.name not in _KEPT_IN_HALF
        return "fp8" if in_fp8 else self.half

    @property
    def substitutions(self) -> tuple[str, ...]:
        """What the card lacks, and what stands in. Each clause follows the card's name."""
        clauses = []
        if self.half != "bf16":
            clauses.append(f"lacks bf16, so {self.half} stands in")
        if self.weights == "fp8" and not self.has_fp8:
            clauses.append(f"lacks fp8, so fp8 weights are widened and multiplied in {self.half}")
        if self.cache == "fp8" and not self.has_fp8:
            clauses.append("lacks fp8, so an fp8 cache needs a kernel that converts it in software")
        return tuple(clauses)


def precision_on(units: Collection[str], weights: str, cache: str) -> Precision:
    """For a card that has arithmetic `units`."""
    return Precision(weights, cache, "bf16" if "bf16" in units else "fp16", "fp8" in units)
