"""What holds on every page, whatever its settings: its words, charts and exports agree.

screen = Screen(monkeypatch)
screen.visit("matmul", **random_settings(screen.visit("matmul").app, rng))
assert screen.faults() == []
"""

import csv
import io
import json
import math
import re
from dataclasses import dataclass, field
from functools import cache

import pandas as pd
from page_helpers import charts, visit

from perfcore import findings
from perfcore.ui.frame import downloads
from perfcore.ui.frame.layout import Page
from perfcore.ui.frame.messages import DRAWN_PARAMS
from perfcore.ui.frame.view import View

_PREFIXES = {"p": 1e-12, "n": 1e-9, "µ": 1e-6, "m": 1e-3, "": 1, "k": 1e3, "M": 1e6}
_PREFIXES |= {"G": 1e9, "T": 1e12, "P": 1e15}
# A field's ending gives its unit. The first match wins.
_ENDINGS = {"_flops_per_s": "FLOP/s", "_bytes_per_s": "B/s", "_per_s": "", "_bytes": "B", "_s": "s"}
_QUANTITY = re.compile(r"(?<![\w.])(\d[\d,]*(?:\.\d+)?) ([pnµmkMGTP]?)(FLOP/s|B/s|B|s)\b")
_NEEDS_A_FILE = {"upload", "paste", "hub"}
# Figures of findings that no row holds by their nature, such as where two lines cross.
_BETWEEN_ROWS = {"even_bytes"}


def random_settings(app, rng, keep=()):
    """For a link: other values of about half of the controls, on the slider's stops and off."""
    stops = {slider.label: slider.options for slider in app.select_slider}
    settings = {}
    for param in app.session_state[DRAWN_PARAMS]:
        if param.name in keep or param.is_text or rng.random() < 0.5:
            continue
        if param.is_flag:
            settings[param.name] = rng.choice(["true", "false"])
        elif param.choices:
            settings[param.name] = rng.choice([c for c in param.choices if c not in _NEEDS_A_FILE])
        elif param.label in stops:
            value = param.parse(rng.choice(stops[param.label]))
            value += rng.choice([0, 0, 0, 1, 24]) if value > 64 else 0
            settings[param.name] = min(value, param.high)
    return settings


def quantities(text):
    """Each time, size, rate and bandwidth: as written, in base units, its rounding, its unit."""
    for match in _QUANTITY.finditer(re.sub(r"`[^`]*`", "", text)):
        number, scale = float(match[1].replace(",", "")), _PREFIXES[match[2]]
        third_digit = 10.0 ** (math.floor(math.log10(number or 1)) - 2)
        yield match[0], number * scale, 0.501 * min(third_digit, 1) * scale, match[3]


@cache
def _unit(name):
    return next((unit for ending, unit in _ENDINGS.items() if f"_{name}".endswith(ending)), "")


def cells(records):
    """By unit, the numbers that records hold."""
    found = {}
    for record in records:
        for name, value in record.items():
            if (unit := _unit(name)) and isinstance(value, int | float):
                found.setdefault(unit, set()).add(abs(value))
    return found


def _unmatched(text, records):
    known = cells(records)
    return [
        written
        for written, value, rounding, unit in quantities(text)
        if not any(abs(value - cell) <= rounding for cell in known.get(unit, ()))
    ]


def _is_same_cell(shown, exported):
    if not isinstance(shown, str) and pd.api.types.is_list_like(shown):
        return exported.lstrip("'") == "; ".join(map(str, shown))
    if pd.isna(shown):
        return exported == ""
    if pd.api.types.is_number(shown) and not pd.api.types.is_bool(shown):
        return float(exported) == shown
    return exported.lstrip("'") == str(shown).lstrip("'")


@dataclass
class _Drawn:
    metrics: list = field(default_factory=list)  # of the first headline
    takeaways: list = field(default_factory=list)
    exports: dict = field(default_factory=dict)  # by title and extension, what builds the file
    between_rows: dict = field(default_factory=dict)
    findings: dict = field(default_factory=dict)  # by cause
    view: View | None = None


class Screen:
    """Visits pages with every section open, and notes what they hand to the frame."""

    def __init__(self, monkeypatch):
        self.app, self.drawn = None, _Drawn()
        headline, takeaway, view_headline = Page.headline, Page.takeaway, View.headline

        figure, sentences = findings._figure, findings._sentences

        def note_figure(name, value, spec):
            if name in _BETWEEN_ROWS:
                self.drawn.between_rows[name] = value
            return figure(name, value, spec)

        def note_finding(finding, *arguments):
            self.drawn.findings[finding.cause] = finding
            return sentences(finding, *arguments)

        def note_headline(metrics):
            self.drawn.metrics = self.drawn.metrics or list(metrics)
            headline(metrics)

        def note_takeaway(*paragraphs):
            self.drawn.takeaways.append(" ".join(filter(None, paragraphs)))
            takeaway(*paragraphs)

        def note_view(view, *arguments, **options):
            self.drawn.view = view
            view_headline(view, *arguments, **options)

        def note_button(label, title, extension, mime, build):
            self.drawn.exports[title, extension] = build

        monkeypatch.setattr(findings, "_figure", note_figure)
        monkeypatch.setattr(findings, "_sentences", note_finding)
        monkeypatch.setattr(Page, "headline", staticmethod(note_headline))
        monkeypatch.setattr(Page, "takeaway", staticmethod(note_takeaway))
        monkeypatch.setattr(View, "headline", note_view)
        monkeypatch.setattr(downloads, "_button", note_button)

    def visit(self, page, **query):
        self.drawn = _Drawn()
        self.app = visit(page, **query)
        return self

    def figures(self, cause):
        """Those of the finding with this cause, which the page has put into words."""
        return self.drawn.findings[cause].figures

    def export(self, title, extension="json"):
        """A table's export: the document, or the rows of a CSV file."""
        text = self.drawn.exports[title, extension]()
        return json.loads(text) if extension == "json" else list(csv.DictReader(io.StringIO(text)))

    def tables(self):
        return {table.proto.alt: table.value for table in self.app.dataframe if table.proto.alt}

    def faults(self, *, sentences=True):
        records = [row for title in self.tables() for row in self.export(title)["rows"]]
        checks = [self._headline_faults(records), self._line_faults(), self._export_faults()]
        checks += [self._layout_faults(), self._sentence_faults(records) if sentences else ()]
        return [fault for check in checks for fault in check]

    def _layout_faults(self):
        folded = {id(c) for section in self.app.expander for c in section.get("vega_lite_chart")}
        if (count := len(self.app.get("vega_lite_chart")) - len(folded)) > 1:
            yield f"{count} charts stand outside the folded sections"

    def _selected(self, records):
        """The table's rows at the selected point, and their work over their roofline's time."""
        for row in self.drawn.view.focus:
            own = (row.variant, row.predicted_s, row.time_s)
            names = ("variant", "predicted_s", "measured_s")
            yield from (r for r in records if tuple(map(r.get, names)) == own)
            if row.roofline_s:
                yield {
                    "roofline_flops_per_s": row.cost.flops / row.roofline_s,
                    "roofline_bytes_per_s": row.cost.traffic_bytes / row.roofline_s,
                } | {
                    reading.name: reading.of_time(row, row.roofline_s)
                    for reading in row.experiment.readings
                    if reading.of_time
                }

    def _headline_faults(self, records):
        selected = list(self._selected(records)) if self.drawn.view else records
        for metric in self.drawn.metrics:
            for written in _unmatched(metric.figure, selected):
                yield f"the headline's {written} ({metric.label}) is in no table"

    def _sentence_faults(self, records):
        """A sentence may also quote a formula or the card."""
        formulas = " ".join(block.value for block in self.app.text)
        endings = {unit: ending for ending, unit in _ENDINGS.items()}
        quoted = [{endings[unit]: value} for _, value, _, unit in quantities(formulas)]
        quoted.append(self.drawn.between_rows)
        if view := self.drawn.view:
            quoted.append(
                {"l2_bytes": view.card.l2_bytes, "_bytes": view.card.device.capacity_bytes}
            )
        lines = [line for metric in self.drawn.metrics for line in metric.lines if line]
        for text in (*lines, *self.drawn.takeaways[:1]):
            for written in _unmatched(text, [*records, *quoted]):
                yield f"{written} is in no table or formula: {text}"

    def _line_faults(self):
        """A line that passes the selected position has a point there, not a chord."""
        for title, data in charts(self.app).items():
            if "kind" not in data or not len(marked := data[data.kind == "selected"]):
                continue
            x = marked.x.iloc[0]
            for series, line in data[data.kind.isin(["predicted", "line"])].groupby("series"):
                if line.x.min() < x < line.x.max() and x not in set(line.x):
                    yield f"in {title}, the line of {series} skips the selected {x:g}"

    def _export_faults(self):
        for title, table in self.tables().items():
            exported, document = self.export(title, "csv"), self.export(title)
            if not len(table) == len(exported) == len(document["rows"]):
                yield f"the exports of {title} have other rows than the screen"
                continue
            if len(table) and list(exported[0])[: len(table.columns)] != list(table.columns):
                yield f"the export of {title} has other columns than the screen"
                continue
            for shown, row in zip(table.to_dict("records"), exported, strict=True):
                if wrong := [n for n, cell in shown.items() if not _is_same_cell(cell, row[n])]:
                    yield f"the export of {title} differs from the screen in {wrong}"
                    break
                if row.get("measured (µs)") and row["source"] == "predicted":
                    yield f"a measurement in {title} is exported as a prediction"
                if row.get("status") == "predicted" and row["source"] != "predicted":
                    yield f"a prediction in {title} is exported as {row['source']}"
