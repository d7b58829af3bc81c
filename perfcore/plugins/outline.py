"""What a child tells its parent about a plugin. Nothing here needs torch."""

import ast
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from perfcore.analysis.explain import explain
from perfcore.analysis.rows import Row
from perfcore.costmodel.aten.call import UNKNOWN_DTYPE
from perfcore.costmodel.kernels import Cost
from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param, Variant
from perfcore.findings import Finding

NO_UNIT = UNKNOWN_DTYPE
REQUIRED = "(required)"  # the default of an argument that has none


class LiteralParam(Param):
    """An argument of a model's function that is no slider: any number, None or text."""

    @property
    def is_text(self) -> bool:
        return True

    def parse(self, value: object) -> Any:
        text = str(value).strip()
        if isinstance(self.default, str) and self.default != REQUIRED:
            return text
        try:
            literal = ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            literal = text
        is_number = isinstance(literal, int) or (type(literal) is float and math.isfinite(literal))
        if isinstance(self.default, int | float) and not is_number:
            raise InputError(f"{self.name} must be a number, got {quoted(value)}")
        return literal if is_number or literal is None else text


class Outline(NamedTuple):
    name: str
    summary: str
    params: tuple[Param, ...]
    variants: tuple[Variant, ...]  # the reference first
    place: str


class Origin(NamedTuple):
    kind: str  # stated, counted, assumed or unknown
    text: str


@dataclass(frozen=True, kw_only=True)
class CountedCost(Cost):
    """A figure whose origin is unknown is a placeholder, and is never shown."""

    flops_origin: Origin
    traffic_origin: Origin
    least_bytes: int = 0  # the inputs plus the outputs
    by_operator: bool = False  # otherwise it is taken for one kernel
    precision: str = "fp32"  # the coarsest that the reference uses
    needs: str = ""  # "triton" or "gpu"
    refusal: str = ""  # why it cannot run at this point
    printed: str = ""


def knows_flops(row: Row) -> bool:
    return not isinstance(row.cost, CountedCost) or row.cost.flops_origin.kind != "unknown"


def knows_bytes(row: Row) -> bool:
    return not isinstance(row.cost, CountedCost) or row.cost.traffic_origin.kind != "unknown"


def with_origins(row: Row, record: dict[str, Any]) -> dict[str, Any]:
    """A row's export, saying where a plugin's counts came from, and null where they are unknown."""
    if not isinstance(cost := row.cost, CountedCost):
        return record
    unknown = [] if knows_flops(row) else ["flops"]
    unknown += [] if knows_bytes(row) else ["traffic_bytes", "predicted_memory_bytes"]
    origins = {"flops_origin": cost.flops_origin.kind, "traffic_origin": cost.traffic_origin.kind}
    return record | dict.fromkeys(unknown) | origins


def limit_of(row: Row) -> Finding:
    """`explain`'s finding, or why a plugin's row can have none."""
    if row.status != "ok" or row.cost.unit != NO_UNIT:
        return explain(row)
    known = {"flops": knows_flops(row), "traffic_bytes": knows_bytes(row)}
    said = "There is no roofline or prediction for {subject}"
    if lacking := [name for name, is_known in known.items() if not is_known]:
        return row.case.finding("uncounted", said + " until you state {lacking}.", lacking=lacking)
    return row.case.finding("no peak", said + ": no peak is known for its data type.")


def origin_lines(rows: Sequence[Row]) -> list[tuple[str, str]]:
    """What each count is of, and where it came from. Nothing for a built-in experiment."""
    lines: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        if isinstance(cost := row.cost, CountedCost) and row.status != "unsupported":
            lines.setdefault(("FLOPs", cost.flops_origin.text), {})
            lines.setdefault(("Bytes of ", cost.traffic_origin.text), {})[row.variant] = None
            if cost.printed:
                lines[f"Time of {row.variant}", f"includes printing: {cost.printed}"] = {}
    return [(what + ", ".join(variants), text) for (what, text), variants in lines.items()]
