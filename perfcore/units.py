"""Base units as text. Everything else in the package keeps seconds, bytes and FLOPs."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

UNKNOWN = "–"
_ENDINGS = ("_flops_per_s", "_bytes_per_s", "_bytes", "_s")
_ACRONYMS = {
    word.lower(): word for word in ("CPU", "GPU", "GPUs", "TTFT", "TPOT", "MFU", "KV", "FLOPs")
}
_PREFIXES = {
    prefix: base**power
    for power, letter in enumerate("kMGT", 1)
    for prefix, base in ((letter, 1000), (f"{letter.upper()}i", 1024))
}
# 4096, 4096.0, 4.096e3 or 1.5 Mi. Not 4.000, whose zeros could be a thousands group.
_PLAIN = re.compile(r"\+?[0-9]{1,30}(\.0{1,2}|(\.[0-9]{1,20})?e\+?[0-9]{1,2})?")
_PREFIXED = re.compile(r"\+?([0-9]{1,30}(?:\.[0-9]{1,20})?)\s*([kmgt]i?)")
_LARGEST_PLAIN_COUNT = 2**20 - 1  # sequence lengths and matrix edges are known by their digits


def number(value: float) -> str:
    """Three significant digits, without an exponent where a plain number is readable."""
    if abs(value) >= 999.5:
        return f"{value:,.0f}"
    return f"{value:.3g}"


def _scaled(value: float | None, units: Sequence[tuple[float, str]]) -> str:
    if value is None:
        return UNKNOWN
    if value == 0:
        return "0"
    scale, unit = next((pair for pair in units if abs(value) >= pair[0] * 0.9995), units[-1])
    return f"{number(value / scale)} {unit}"


def _decimal(unit: str, largest: str) -> list[tuple[float, str]]:
    prefixes = ["", *"kMGTP"[: "kMGTP".index(largest) + 1]]
    return [(1000.0**power, prefix + unit) for power, prefix in enumerate(prefixes)][::-1]


def duration(time_s: float | None) -> str:
    return _scaled(time_s, [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"), (1e-12, "ps")])


def size(size_bytes: float | None) -> str:
    return _scaled(size_bytes, _decimal("B", "P"))


def work(flops: float | None) -> str:
    return _scaled(flops, _decimal("FLOP", "P"))


def rate(flops_per_s: float | None) -> str:
    return _scaled(flops_per_s, _decimal("FLOP/s", "T"))


def bandwidth(bytes_per_s: float | None) -> str:
    return _scaled(bytes_per_s, _decimal("B/s", "G"))


def count(amount: int, singular: str, plural: str = "") -> str:
    return f"{amount:,} {singular if amount == 1 else plural or singular + 's'}"


def percent(share: float | None) -> str:
    if share is None:
        return UNKNOWN
    return f"{share:.1%}" if abs(share) < 0.0995 else f"{share:.0%}"


def times(ratio: float) -> str:
    if ratio >= 9.95:
        return f"{ratio:,.0f}×"
    return f"{ratio:.1f}×" if ratio >= 1.95 else f"{ratio:.2f}×"


def exact(amount: int, *, in_bytes: bool = False) -> str:
    """A whole number as short as it can be typed without loss: 4096, 64 Mi, 128 MB, 3 GiB."""
    unit = "B" * in_bytes
    if in_bytes or amount > _LARGEST_PLAIN_COUNT:
        for prefix, scale in reversed(_PREFIXES.items()):
            if amount and amount % scale == 0 and amount // scale < 10_000:
                return f"{amount // scale} {prefix}{unit}"
    return f"{amount} {unit}".strip()


def parse_exact(text: str, *, in_bytes: bool = False) -> int | None:
    """What `exact` writes, in any case, with or without the space. None if it is not whole."""
    text = text.strip().lower()
    text = text.removesuffix("b").rstrip() if in_bytes else text
    if match := _PREFIXED.fullmatch(text):
        scale = next(n for prefix, n in _PREFIXES.items() if prefix.lower() == match[2])
        numerator, denominator = Decimal(match[1]).as_integer_ratio()
        numerator *= scale
    elif _PLAIN.fullmatch(text):
        numerator, denominator = Decimal(text).as_integer_ratio()
    else:
        return None
    return None if numerator % denominator else numerator // denominator


_BY_UNIT: dict[str, Callable[[Any], str]] = {
    "_flops_per_s": rate,
    "_bytes_per_s": bandwidth,
    "_per_s": number,
    "_bytes": size,
    "_flops": work,
    "_s": duration,
    "_share": percent,
    "_ratio": times,
}


def by_name(name: str, value: Any) -> str:
    """A figure in the unit that its name ends in."""
    if value is None or isinstance(value, str):
        return UNKNOWN if value is None else value
    for ending, shown in _BY_UNIT.items():
        if f"_{name}".endswith(ending):
            return shown(value)
    return f"{value:,}" if isinstance(value, int) else number(value)


def title(name: str) -> str:
    """A field's name for a reader, without its unit."""
    ending = next((ending for ending in _ENDINGS if name.endswith(ending)), "")
    return " ".join(_ACRONYMS.get(word, word) for word in name.removesuffix(ending).split("_"))


def clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"
