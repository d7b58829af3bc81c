"""Run B against run A: the verdict, the charts and the table."""

from collections import defaultdict
from collections.abc import Sequence

import streamlit as st

from perfcore import units
from perfcore.results import compare_words as words
from perfcore.results.compare import LEAST_NOISE, VERDICTS, Comparison, Pair, mean_change
from perfcore.results.compare_lines import case_text, lines, varying
from perfcore.results.runs import Run
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame import blocks, tables
from perfcore.ui.frame.blocks import Card
from perfcore.ui.frame.controls import Controls
from perfcore.ui.runs import charts
from perfcore.ui.runs.shelf import Pick, Shelf

_BY_CASE = "all cases"
_MOST_ROWS = 5000
_LATEST = "runs.comparison"
_FORMULAS = f"""change = B's time / A's time − 1
spread = the distance between the samples' quartiles / their median × 3 / √samples,
         or that between the quartiles of a case's repeats, if larger
noise  = max(√(A's spread² + B's spread²), an allowance for drift between runs)

allowance: {", ".join(f"{name} {share:.0%}" for name, share in LEAST_NOISE.items())}

A case is slower or faster if one time exceeds the other by more than the noise.
It is a regression if it is slower by more than the threshold too, or if only A could run it."""


def comparison_of(shelf: Shelf, a: Run, b: Run, threshold: float) -> Comparison:
    """Kept until a run or the threshold changes, so that the other controls answer quickly."""
    wanted, state = (a, b, threshold), st.session_state
    if _LATEST not in state or state[_LATEST][0] != wanted:
        state[_LATEST] = wanted, Comparison(shelf.load(a), shelf.load(b), threshold)
    comparison: Comparison = state[_LATEST][1]
    return comparison


def choose_overlay(comparison: Comparison, controls: Controls) -> list[Chart]:
    """It opens on the experiment that changed most."""

    def choose(name: str, label: str, labels: dict[str, str], default: str) -> str:
        pick = Pick(name, label, default, "", choices=(*labels,), strict=False)
        return controls.choice(pick, labels, menu=True)

    if not (groups := comparison.by_experiment):
        return []
    most = max(groups, key=lambda name: abs(mean_change(groups[name]) or 0))
    pairs = groups[choose("experiment", "Experiment to overlay", {n: n for n in groups}, most)]
    variants = defaultdict(list)
    for pair in pairs:
        variants[pair.case.variant].append(pair)
    sweeps = {name: found for name, own in variants.items() if (found := lines(own))}
    labels = {name: name for name in sweeps} | {_BY_CASE: "All, case by case"}
    if (
        not sweeps
        or (variant := choose("variant", "Variant", labels, next(iter(labels)))) == _BY_CASE
    ):
        return charts.by_case(pairs)
    along = {line.label.lower(): line for line in sweeps[variant]}
    labels = {key: line.label for key, line in along.items()}
    line = along[choose("along", "Along", labels, next(iter(labels)))]
    st.sidebar.text(line.label)  # the box cuts a long one short
    return charts.along(line)


def _cards(comparison: Comparison) -> list[Card]:
    counts, regressions = (
        comparison.counts,
        len(comparison.regressions) - comparison.counts["broken"],
    )
    mean = words.change_text(mean_change(comparison.pairs))
    cards = [
        Card(
            "B's time against A's",
            mean,
            [f"geometric mean, {units.count(comparison.judged, 'case')}"],
        ),
        Card("Faster in B", f"{counts['faster']:,}", ["by more than the noise"]),
        Card("Within noise", f"{counts['within_noise']:,}", ["no difference shown"]),
        Card("Slower in B", f"{counts['slower']:,}", [f"{regressions:,} past the threshold"]),
    ]
    broken = Card("Broken in B", f"{counts['broken']:,}", ["only A could run them"])
    return cards + [broken] * bool(counts["broken"])


def _table(comparison: Comparison) -> None:
    def rank(pair: Pair) -> tuple[int, float]:
        return VERDICTS.index(pair.verdict), -abs(pair.change or 0)

    names = {name: varying(pairs) for name, pairs in comparison.by_experiment.items()}
    pairs = sorted(comparison.pairs, key=rank)
    shown = [
        {
            "experiment": pair.case.experiment,
            "variant": pair.case.variant,
            "verdict": "regression"
            if pair.verdict == "slower" and comparison.is_regression(pair)
            else words.verdict_text(pair.verdict),
            "change_share": pair.change,
            "noise_share": pair.noise,
            "A_s": pair.a and pair.a.time_s,
            "B_s": pair.b and pair.b.time_s,
            "at": case_text(pair, names[pair.case.experiment]) or None,
            "note": pair.note or None,
        }
        for pair in pairs[:_MOST_ROWS]
    ]
    table = tables.frame(shown).rename(columns=lambda name: name.replace(" share", ""))
    signed = {"change (%)": st.column_config.NumberColumn(format="%+.1f")}
    blocks.show_table("Cases", table, comparison.records, comparison.provenance, signed)
    if len(pairs) > _MOST_ROWS:
        st.caption(f"The first {_MOST_ROWS:,} of {len(pairs):,}. An export has them all.")


def _prose(key: str, texts: Sequence[str]) -> None:
    """Plain text, since it quotes the runs' own names."""
    with st.container(key=key):
        st.text("\n".join(texts), width="stretch")


def show(comparison: Comparison, overlays: Sequence[Chart]) -> None:
    a, b = comparison.a.run, comparison.b.run
    _prose("prose-small", [f"A: {a.title}; {a.description}", f"B: {b.title}; {b.description}"])
    if comparison.judged:
        blocks.show_cards(_cards(comparison))
    sentences = " ".join([words.headline(comparison), *words.notes(comparison)])
    _prose("prose-verdict" if comparison.judged else "notices-verdict", [sentences])
    shared = any(pair.change is not None for pair in comparison.pairs)
    origin = f"A: {units.clipped(a.title, 60)}; B: {units.clipped(b.title, 60)}"
    for chart in [charts.overview(comparison), *overlays] if shared else overlays:
        blocks.show_chart(chart, origin, comparison.provenance)
    _table(comparison)
    blocks.show_formulas(_FORMULAS, "How a difference is judged")
