"""What to change, found by predicting nearby shapes, narrower dtypes and the other variants."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perfcore import units
from perfcore.analysis.rows import Row
from perfcore.costmodel.counts.matmul import round_up
from perfcore.dtypes import DTYPES
from perfcore.errors import InputError
from perfcore.findings import Finding
from perfcore.results.types import Params, Point

_WORTHWHILE = 1.1
_AS_GOOD = 1.03  # a simpler change wins unless another beats it by this much
_MOST_ADDED = 1.3  # padding may grow a size by this much, or to one block
_MOST_TRIMMED = 0.95
_LABELS = {"m": "M", "n": "N", "k": "K"}


@dataclass(frozen=True, kw_only=True)
class Advice(Finding):
    """Its cause is the kind of change: pad, trim, dtype or variant."""

    point: Point  # with the change made

    def record(self) -> dict[str, Any]:
        changed = {"variant": self.point.variants[0], "params": self.point.params}
        return {"kind": self.cause, "text": self.text, "speedup": self.speedup} | changed


def _resized(verb: str, params: Params, sizes: Params) -> tuple[str, Params]:
    words = [
        f"{_LABELS.get(name, name)} from {params[name]} to {size}" for name, size in sizes.items()
    ]
    return f"{verb} {' and '.join(words)}", sizes


def _shapes(row: Row) -> Iterator[tuple[str, Params]]:
    """Padding, with the fewest sizes changed first; then trimming to just under a tile's edge."""
    params, blocks = row.case.params, row.experiment.size_blocks
    up, down = {}, {}
    for name, block in blocks.items():
        size = params[name]
        if size < (padded := round_up(size, block)) <= max(_MOST_ADDED * size, block):
            up[name] = padded
        if name != "k" and _MOST_TRIMMED * size <= (trimmed := size // 128 * 128) < size:
            down[name] = trimmed
    names = sorted(up, key=lambda name: name == "m")  # M never misaligns a row
    together = [names[:count] for count in range(2, len(names) + 1)]
    for subset in [[name] for name in names] + together:
        yield _resized("pad", params, {name: up[name] for name in subset})
    for name, size in down.items():
        yield _resized("trim", params, {name: size})
    if len(down) > 1:
        yield _resized("trim", params, down)


def _options(row: Row) -> Iterator[tuple[str, str, Params, str]]:
    for change, sizes in _shapes(row):
        yield change.partition(" ")[0], change, sizes, row.variant
    own = DTYPES.get(row.case.params.get("dtype", ""))
    for dtype in own.narrower if own else ():
        yield "dtype", f"use {dtype}", {"dtype": dtype}, row.variant
    for name in row.experiment.opening_variants(row.case.device):
        if name != row.variant:
            yield "variant", f"use {name}", {}, name


def _caveat(kind: str, row: Row, other: Row) -> str:
    if kind == "dtype" or other.variant in ("int8", "int4"):
        return ", at lower precision"
    less = 1 - other.cost.flops / row.cost.flops if row.cost.flops else 0
    return f", for {units.percent(less)} less work" if less > 0 else ""


def advise(row: Row, predict: Callable[[Sequence[Point]], list[Row]]) -> list[Advice]:
    """The best change of each kind that is worth making, best first."""
    if not row.modelled or row.predicted_s is None or not row.experiment.advises:
        return []
    best: dict[str, Advice] = {}
    speedups: dict[str, float] = {}
    for kind, change, changed, variant in _options(row):
        try:
            params = row.experiment.resolve(row.case.params | changed, row.case.device)
        except InputError:  # past a limit
            continue
        point = Point(row.experiment.name, params, (variant,), row.load)
        (other,) = predict([point])
        if other.status != "ok" or not other.predicted_s:
            continue
        speedup = row.predicted_s / other.predicted_s
        if kind == "dtype" and kind in best:  # the next narrower one only
            continue
        if speedup >= (_AS_GOOD * speedups[kind] if kind in best else _WORTHWHILE):
            advice = Advice(row.variant, kind, point=point)
            said = change + _caveat(kind, row, other)
            best[kind] = advice.with_change(said, row.predicted_s, other.predicted_s)
            speedups[kind] = speedup
    if {"pad", "trim"} <= best.keys() and speedups["trim"] < _WORTHWHILE * speedups["pad"]:
        del best["trim"]  # padding loses nothing
    return sorted(best.values(), key=lambda advice: -speedups[advice.cause])
