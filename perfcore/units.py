"""Base units as text. Everything else in the package keeps seconds, bytes and FLOPs."""

from collections.abc import Sequence

UNKNOWN = "–"
_ENDINGS = ("_flops_per_s", "_bytes_per_s", "_bytes", "_s")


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


def title(name: str) -> str:
    """A field's name for a reader, without its unit."""
    ending = next((ending for ending in _ENDINGS if name.endswith(ending)), "")
    return name.removesuffix(ending).replace("_", " ").replace("cpu", "CPU").replace("gpu", "GPU")


def clipped(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"
