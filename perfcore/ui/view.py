"""One drawing of a page's results: the rows, and the blocks that every page shows of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.experiments.explain import explain, formula
from perfcore.experiments.rows import Row
from perfcore.experiments.sweeps import Sweep
from perfcore.results.export import Provenance, Records
from perfcore.results.types import Params, Point
from perfcore.sources import Source
from perfcore.ui import downloads, tables
from perfcore.ui.charts import GREY, Chart
from perfcore.ui.shell import literal

_MOST_REASONS = 4
_MOST_CARDS = 4


class Card(NamedTuple):
    label: str
    figure: str
    lines: Sequence[str]
    help: str | None = None


def show_cards(cards: Sequence[Card]) -> None:
    for card, column in zip(cards, st.columns(max(len(cards), 3)), strict=False):
        with column.container(border=True, gap=None, height="stretch"):
            st.metric(card.label, card.figure, help=card.help)
            st.caption("  \n".join(filter(None, card.lines)))


def source_label(source: Source) -> str:
    name = source.device.name if source.device.is_gpu else f"CPU ({source.device.name})"
    return f"{source.kind.capitalize()} {'for' if source.kind == 'predicted' else 'on'} {name}"


class View:
    """`points` starts with the selected one."""

    def __init__(
        self,
        source: Source,
        points: Sequence[Point],
        sweep: Sweep | None,
        settings: Params,
    ) -> None:
        self.source, self._settings = source, settings
        self._selected = selected = points[0]
        self.requested = source.rows(points)
        self.focus = self.requested[: len(selected.variants)]
        self.rows = list(self.requested)
        self.swept: list[Row] = []
        if sweep:
            # Earlier positions of the slider stay on the chart.
            known = source.measurements(selected.experiment).values()
            positions = sweep.positions(m.params for m in known if m.load == selected.load)
            earlier = [
                Point(selected.experiment, sweep.at(value), selected.variants, selected.load)
                for value in sorted(set(positions) - set(sweep.positions()))
            ]
            self.rows += [row for row in source.rows(earlier) if row.measurement]
            self.rows.sort(key=lambda row: sweep.position(row.case.params))
            self.swept = [
                row
                for row in self.rows
                if row.case.params == sweep.at(sweep.position(row.case.params))
            ]

    def _provenance(self) -> Provenance:
        return self.source.provenance(self._selected.experiment, self._settings)

    def headline(
        self,
        value: Callable[[Row, float], str] = lambda row, time_s: units.duration(time_s),
        note: Callable[[Row], str] = lambda row: "",
    ) -> None:
        """Cards for the selected point. `value` turns a time into the figure shown."""
        rows = [row for row in self.focus if row.status != "unsupported"] or self.focus
        measured = "recorded" if self.source.kind == "recorded" else "measured"
        cards = []
        for row in rows:
            predicted = value(row, row.predicted_s) if row.predicted_s else units.UNKNOWN
            if row.time_s:
                kind, figure = measured, value(row, row.time_s)
                lines = [f"predicted {predicted}, error {units.percent(row.error)}", note(row)]
            elif row.status == "ok":
                kind, figure, lines = "predicted", predicted, [f"not {measured}", note(row)]
            else:
                kind = measured if row.measurement else "predicted"
                figure, lines = row.status.replace("_", " "), ["the reason is under the chart"]
            meaning = row.experiment.variant(row.variant).help
            cards.append(Card(f"**{row.variant}**, {kind}", figure, lines, meaning))
        bounded = [row for row in rows if row.roofline_s and row.status == "ok"]
        if bounded and len(cards) < _MOST_CARDS:
            best = min(bounded, key=lambda row: row.roofline_s or 0)
            intensity = f"at {units.number(best.cost.intensity_flops_per_byte)} FLOP/byte"
            figure = value(best, best.roofline_s or 0)
            cards.append(Card("**Roofline**, the bound", figure, ["from the datasheet", intensity]))
        show_cards(cards)

    def chart(self, chart: Chart) -> None:
        if "y" in chart.data and chart.data["y"].isna().all():
            with st.container(
                border=True, height=chart.spec["height"], vertical_alignment="center"
            ):
                st.caption(f"{chart.title}: nothing to draw yet.", text_alignment="center")
            return
        subtitle = [chart.origin or source_label(self.source), chart.key]
        title = {"text": chart.title, "subtitle": subtitle, "anchor": "start", "offset": 8}
        spec = {**chart.spec, "title": {**title, "subtitleColor": GREY}}
        with st.container(gap=None, key=f"chart {chart.title}"):
            st.vega_lite_chart(chart.data, dict(spec), width="stretch", alt=chart.title)
            downloads.chart_menu(chart.title, spec, chart.data, self._provenance)

    def _table(self, title: str, shown: pd.DataFrame, records: Callable[[], Records]) -> None:
        with st.container(horizontal=True, vertical_alignment="bottom"):
            st.subheader(title, anchor=False)
            downloads.table_menu(title, records, self._provenance)
        tables.show(shown)

    def table(self, title: str, records: Records) -> None:
        """A sortable table. Its downloads keep base units."""
        self._table(title, tables.frame(records), lambda: records)

    def explanation(self) -> None:
        """What limits each variant at the selected point, and why any result is missing."""
        lines = [explain(row).text for row in self.focus if row.status in ("ok", "out_of_memory")]
        st.markdown("\n".join(f"- **{line.replace(' ', '** ', 1)}" for line in lines))
        self.reasons()

    def reasons(self) -> None:
        missing = {
            (row.variant, row.status): row
            for row in (*self.rows, *self.focus)
            if row.status not in ("ok", "out_of_memory")
        }
        for row in list(missing.values())[:_MOST_REASONS]:
            where = "" if any(row is other for other in self.focus) else " at some points"
            text = f"**{row.variant}**, {row.status.replace('_', ' ')}{where}: "
            (st.caption if row.status == "unsupported" else st.warning)(
                text + literal(row.reason or "")
            )
        if shared := sum(bool(row.measurement and row.measurement.contended) for row in self.rows):
            st.warning(
                f"Another process was computing on the GPU during {units.count(shared, 'timing')} "
                "here, which may be too slow and will not be reused."
            )
        for row in self.focus:
            if row.profile and row.profile.reason:
                st.warning(f"**{row.variant}** was not profiled: {literal(row.profile.reason)}")

    def formulas(self) -> None:
        rows = [row for row in self.focus if row.status != "unsupported"]
        ceilings = self.source.ceilings()
        blocks = [
            "\n".join([f"# {row.variant}", *formula(row, self.source.sheet, ceilings)])
            for row in rows
        ]
        with st.expander("The formulas, with these numbers", icon=":material/function:"):
            st.text("\n\n".join(blocks))

    def results(self, rows: Sequence[Row] | None = None, title: str = "Results") -> None:
        rows = self.rows if rows is None else rows
        shown = [row for row in rows if row.status != "unsupported"] or rows
        self._table(title, tables.results_frame(shown), lambda: [row.record() for row in rows])
        if times := [row.measurement.measured_at or "" for row in rows if row.measurement]:
            st.caption(
                f"The oldest of these was measured at {min(times)[:16].replace('T', ' ')} UTC."
            )
