"""One drawing of a page's results: the rows, and the blocks that every page shows of them."""

from collections.abc import Callable, Sequence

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
from perfcore.ui.charts import Chart
from perfcore.ui.measuring import Measuring
from perfcore.ui.shell import literal

_MOST_REASONS = 4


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
        measuring: Measuring | None,
    ) -> None:
        self.source, self._settings, self._measuring = source, settings, measuring
        self._selected = selected = points[0]
        self._own = source.rows(points)
        self.focus = self._own[: len(selected.variants)]
        self.rows = list(self._own)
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
        """A card per variant at the selected point. `value` turns a time into the figure shown."""
        rows = [row for row in self.focus if row.status != "unsupported"] or self.focus
        measured = "recorded" if self.source.kind == "recorded" else "measured"
        for row, column in zip(rows, st.columns(len(rows)), strict=True):
            predicted = value(row, row.predicted_s) if row.predicted_s else units.UNKNOWN
            if row.time_s:
                kind, figure = measured, value(row, row.time_s)
                below = f"predicted {predicted}, error {units.percent(row.error)}"
            elif row.status == "ok":
                kind, figure, below = "predicted", predicted, f"not {measured}"
            else:
                kind = measured if row.measurement else "predicted"
                figure, below = row.status.replace("_", " "), "see below"
            with column.container(border=True, gap=None, height="stretch"):
                meaning = row.experiment.variant(row.variant).help
                st.metric(f"**{row.variant}**, {kind}", figure, help=meaning)
                extra = note(row) if row.status == "ok" else ""
                st.caption("  \n".join(filter(None, [below, extra])))

    def progress(self) -> None:
        """The measuring bar or, for a recording, a note where it lacks these settings."""
        if self._measuring:
            self._measuring.bar(self._own)
        elif self.source.kind == "recorded" and not any(row.measurement for row in self.focus):
            st.info("The recording lacks this exact point, so its figures are predictions.")

    def chart(self, chart: Chart) -> None:
        title = {"text": chart.title, "subtitle": f"{source_label(self.source)}. {chart.key}"}
        spec = {**chart.spec, "title": {**title, "anchor": "start", "subtitleColor": "#808890"}}
        with st.container(gap=None):
            st.vega_lite_chart(chart.data, dict(spec), width="stretch", alt=chart.title)
            with st.container(horizontal=True, horizontal_alignment="right"):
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
            st.code("\n\n".join(blocks), language=None, wrap_lines=True)

    def results(self, rows: Sequence[Row] | None = None, title: str = "Results") -> None:
        rows = self.rows if rows is None else rows
        self._table(title, tables.results_frame(rows), lambda: [row.record() for row in rows])
