"""A trace's report for a terminal."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from perfcore import units
from perfcore.analysis import links
from perfcore.escapes import printable, terminal_table
from perfcore.findings import words
from perfcore.traces import document
from perfcore.traces.compare import Comparison
from perfcore.traces.findings.base import Opportunity
from perfcore.traces.model import Record
from perfcore.traces.module_tree import NO_LAYERS
from perfcore.traces.report import Report

_USUAL_ROWS = 10
_USUAL_GAPS = 5
_USUAL_CASES = 3
_WIDEST_CELL = 60
_WIDTH = 100
_ROOFLINE_COLUMNS = (
    "name shapes calls recoverable_s self_gpu_s predicted_s roof_share limit rate_flops_per_s"
)
_LAYER_COLUMNS = "layer calls self_gpu_s gpu_s share forward_s backward_s"
_LEFT_TO_FILES = ("experiment", "window_s")


def _paragraph(text: str, indent: str = "") -> str:
    return textwrap.fill(
        printable(text, None), _WIDTH, initial_indent=indent, subsequent_indent=indent
    )


def _notices(notices: Sequence[str]) -> str:
    return "\n".join(_paragraph(f"Notice: {notice}") for notice in notices)


@dataclass(frozen=True)
class Printer:
    top: int | None
    search: str
    full_names: bool

    def _cell(self, column: str, value: Any) -> str:
        if isinstance(value, str):
            return value if self.full_names else units.clipped(value, _WIDEST_CELL)
        return units.by_name(column, value)

    def _table(self, title: str, records: list[Record], most: int, columns: str = "") -> str:
        if not records:
            return ""
        shown = records[: self.top or most]
        names = columns.split() or [name for name in shown[0] if name not in _LEFT_TO_FILES]
        if "kernel" in names:  # the short name, or the full one in its place
            names = ["name" if self.full_names else "kernel", *names[1:]]
            names = [names[0], *(name for name in names[1:] if name != "name")]
        names = [name for name in names if any(row.get(name) is not None for row in shown)]
        cells = [{units.title(n): self._cell(n, row.get(n)) for n in names} for row in shown]
        if len(shown) < len(records):
            title += f" (the first {len(shown)} of {len(records):,})"
        return f"{title}\n{terminal_table(cells)}"

    def _searched(self, title: str, records: list[Record], columns: str = "") -> str:
        found = document.matching(records, self.search)
        if records and not found:
            return f"{title}: no row matches the search"
        return self._table(title, found, _USUAL_ROWS, columns)

    def one_table(self, name: str, records: list[Record], report: Report) -> str:
        note = report.roofline_note if name in ("roofline", "shapes") else ""
        note = NO_LAYERS if name == "layers" and not report.layers else note
        table = self._table(name, records, len(records)) or f"{name}: no rows"
        return "\n\n".join(
            filter(None, [printable(report.heading, None), _notices(report.notices), note, table])
        )

    def _finding(self, finding: Opportunity) -> str:
        lines = [f"{finding.title}: about {units.duration(finding.gain_s)} to gain (estimated)"]
        lines.append(_paragraph(finding.advice, "  "))
        for case in finding.evidence[: self.top or _USUAL_CASES]:
            lines.append("  - " + printable(f"{case.what}: {case.detail}", None))
            lines.append(f"    {case.figures.text}")
            if command := links.command(case.experiment):
                lines.append(f"    {command}")
        return "\n".join(lines)

    def report(self, report: Report) -> str:
        roofline, kernels = report.roofline, report.kernels
        own_steps = [step for step in report.steps if step["trace"] == report.label]
        step_columns = " ".join(name for step in own_steps[:1] for name in step if name != "trace")
        whole = [{k: v for k, v in row.items() if k != "file"} for row in report.ranks]
        on_gpu = any(row["wall_s"] is not None for row in whole)
        layers = sorted(report.layers, key=lambda row: -row["self_gpu_s"])
        sections = [
            printable(report.heading, None),
            _notices(report.notices),
            kernels and _paragraph(words(report.verdict, report.summary.totals)),
            on_gpu and self._table("Whole trace", whole, len(whole)),
            self._table("Steps", own_steps, _USUAL_ROWS, step_columns),
            self._table(
                "Longest gaps",
                report.gaps,
                _USUAL_GAPS,
                "idle_s start_s waiting_for host_activity annotation",
            ),
            *map(self._finding, report.findings),
            _paragraph(words(report.predicted)),
            self._searched("Slower than the cost model predicts", report.slower),
            kernels and _paragraph(f"{words(report.coverage)} {report.roofline_note}".strip()),
            self._searched("Roofline", roofline.rows, _ROOFLINE_COLUMNS),
            roofline.rows and self._searched("Not covered", roofline.uncovered),
            self._searched(
                "Operators", report.ops, "" if kernels else "name calls self_cpu_s cpu_s"
            ),
            self._searched("Layers, by self time", layers, _LAYER_COLUMNS),
            self._searched(
                "Kernels and copies", kernels, "kernel calls self_gpu_s mean_s share launched_by"
            ),
            not kernels and self._searched("Annotations", report.annotations),
        ]
        return "\n\n".join(section for section in sections if section and isinstance(section, str))

    def comparison(self, change: Comparison, report: Report) -> str:
        sections = [
            printable(f"{change.before} (before) against {change.after} (after)", None),
            _notices([*report.notices, *change.notices]),
            _paragraph(change.finding.text),
            replace(self, top=None)._table("Totals", change.totals, len(change.totals)),
            self._searched("Operators", change.ops),
            self._searched("Kernels and copies", change.kernels),
        ]
        return "\n\n".join(filter(None, sections))
