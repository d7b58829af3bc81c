"""One drawing of a page's results: the rows, and the blocks that every page shows of them."""

import math
from collections.abc import Callable, Sequence

import pandas as pd
import streamlit as st

from perfcore import units
from perfcore.analysis.explain import formula, range_text
from perfcore.analysis.rows import Row
from perfcore.costmodel.terms import unprobed
from perfcore.experiments.sweeps import Sweep
from perfcore.plugins.outline import NO_UNIT, knows_bytes, knows_flops, verdict, with_origins
from perfcore.results.export import Provenance, Records
from perfcore.results.types import Params, Point
from perfcore.sources import Source
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import blocks, tables
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.experiment_controls import prose
from perfcore.ui.frame.measuring import Measuring
from perfcore.ui.frame.shell import literal

_MOST_REASONS = 4
_MOST_CARDS = 4
_FROM_FLOPS, _FROM_BYTES = ("rate (",), ("bandwidth (", "moved (", "predicted memory (")


def source_label(source: Source) -> str:
    name = source.device.name if source.device.is_gpu else f"CPU ({source.device.name})"
    return f"{source.kind.capitalize()} {'for' if source.kind == 'predicted' else 'on'} {name}"


def bytes_moved(row: Row) -> str:
    moved = f"{units.size(row.cost.traffic_bytes)} moved"
    if row.time_s:
        moved += f" at {units.bandwidth(row.cost.traffic_bytes / row.time_s)}"
    return moved


class View:
    """`points` starts with the selected one."""

    def __init__(
        self,
        source: Source,
        points: Sequence[Point],
        sweep: Sweep | None,
        settings: Params,
        measuring: Measuring | None = None,
    ) -> None:
        self.source, self._settings, self.measuring = source, settings, measuring
        self.measured = "recorded" if source.kind == "recorded" else "measured"
        self._selected = selected = points[0]
        self.requested = source.rows(points)
        self.focus = self.requested[: len(selected.variants)]
        self.rows = list({(row.experiment.name, row.key): row for row in self.requested}.values())
        self.swept: list[Row] = []
        if sweep:
            # On a live device, earlier positions of the slider stay on the chart.
            known = source.measurements(selected.experiment).values() if measuring else ()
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

    def _provenance(self) -> Provenance:
        return self.source.provenance(self._selected.experiment, self._settings)

    def headline(
        self,
        value: Callable[[Row, float], str] = lambda row, time_s: units.duration(time_s),
        note: Callable[[Row], str] = lambda row: "",
    ) -> None:
        """Cards for the selected point. `value` turns a time into the figure shown."""
        rows = [row for row in self.focus if row.status != "unsupported"] or self.focus
        measured, cards = self.measured, []
        caveat = " (uncalibrated)" if self.source.basis().kind == "uncalibrated" else ""
        for row in rows:
            predicted = value(row, row.predicted_s) if row.predicted_s else units.UNKNOWN
            if row.time_s:
                kind, figure = measured, value(row, row.time_s)
                against = f"predicted {predicted}, error {units.percent(row.error)}"
                lines = [against if row.predicted_s else "not predicted", note(row)]
            elif row.status == "ok":
                spread = (
                    f"90% range {range_text(row.prediction)}" if row.card and row.prediction else ""
                )
                spread = "from assumed costs" if unprobed(row.priced) else spread
                kind, figure, lines = (
                    f"predicted{caveat}",
                    predicted,
                    [spread or f"not {measured}", note(row)],
                )
            else:
                kind = measured if row.measurement else "predicted"
                figure, lines = row.status.replace("_", " "), ["the reason is under the chart"]
            meaning = prose(row.experiment, row.experiment.variant(row.variant).help)
            cards.append(Card(f"**{row.variant}**, {kind}", figure, lines, meaning))
        bounded = [row for row in rows if row.roofline_s and row.status == "ok"]
        if bounded and len(cards) < _MOST_CARDS:
            best = min(bounded, key=lambda row: row.roofline_s or 0)
            intensity = f"at {units.number(best.cost.intensity_flops_per_byte)} FLOP/byte"
            figure = value(best, best.roofline_s or 0)
            alike = all(row.roofline_s == best.roofline_s for row in bounded)
            origin = "from the datasheet" if alike else f"of {best.variant}, by the datasheet"
            beaten = (best.time_s or best.predicted_s or math.inf) < (best.roofline_s or 0)
            label = "**Roofline**, from DRAM" if beaten else "**Roofline**, the bound"
            cards.append(Card(label, figure, [origin, intensity]))
        in_a_row = _MOST_CARDS if len(cards) > _MOST_CARDS + 1 else len(cards)
        for first in range(0, len(cards), in_a_row):
            show_cards(cards[first : first + in_a_row])

    def chart(self, chart: Chart) -> None:
        blocks.show_chart(chart, source_label(self.source), self._provenance)

    def table(self, title: str, records: Records) -> None:
        """A sortable table. Its downloads keep base units."""
        blocks.show_table(title, tables.frame(records), lambda: records, self._provenance)

    def explanation(self) -> None:
        """What limits each variant at the selected point, and why any result is missing."""
        lines = [verdict(row) for row in self.focus if row.status in ("ok", "out_of_memory")]
        st.markdown("\n".join(f"- **{line.replace(' ', '** ', 1)}" for line in lines))
        self.reasons()

    def reasons(self) -> None:
        missing = {
            (row.variant, row.status): row
            for row in (*self.rows, *self.focus)
            if row.status not in ("ok", "out_of_memory")
        }
        for number, row in enumerate(missing.values()):
            where = "" if any(row is other for other in self.focus) else " at some points"
            if where and number >= _MOST_REASONS:
                continue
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
        rows = [r for r in self.focus if r.status != "unsupported" and r.cost.unit != NO_UNIT]
        ceilings = self.source.ceilings()
        texts = [
            "\n".join([f"# {row.variant}", *formula(row, self.source.sheet, ceilings)])
            for row in rows
        ]
        if texts:
            blocks.show_formulas("\n\n".join(texts))

    def results(self, rows: Sequence[Row] | None = None, title: str = "Results") -> None:
        rows = self.rows if rows is None else rows
        shown = [row for row in rows if row.status != "unsupported"] or rows
        table = tables.results_frame(shown)
        for columns, knows in ((_FROM_FLOPS, knows_flops), (_FROM_BYTES, knows_bytes)):
            if not all(known := [knows(row) for row in shown]):
                for column in (name for name in table if str(name).startswith(columns)):
                    table[column] = table[column].where(pd.Series(known))
        blocks.show_table(
            title,
            table.dropna(axis="columns", how="all"),
            lambda: [with_origins(row, row.record()) for row in rows],
            self._provenance,
        )
        if times := [row.measurement.measured_at or "" for row in rows if row.measurement]:
            st.caption(
                f"The oldest of these was measured at {min(times)[:16].replace('T', ' ')} UTC."
            )
