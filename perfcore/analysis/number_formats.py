"""A number that a user typed, as each format stores it."""

import math
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

from perfcore.costmodel.counts.formats import FORMATS, store
from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param
from perfcore.findings import Finding

NUMBER = Param("number", "Number", "0.1", "Such as 0.1, -3e-8, 1/3, pi, inf or nan", high=100)

_WRITTEN = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?|[0-9]+/0*[1-9][0-9]*")
_NAMED = {"pi": math.pi, "π": math.pi, "e": math.e, "nan": math.nan}
_NAMED |= dict.fromkeys(("inf", "infinity", "∞"), math.inf)
_OUTCOMES = {
    "underflow": "is too small for {formats}, and becomes zero",
    "subnormal": "is below the normal range of {formats}, and loses digits",
    "overflow": "is too large for {formats}",
    "exact": "is exact in {formats}",
}


def parse(text: str) -> Fraction | float:
    """Exactly as written, so that no rounding to fp64 comes first."""
    written = NUMBER.parse(text).lower().replace("−", "-")
    sign, digits = (-1, written[1:]) if written.startswith("-") else (1, written.removeprefix("+"))
    if digits in _NAMED:
        return sign * _NAMED[digits]
    if not _WRITTEN.fullmatch(digits):
        raise InputError(
            f"{quoted(text)} is not a number; write one like 0.1, -3e-8 or 1/3, with a point for "
            "decimals and an exponent of up to three digits"
        )
    return sign * Fraction(digits) or math.copysign(0, sign)


def records(number: Fraction | float) -> list[dict[str, Any]]:
    """`value` is text, since JSON has no infinity."""
    found = []
    for name, form in FORMATS.items():
        stored = store(number, form)
        has_error = math.isfinite(stored.value) and number
        found.append(
            {"format": name, **stored._asdict(), "value": repr(stored.value)}
            | {
                "relative_error": float(abs(Fraction(stored.value) / Fraction(number) - 1))
                if has_error
                else None,
                "smallest": form.smallest,
                "smallest_normal": form.smallest_normal,
                "largest": form.largest,
            }
        )
    return found


def as_text(found: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    figures = ("relative_error", "step", "smallest", "smallest_normal", "largest")
    return [
        {name: record[name] for name in ("format", "value", "outcome")}
        | {n.replace("_", " "): "–" if record[n] is None else f"{record[n]:.5g}" for n in figures}
        for record in found
    ]


def outcomes(found: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    """What becomes of the number, with the formats of each outcome together."""

    def those(outcome: str) -> list[str]:
        return [record["format"] for record in found if record["outcome"] == outcome]

    def finding(outcome: str, said: str, **figures: Any) -> Finding:
        return Finding("The number", outcome).with_detail(said, **figures)

    if those("special"):
        said = "An exponent of all ones marks infinity and NaN. fp8_e4m3 has NaN only."
        yield finding("special", said)
        return
    for outcome, said in _OUTCOMES.items():
        if formats := those(outcome):
            yield finding(outcome, f"{{subject}} {said}.", formats=formats)
    if rounded := [record for record in found if record["outcome"] == "rounded"]:
        worst = max(rounded, key=lambda record: record["relative_error"])
        said = "Within range, {format} rounds the number most, by {error:.5g} of itself."
        yield finding("rounded", said, format=worst["format"], error=worst["relative_error"])
    if "fp8_e4m3" in those("overflow"):
        said = "fp8_e4m3 has no infinity: a cast gives NaN, or 448 if it saturates."
        yield finding("saturation", said)
