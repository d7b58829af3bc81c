"""Run B against run A: the verdict, the charts and the table."""

import streamlit as st

from perfcore import units
from perfcore.findings import words
from perfcore.results.compare import LEAST_NOISE, Comparison
from perfcore.results.compare_findings import change_text
from perfcore.results.compare_lines import Line
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.layout import Metric, Origin, Page
from perfcore.ui.runs import charts
from perfcore.ui.runs.cache import MOST_TABLE_ROWS, Compared, Judged
from perfcore.ui.runs.shelf import Pick

_BY_CASE = "all cases"
_FORMULAS = f"""change = B's time / A's time − 1
spread = the distance between the samples' quartiles / their median × 3 / √samples,
         or that between the quartiles of a case's repeats, if larger
noise  = max(√(A's spread² + B's spread²), an allowance for drift between runs)

allowance: {", ".join(f"{name} {share:.0%}" for name, share in LEAST_NOISE.items())}

A case is slower or faster if one time exceeds the other by more than the noise.
Beside a fall in time, the noise is given as a fall too: 1.25× as fast is 20% less time.
It is a regression if it is slower by more than the threshold too, or if only A could run it."""


def choose_overlay(compared: Compared, comparison: Comparison, controls: Controls) -> Line | str:
    """A sweep, or the experiment to draw case by case. It opens on the one that changed most."""

    def choose(name: str, label: str, labels: dict[str, str], default: str = "") -> str:
        default = default or next(iter(labels))
        pick = Pick(name, label, default, "", choices=(*labels,), strict=False)
        return controls.choice(pick, labels, menu=True)

    if not (names := {name: name for name in comparison.by_experiment}):
        return ""
    experiment = choose("experiment", "Experiment to overlay", names, compared.most_changed)
    if not (sweeps := compared.sweeps(experiment)):
        return experiment
    variant = choose("variant", "Variant", {n: n for n in sweeps} | {_BY_CASE: "All, case by case"})
    if variant == _BY_CASE:
        return experiment
    along = {line.label.lower(): line for line in sweeps[variant]}
    line = along[choose("along", "Along", {key: line.label for key, line in along.items()})]
    st.sidebar.text(line.label)  # the box cuts a long one short
    return line


def _metrics(comparison: Comparison, mean_change: float | None) -> list[Metric]:
    counts = comparison.counts
    mean_of = f"geometric mean, {units.count(comparison.judged, 'case')}"
    regressions = len(comparison.regressions) - counts["broken"]
    metrics = [
        Metric("B's time against A's", change_text(mean_change), [mean_of]),
        Metric("Faster in B", f"{counts['faster']:,}", ["by more than the noise"]),
        Metric("Within noise", f"{counts['within_noise']:,}", ["no difference shown"]),
        Metric("Slower in B", f"{counts['slower']:,}", [f"{regressions:,} past the threshold"]),
    ]
    broken = Metric("Broken in B", f"{counts['broken']:,}", ["only A could run them"])
    return metrics + [broken] * bool(counts["broken"])


def _overlay(page: Page, comparison: Comparison, overlay: Line | str) -> None:
    if isinstance(overlay, Line):
        drawn = charts.along(overlay)
    else:
        drawn = charts.by_case(comparison.by_experiment.get(overlay, []))
    for chart in drawn:
        page.chart(chart)


def _table(page: Page, judged: Judged) -> None:
    comparison = judged.comparison
    signed = {"change (%)": st.column_config.NumberColumn(format="%+.1f")}
    complete = {"Every case and field": comparison.records}
    page.table("Cases", judged.table, signed, complete=complete, titled=False)
    if len(comparison.pairs) > MOST_TABLE_ROWS:
        st.caption(f"Only the worst {MOST_TABLE_ROWS:,} of {len(comparison.pairs):,} are sorted.")


def _prose(key: str, *lines: str) -> None:
    """Plain text, since it quotes the runs' own names."""
    with st.container(key=key):
        st.text("\n".join(lines), width="stretch")


def show(page: Page, compared: Compared, judged: Judged, overlay: Line | str) -> None:
    comparison = judged.comparison
    a, b = comparison.a.run, comparison.b.run
    label = f"A: {units.clipped(a.title, 60)}; B: {units.clipped(b.title, 60)}"
    kinds = f"{b.kind} against {a.kind}"
    page.cite(Origin(kinds, label, comparison.provenance), badge=kinds.capitalize())
    _prose("prose-small", f"A: {a.title}; {a.description}", f"B: {b.title}; {b.description}")
    if comparison.judged:
        page.headline(_metrics(comparison, compared.mean_change))
        page.chart(compared.overview)
    _prose("prose-verdict" if comparison.judged else "notices-verdict", words(*judged.findings))
    if comparison.judged:
        page.section("One experiment in both runs", _overlay, page, comparison, overlay)
    else:
        _overlay(page, comparison, overlay)
    page.section("Cases", _table, page, judged)
    page.formulas([_FORMULAS], "How a difference is judged")
