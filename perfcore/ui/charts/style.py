"""What all charts share: colours, axes, and the chart itself."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from perfcore import units
from perfcore.analysis.rows import Row

Spec = dict[str, Any]

GREY = "#8a9099"  # readable on both themes
BLUE, ORANGE, GREEN, PURPLE, RED = "#2f7ed8", "#e8710a", "#1b9e77", "#9c6ade", "#d6455d"
GOLD, TEAL, BROWN = "#c9a227", "#17a9c7", "#a0694b"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, RED)
WIDE_PALETTE = (GOLD, *PALETTE, TEAL, BROWN, GREY, "#e377c2", "#7fb800")
SHAPES: tuple[str, ...] = ("circle", "diamond", "square", "triangle-up", "triangle-down", "cross")
SHAPES += ("triangle-left", "triangle-right")
DASH = [6, 4]
_SUBTITLE_CHARACTERS = 80  # a longer line would squeeze the plot in a narrow window

# Ours is always orange, a second one of ours red, the library's blue, and the slow way purple.
_VARIANT_COLOURS = {
    "int8": ORANGE,
    **dict.fromkeys(("cuda", "triton_paged", "int4"), RED),
    "triton_pointers": GOLD,
    **dict.fromkeys(("eager", "naive", "uncached", "untiled", "int4_simple"), PURPLE),
    **dict.fromkeys(("compiled", "cudnn", "cached_eager", "torch_int4"), GREEN),
}


def _lines(key: str) -> list[str]:
    """Broken between sentences, where they are short enough."""
    lines: list[str] = []
    for sentence in re.split(r"(?<=\.) ", key):
        if lines and len(lines[-1]) + len(sentence) < _SUBTITLE_CHARACTERS:
            lines[-1] += f" {sentence}"
        else:
            lines += textwrap.wrap(sentence, _SUBTITLE_CHARACTERS)
    return lines


@dataclass(frozen=True)
class Chart:
    title: str
    key: str  # how to read the marks
    spec: Spec
    data: pd.DataFrame
    origin: str = ""  # shown in place of the source where nothing on the chart is measured

    @property
    def empty(self) -> bool:
        return "y" in self.data and bool(self.data["y"].isna().all())

    def titled(self, source: str) -> Spec:
        """The spec under its title, where its numbers come from, and its key."""
        subtitle = [self.origin or source, *_lines(self.key)]
        title = {"text": self.title, "subtitle": subtitle, "anchor": "start", "offset": 8}
        return {**self.spec, "title": {**title, "subtitleColor": GREY}}


@dataclass(frozen=True)
class Axis:
    title: str
    log: bool = False
    unit: str | None = None  # if set, labels take SI prefixes: 10µs, 1GB
    base: int = 10
    labels: str = ",~f"  # their d3 format, where there is no unit
    zero: bool = True  # whether a linear axis reaches zero
    names: bool = False  # categories in order of appearance, or whole numbers in rising order
    ticks: Mapping[Any, str] | None = None  # the only labels; an empty one hides the axis
    span: tuple[float, float] | None = None  # its two ends, where the marks should not set them
    pixels: int = 0  # a fixed width for its labels, so that charts line up

    def shown(self, value: float) -> str:
        """A value on this axis, for a tooltip or a label."""
        return units.by_name({"s": "s", "B": "bytes"}.get(self.unit or "", ""), value)


def variant_colours(variants: Sequence[str]) -> dict[str, str]:
    ours = {"triton": ORANGE, "cuda": RED}  # by the start of a name
    return {
        name: _VARIANT_COLOURS.get(name, ours.get(name.partition("_")[0], BLUE))
        for name in variants
    }


def row_tooltip(row: Row, at: str) -> dict[str, str]:
    outcome = row.status.replace("_", " ") if row.measurement else "not tried"
    return {
        "variant": row.variant,
        "at": at,
        "measured": units.duration(row.time_s) if row.time_s else outcome,
        "predicted": units.duration(row.predicted_s),
        "roofline": units.duration(row.roofline_s),
    }
