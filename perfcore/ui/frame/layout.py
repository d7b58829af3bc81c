"""The frame that every page fills.

page = Page("training", "Training", "Does it fit, and how long will it take?")
batch = page.controls.number(BATCH, doublings(1, 512))
page.controls.finish()
step = forecast(batch)
page.headline([Metric("Step time", units.duration(step.time_s))])
page.chart(time_chart(step))
page.takeaway(words(step.finding))
page.table("Operators", step.operators, folded=True)
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec

import streamlit as st

from perfcore import sources
from perfcore.findings import filled
from perfcore.hardware import local
from perfcore.hardware.catalogue import DEFAULT_GPU
from perfcore.results.export import Provenance, Records
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import downloads, source_picker, tables
from perfcore.ui.frame.controls import UNFOLD, Controls
from perfcore.ui.frame.messages import literal, one_line_errors
from perfcore.ui.frame.tabs import Tabs

_P = ParamSpec("_P")

_BADGE_COLOURS = {"live": "green", "recorded": "orange", "trace": "violet", "failed": "red"}
_EXPONENT_HYPHEN = re.compile(r"(?<=\de)-")  # a narrow card would break 3.0e-07 there
_STYLE = """<style>
.stMainBlockContainer { padding: 4rem 2.5rem 3rem; }
[data-testid=stSidebarHeader] { height: 2rem; margin-bottom: 0; }
.st-key-heading { margin-bottom: -0.9rem; }
[class*=st-key-chart-]:not([class*=st-key-chart-export]) { position: relative; }
[class*=st-key-chart-export] { position: absolute; top: -0.6rem; right: 0; z-index: 1; }
[data-testid=stCaptionContainer] { opacity: 0.8; }
/* Figures and formulas use st.text: st.code loads a highlighter, which takes half a second. */
[data-testid=stText] * { font: 0.85rem/1.6 "Source Code Pro", monospace; white-space: pre-wrap; }
[class*=st-key-notices] { background: #e8a00a22; border-radius: 0.5rem; padding: 0.6rem 1rem; }
[class*=st-key-notices] [data-testid=stText] *, [class*=st-key-prose] [data-testid=stText] * {
  font: inherit;
}
.st-key-prose-small { font-size: 0.85rem; opacity: 0.8; }
[class*=st-key-headline] [data-testid=stHorizontalBlock] {
  display: grid; gap: 0.5rem; grid-template-columns: repeat(auto-fit, minmax(7.25rem, 1fr));
}
[class*=st-key-headline] [data-testid=stColumn] { width: auto; }
[data-testid=stMetricValue] { font-size: clamp(1.05rem, 1.7vw, 1.6rem); }
[data-testid=stMetricValue] *, [data-testid=stMetricLabel] * { white-space: normal !important; }
[data-testid=stMetricLabel] p { display: block; word-break: normal; overflow-wrap: anywhere; }
[data-testid=stAlert] code { white-space: pre-wrap; }
</style>"""


class Metric(NamedTuple):
    """One figure of a headline."""

    label: str
    figure: str
    lines: Sequence[str] = ()
    help: str | None = None

    def of(self, record: Mapping[str, Any]) -> "Metric":
        """Its texts name fields of a table's record, so the two cannot differ."""
        label, figure, *lines = (filled(t, record) for t in (self.label, self.figure, *self.lines))
        return Metric(label, figure, lines, self.help)


@dataclass(frozen=True)
class Origin:
    """Where numbers come from, as the badge, each chart's subtitle and each export say."""

    kind: str  # live, recorded, predicted, simulated, computed, trace, ...
    label: str
    record: Callable[[], Provenance] = dict  # called only for an export

    def provenance(self) -> Provenance:
        return {**self.record(), "source": self.kind}


def source_label(source: sources.Source, kind: str | None = None) -> str:
    name = source.device.name if source.device.is_gpu else f"CPU ({source.device.name})"
    kind = kind or source.kind
    return f"{kind.capitalize()} {'on' if kind in ('live', 'recorded') else 'for'} {name}"


class Page:
    """`name` is that of its settings and exports. Without `has_source`, `cite` another origin."""

    @one_line_errors()
    def __init__(
        self,
        name: str,
        title: str,
        question: str,
        *,
        tabs: Tabs | None = None,
        has_source: bool = True,
    ) -> None:
        # The browser would fetch a Material icon from Google, here or on an `st.Page`.
        st.set_page_config(f"{title} · GPU Performance Explorer", "📈", "wide", 320)
        st.html(_STYLE)
        self.name, self._question = name, question
        with st.container(gap="xsmall"):  # always there, so that a warning moves no widget
            if notice := local.cpu_notice():
                st.warning(notice)
            self.source = source_picker.chosen(draw=has_source)
            if has_source and self.source.kind == "live":
                source_picker.show_store_faults()
        heading, self.actions = st.container(key="heading").columns(
            [6, 5], vertical_alignment="center"
        )
        self.actions.empty()  # a fragment may write only to a container that is already in use
        with heading.container(horizontal=True, vertical_alignment="center"):
            st.title(title, anchor=False, width="content")
            self._badge = st.empty()
        self._caption = st.empty()
        self.controls = self._make_controls()
        if tabs:
            tabs.draw()
            self.controls.keep_in_link(tabs.setting, tabs.chosen, tabs.first)
        self.origin = self.source_origin()
        self.note()
        if has_source:
            self.cite(self.origin)

    def _make_controls(self) -> Controls:
        return Controls(self.name, self.source.device)

    def source_origin(self, kind: str | None = None) -> Origin:
        """The source, or only its predictions if `kind` says so."""
        source, kind = self.source, kind or self.source.kind
        return Origin(
            kind,
            source_label(source, kind),
            lambda: source.provenance(self.name, self.controls.values),
        )

    def cite(self, origin: Origin, badge: str | None = None) -> None:
        """Set the badge, and what the charts and tables from here on say of themselves."""
        self.origin = origin
        colour = _BADGE_COLOURS.get(origin.kind, "gray")
        self._badge.markdown(f":{colour}-badge[{badge or origin.label}]")

    def note(self, *notes: str, question: str | None = None) -> None:
        """Set the sentences that follow the question, under the title."""
        self._question = question or self._question
        self._caption.caption(" ".join(filter(None, (self._question, *notes))))

    def use(self, source: sources.Source) -> None:
        """Another source than the viewer's."""
        self.source, self.controls.device = source, source.device
        self.cite(self.source_origin())

    def predict_for_a_gpu(self, question: str | None = None) -> None:
        """Make this a page of predictions for the source's card, or for one that stands in."""
        why = ""
        if not self.source.device.is_gpu:
            why = "The source is a CPU, so a catalogued card stands in"
        elif self.source.card().ceilings is None:
            why = "This GPU is neither catalogued nor measured, so another stands in"
        if why:
            self.use(sources.predicted(DEFAULT_GPU))
        self.cite(self.source_origin("predicted"))
        self.note(
            "Numbers are predicted unless marked.",
            why and f"{why}: pick one under Source.",
            *map(literal, self.source.card().notes),
            question=question,
        )

    @staticmethod
    def headline(metrics: Sequence[Metric]) -> None:
        with st.container(key=f"headline {hash(tuple(metric.label for metric in metrics))}"):
            for metric, column in zip(metrics, st.columns(max(len(metrics), 3)), strict=False):
                with column.container(border=True, gap=None, height="stretch"):
                    st.metric(metric.label, metric.figure, help=metric.help)
                    lines = "  \n".join(filter(None, metric.lines))
                    st.caption(_EXPONENT_HYPHEN.sub("−", lines))

    def chart(self, chart: Chart, origin: Origin | None = None, **selecting: Any) -> None:
        """`selecting` is passed to `st.vega_lite_chart`."""
        show_chart(chart, origin or self.origin, **selecting)

    @staticmethod
    def takeaway(*paragraphs: str) -> None:
        """What the main chart means. Several paragraphs become a list."""
        lines = list(filter(None, paragraphs))
        st.markdown("\n".join(f"- {line}" for line in lines) if lines[1:] else "".join(lines))

    @staticmethod
    def section(
        title: str, draw: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Folded beneath the takeaway. `draw` is called only while it is open."""
        is_open = bool(st.session_state.get(UNFOLD))
        key = f"section {title}{' unfolded' * is_open}"
        if (section := st.expander(title, is_open, key=key, on_change="rerun")).open:
            with section, one_line_errors():
                draw(*args, **kwargs)

    @staticmethod
    def formulas(lines: Iterable[str], title: str = "The formulas, with these numbers") -> None:
        with st.expander(title, bool(st.session_state.get(UNFOLD))):
            st.text("\n".join(lines))

    def table(
        self,
        title: str,
        records: Records | Callable[[], Records],
        columns: Mapping[str, Any] | None = None,
        *,
        origin: Origin | None = None,
        folded: bool = False,
        **options: Any,
    ) -> None:
        """Records in base units, with the options of `tables.show`. Folded, it is a section."""

        def draw() -> None:
            rows = records() if callable(records) else records
            provenance = (origin or self.origin).provenance
            tables.show(title, rows, provenance, columns, **options)

        if folded:
            options["titled"] = False
            self.section(title, draw)
        else:
            draw()


def show_chart(chart: Chart, origin: Origin, **selecting: Any) -> None:
    if chart.empty:
        with st.container(border=True, height=chart.spec["height"], vertical_alignment="center"):
            st.caption(f"{chart.title}: nothing to draw.", text_alignment="center")
        return
    spec = chart.titled(origin.label)
    with st.container(gap=None, key=f"chart {chart.title}"):
        st.vega_lite_chart(chart.data, dict(spec), width="stretch", alt=chart.title, **selecting)
        downloads.chart_menu(chart.title, spec, chart.data, origin.provenance)
