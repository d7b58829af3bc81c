"""How weights and the cache are stored, and which unit multiplies them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.dtypes import DTYPE_BYTES
from perfcore.llm.blocks import Matrix

CACHE_DTYPES = ("bf16", "fp8")

# Quantized checkpoints leave these alone: their errors change which expert or token is picked.
_NOT_QUANTIZED = ("router", "shared gate")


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
    "fp4": WeightFormat(
        4, 8, 16, "4 bits a weight and an fp8 scale per 16; beside experts, attention stays in bf16"
    ),
}


@cache
def role_of(name: str) -> str:
    """Of a linear layer, by our name for it or a checkpoint's. Those of a role share a format."""
    words = name.lower().replace("lm_head", "logits")
    roles = ("logits", "shared", "expert", "mlp")
    return next((role for role in roles if role in words), "mixer")


@dataclass(frozen=True)
class Checkpoint:
    """How a quantized checkpoint stores the linear layers of each role."""

    weights: str  # the format of most of them
    roles: tuple[tuple[str, str, float], ...]  # a role, its format, and its mean bits with scales


@dataclass(frozen=True)
class Precision:
    weights: str = "bf16"
    cache: str = "bf16"
    dtype: str = "bf16"  # of the activations, and of whatever is not quantized
    has_fp8: bool = True
    has_fp4: bool = True
    plain_roles: tuple[str, ...] = ("logits",)  # that stay in 16 bits
    checkpoint: Checkpoint | None = None  # its own layout, in place of the format's usual one

    @property
    def element_bytes(self) -> int:
        return DTYPE_BYTES[self.dtype]

    def _stored(self, matrix: Matrix) -> tuple[str, float | None]:
        """Its format, and its bits a weight where a checkpoint gives them."""
        role = role_of(matrix.name)
        if matrix.name in _NOT_QUANTIZED:
            return "bf16", None
        if self.checkpoint:
            own = (each[1:] for each in self.checkpoint.roles if each[0] == role)
            return next(own, ("bf16", None))
        return "bf16" if role in self.plain_roles else self.weights, None

    def _format(self, matrix: Matrix) -> str:
        return self._stored(matrix)[0]

    def matrix_bytes(self, matrix: Matrix) -> int:
        """One copy, with its scales and its bias."""
        name, mean_bits = self._stored(matrix)
        if mean_bits:
            bits = round(matrix.outputs * matrix.inputs * mean_bits)
        elif name == "bf16":
            return matrix.parameters_each * self.element_bytes
        else:
            stored = WEIGHT_FORMATS[name]
            groups = ceil_div(matrix.inputs, stored.group or matrix.inputs)
            bits = matrix.outputs * (matrix.inputs * stored.bits + groups * stored.scale_bits)
        return ceil_div(bits, 8) + matrix.bias * matrix.outputs * self.element_bytes

    def multiplies(self, weights: str) -> bool:
        """Whether the card has tensor cores for that floating-point format."""
        return {"fp8": self.has_fp8, "fp4": self.has_fp4}.get(weights, False)

    def widens(self, matrix: Matrix) -> bool:
        return self._format(matrix) not in ("bf16", self.unit(matrix))

    def integer_bits(self, matrix: Matrix) -> int | None:
        name = self._format(matrix)
        return WEIGHT_FORMATS[name].bits if name.startswith("int") else None

    def unit(self, matrix: Matrix) -> str:
        """Integer weights are widened inside the kernel, so they save traffic but no arithmetic."""
        return name if self.multiplies(name := self._format(matrix)) else self.dtype

    @property
    def substitutions(self) -> tuple[str, ...]:
        """What the card lacks, and what stands in. Each clause follows the card's name."""
        clauses = []
        if self.dtype != "bf16":
            clauses.append(f"lacks bf16, so {self.dtype} stands in")
        if (name := self.weights).startswith("fp") and not self.multiplies(name):
            widened = f"{name} weights are widened and multiplied in {self.dtype}"
            clauses.append(f"lacks {name}, so {widened}")
        if self.cache == "fp8" and not self.has_fp8:
            clauses.append("lacks fp8, so an fp8 cache needs a kernel that converts it in software")
        return tuple(clauses)


def precision_on(units: Collection[str], weights: str, cache: str) -> Precision:
    """For a card that has arithmetic `units`."""
    return Precision(
        weights, cache, "bf16" if "bf16" in units else "fp16", "fp8" in units, "fp4" in units
    )
