"""One drawing of a page's results: the rows, and the blocks that every page shows of them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis.explain import explanation, formula, range_text
from perfcore.analysis.rows import Row
from perfcore.costmodel.card import BASES
from perfcore.costmodel.terms import unprobed
from perfcore.experiments.sweeps import Sweep
from perfcore.findings import listed
from perfcore.plugins.outline import NO_UNIT, limit_of, with_origins
from perfcore.results.export import Records
from perfcore.results.types import Point
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import tables
from perfcore.ui.frame.experiment_controls import prose
from perfcore.ui.frame.jobs import Jobs
from perfcore.ui.frame.layout import Metric, Origin, Page
from perfcore.ui.frame.messages import labelled, literal

_MOST_REASONS = 4
_MOST_CARDS = 4


def bytes_moved(row: Row) -> str:
    moved = f"{units.size(row.cost.traffic_bytes)} moved"
    if row.time_s:
        moved += f" at {units.bandwidth(row.cost.traffic_bytes / row.time_s)}"
    return moved


class View:
    """`points` starts with the selected one."""

    def __init__(
        self, page: Page, points: Sequence[Point], sweep: Sweep | None, jobs: Jobs | None = None
    ) -> None:
        self.page, self.source, self.sweep, self.jobs = page, page.source, sweep, jobs
        self.section = page.section
        source, selected = page.source, points[0]
        self.card = source.card()
        self.measured = "recorded" if source.kind == "recorded" else "measured"
        self.requested = source.rows(points)
        self.focus = self.requested[: len(selected.variants)]
        self.rows = list({(row.experiment.name, row.key): row for row in self.requested}.values())
        self.swept: list[Row] = []
        if sweep:
            # On a live device, earlier positions of the slider stay on the chart.
            known = source.measurements(selected.experiment).values() if jobs else ()
            positions = sweep.positions(m.params for m in known if m.load == selected.load)
            earlier = [
                Point(selected.experiment, sweep.at(value), selected.variants, selected.load)
                for value in sorted(set(positions) - set(sweep.positions()))
            ]
            self.rows += [
                row for row in source.rows(earlier) if row.measurement and not row.is_probe
            ]
            self.rows.sort(key=lambda row: sweep.position(row.case.params))
            self.swept = [
                row
                for row in self.rows
                if row.case.params == sweep.at(sweep.position(row.case.params))
                and row.load == selected.load
            ]

    def origin(self, rows: Sequence[Row] | None = None) -> Origin:
        """The source, unless nothing of `rows` was measured."""
        is_measured = any(row.measurement for row in (self.rows if rows is None else rows))
        return self.page.source_origin(None if is_measured else "predicted")

    def headline(
        self,
        value: Callable[[Row, float], str] = lambda row, time_s: units.duration(time_s),
        note: Callable[[Row], str] = lambda row: "",
    ) -> None:
        """Cards for the selected point. `value` turns a time into the figure shown."""
        rows = [row for row in self.focus if row.status != "unsupported"] or self.focus
        measured, cards = self.measured, []
        caveat = " (uncalibrated)" if self.card.kind == "uncalibrated" else ""
        for row in rows:
            variant = row.experiment.variant(row.variant)
            predicted = value(row, row.predicted_s) if row.predicted_s else units.UNKNOWN
            if row.time_s:
                kind, figure = measured, value(row, row.time_s)
                against = f"predicted {predicted}, off by {units.percent(row.error)}"
                lines = [against if row.predicted_s else "not predicted", note(row)]
            elif row.status == "ok":
                ranged = row.prediction if row.modelled else None
                spread = f"90% range {range_text(ranged)}" if ranged else ""
                if ranged and self.card.kind == "uncalibrated":
                    spread += f", from {BASES[ranged.basis]}"
                spread = "from assumed costs" if unprobed(row.priced) else spread
                kind, figure = f"predicted{caveat}", predicted
                lines = [spread or f"not {measured}", note(row)]
            else:
                kind = measured if row.measurement else "predicted"
                figure, lines = row.status.replace("_", " "), ["the reason is under the chart"]
            meaning = prose(row.experiment, variant.help)
            cards.append(Metric(f"**{row.variant}**, {kind}", figure, lines, meaning))
        bounded = [row for row in rows if row.roofline_s and row.status == "ok"]
        if bounded and len(cards) < _MOST_CARDS:
            best = min(bounded, key=lambda row: row.roofline_s or 0)
            intensity = f"at {units.number(best.cost.intensity_flops_per_byte)} FLOP/byte"
            figure = value(best, best.roofline_s or 0)
            alike = all(row.roofline_s == best.roofline_s for row in bounded)
            origin = "from the datasheet" if alike else f"of {best.variant}, by the datasheet"
            origin += f", on {best.card.sm_count} SMs" * (best.card.sm_share < 1)
            beaten = (best.time_s or best.predicted_s or math.inf) < (best.roofline_s or 0)
            label = "**Roofline**, from DRAM" if beaten else "**Roofline**, the bound"
            cards.append(Metric(label, figure, [origin, intensity]))
        self.page.headline(cards)

    def chart(self, chart: Chart, rows: Sequence[Row] | None = None) -> None:
        """`rows` are those that it draws, if not all."""
        self.page.chart(chart, self.origin(rows))

    def table(self, title: str, records: Records, **options: Any) -> None:
        self.page.table(title, records, origin=self.origin(), **options)

    def limits(self) -> None:
        """What limits each variant at the selected point."""
        self.page.takeaway(*explanation(self.focus, limit_of, bold=True))

    def explanation(self) -> None:
        self.limits()
        self.reasons()

    def _missing(self) -> list[tuple[str, str]]:
        """A status and a line for each reason. Variants that have the same one share it."""
        latest = {
            (row.variant, row.status): row
            for row in (*self.rows, *self.focus)
            if row.status not in ("ok", "out_of_memory")
        }
        alike: dict[tuple[str, str, str], list[str]] = {}
        for number, row in enumerate(latest.values()):
            where = "" if any(row is other for other in self.focus) else " at some points"
            if not where or number < _MOST_REASONS:
                reason = labelled((row.reason or "").removesuffix("."))
                alike.setdefault((row.status, where, reason), []).append(f"**{row.variant}**")
        return [
            (status, f"{listed(names)}, {status.replace('_', ' ')}{where}: {reason}.")
            for (status, where, reason), names in alike.items()
        ]

    def refusal(self) -> None:
        """In place of the results, where every row is unsupported."""
        lines = "\n".join(f"- {line}" for _, line in self._missing())
        st.info(f"None of the chosen variants runs with these settings.\n\n{lines}")
        self.results(folded=True)

    def reasons(self) -> None:
        """Why a result is missing, or not to be trusted."""
        for status, line in self._missing():
            (st.caption if status == "unsupported" else st.warning)(line)
        if shared := sum(bool(row.measurement and row.measurement.contended) for row in self.rows):
            st.warning(
                f"Another process was computing on the GPU during {units.count(shared, 'timing')} "
                "here, which may be too slow and will not be reused."
            )
        for row in self.focus:
            if row.profile and row.profile.reason:
                st.warning(f"**{row.variant}** was not profiled: {literal(row.profile.reason)}")

    def formulas(self) -> None:
        rows = [r for r in self.focus if r.status != "unsupported" and r.cost.unit != NO_UNIT]
        texts = ["\n".join([f"# {row.variant}", *formula(row)]) for row in rows]
        if texts:
            self.page.formulas(["\n\n".join(texts)])

    def results(
        self, rows: Sequence[Row] | None = None, title: str = "Results", *, folded: bool = False
    ) -> None:
        """The table leaves out what is unsupported. The run file has every row and field."""
        every = self.rows if rows is None else rows

        def run_file() -> Records:
            return [with_origins(row, row.record()) | {"source": row.source} for row in every]

        def draw() -> None:
            shown = [row for row in every if row.status != "unsupported"] or every
            self.page.table(
                title,
                tables.result_records(shown),
                origin=self.origin(every),
                size_unit="MB",
                complete={"Run file": run_file},
                titled=not folded,
            )
            if times := [row.measurement.measured_at or "" for row in every if row.measurement]:
                oldest = min(times)[:16].replace("T", " ")
                st.caption(f"The oldest of these was measured at {oldest} UTC.")

        if folded:
            self.section(title, draw)
        else:
            draw()
