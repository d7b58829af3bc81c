"""A typed guess as a number in base units."""

import math
import operator
import re
from typing import Literal

from perfcore import units
from perfcore.errors import InputError

Unit = Literal["time", "ratio", "count", "share"]

_LONGEST_GUESS = 40
_RANGE = (1e-12, 1e15)
_FILLER = re.compile(r"^(about|around|roughly|maybe|~|≈|=|\+|x|×|\s)+|[.!?\s]+$")
_GUESS = re.compile(r"(?P<number>[0-9.,][0-9.,'_ /^]*(e[+-]?[0-9]+)?)(?P<unit>\D*)")
# 1,500.5 and 1 500, or else 1.500,5 and 1.500.000. A lone 1.500 is one and a half.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}([,'_ ])[0-9]{3}(\1[0-9]{3})*([.,][0-9]*)?")
_DOTTED = re.compile(r"[1-9][0-9]{0,2}(\.)[0-9]{3}((\.[0-9]{3})+|(\.[0-9]{3})*,[0-9]*)")
_MULTIPLES = {"": 1.0, "k": 1e3, "ki": 2.0**10, "thousand": 1e3, "m": 1e6, "million": 1e6}
# What may follow the digits, less a last s: "ms" is "m" here, and "s" is "".
_SECONDS = {"": 1.0, "sec": 1.0, "second": 1.0, "m": 1e-3, "msec": 1e-3, "millisecond": 1e-3}
_SECONDS |= dict.fromkeys(("u", "µ", "μ", "usec", "microsecond"), 1e-6)
_SECONDS |= {"n": 1e-9, "nanosecond": 1e-9}
_WORDS = {
    "ratio": r"(x|×|times|-?fold)? ?(as long|as fast|longer|faster|slower)?",
    "count": r"(kernel|operator|op|token)s?|launch(es)?",
    "share": r"%|per ?cent",
}
HOW = {
    "time": "in µs, or with a unit such as ms",
    "ratio": "as a factor",
    "count": "as a number",
    "share": "in percent",
}


def _number(text: str) -> float:
    """Also 4/3 and 2^15. A comma that does not group thousands is a decimal point."""
    for sign, operation in (("/", operator.truediv), ("^", math.pow)):
        if sign in text:
            return float(operation(*map(_number, text.split(sign, 1))))
    if grouped := _GROUPED.fullmatch(text.strip()) or _DOTTED.fullmatch(text.strip()):
        text = text.replace(grouped[1], "")
    return float(text.replace(",", "."))


def _scale(ending: str, unit: Unit) -> float | None:
    if unit == "time":
        if ending in ("m", "u", "n"):  # minutes, or a slip
            return None
        return _SECONDS.get(ending.removesuffix("s")) if ending else 1e-6
    scale = _MULTIPLES.get(re.sub(f"({_WORDS[unit]})$", "", ending).strip())
    return scale and (scale / 100 if unit == "share" else scale)


def read(text: str, unit: Unit) -> float:
    """The error's message is a hint, which does not quote `text`."""
    text, how = _FILLER.sub("", " ".join(text[:1000].lower().split())), HOW[unit]
    if not text:
        raise InputError(f"Type a guess first, {how}. A rough one will do.")
    if text[0] in "-−":
        raise InputError(f"The answer is above zero. Type it {how}.")
    try:
        found = _GUESS.fullmatch(text) if len(text) <= _LONGEST_GUESS else None
        value = _number(found["number"] if found else "")
    except (ValueError, ArithmeticError):
        raise InputError(f"That is not one number. Type it in digits, {how}.") from None
    assert found
    if (scale := _scale(found["unit"].strip(), unit)) is None:
        raise InputError(f"That unit does not fit the question. Type your guess {how}.")
    if unit == "share" and "/" in text and not found["unit"]:
        scale = 1.0  # a fraction is not in percent
    if not value:
        raise InputError(f"The answer is above zero. Type it {how}.")
    if not _RANGE[0] <= value * scale <= _RANGE[1]:
        raise InputError(f"That is far outside what a computer does. Type your guess {how}.")
    return value * scale


def is_reversed(text: str, question: str) -> bool:
    """Whether a factor is one of speed where the question asks for one of time, or the reverse."""
    return bool(re.search("long|slow" if "as fast" in question else "fast", text.lower()))


def shown(value: float, unit: Unit) -> str:
    if unit == "time":
        return units.duration(value)
    if unit == "share":
        return f"{units.number(100 * value)}%"
    return units.times(value) if unit == "ratio" and value >= 0.1 else units.number(value)
