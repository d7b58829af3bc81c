"""Comparisons, made once and shared by every viewer. Only a few are kept."""

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.findings import Finding
from perfcore.results import compare_findings
from perfcore.results.compare import DEFAULT_THRESHOLD, VERDICTS, Comparison, mean_change
from perfcore.results.compare_lines import Line, case_text, lines, varying
from perfcore.results.runs import MAX_ROWS, Run
from perfcore.ui.runs import charts
from perfcore.ui.runs.shelf import Shelf

MOST_TABLE_ROWS = 5000
_LARGE_ROWS = 20_000  # of both runs together
_KEPT_S = 600
_one_at_a_time = threading.Lock()


class Judged(NamedTuple):
    """What depends on the threshold."""

    comparison: Comparison
    findings: list[Finding]
    table: list[dict[str, Any]]


def _percent(share: float | None) -> float | None:
    return share and round(100 * share, 3)


def _judged(unjudged: Comparison, threshold: float) -> Judged:
    comparison = unjudged.at_threshold(threshold)
    names = {name: varying(pairs) for name, pairs in comparison.by_experiment.items()}
    pairs = sorted(comparison.pairs, key=lambda p: (VERDICTS.index(p.verdict), -abs(p.change or 0)))
    table = [
        {
            "experiment": pair.case.experiment,
            "variant": pair.case.variant,
            "verdict": "regression"
            if pair.verdict == "slower" and comparison.is_regression(pair)
            else compare_findings.verdict_text(pair.verdict),
            "change (%)": _percent(pair.change),
            "noise (%)": _percent(pair.change_noise),
            "A_s": pair.a and pair.a.time_s,
            "B_s": pair.b and pair.b.time_s,
            "at": case_text(pair, names[pair.case.experiment]) or None,
            "note": pair.note or None,
        }
        for pair in pairs[:MOST_TABLE_ROWS]
    ]
    findings = [compare_findings.headline(comparison), *compare_findings.notes(comparison)]
    return Judged(comparison, findings, table)


def _sweeps(comparison: Comparison, experiment: str) -> dict[str, list[Line]]:
    """By variant."""
    variants = defaultdict(list)
    for pair in comparison.by_experiment[experiment]:
        variants[pair.case.variant].append(pair)
    return {name: found for name, pairs in variants.items() if (found := lines(pairs))}


class Compared:
    """All that a page draws from, so that a redraw does not go through every case."""

    def __init__(self, comparison: Comparison) -> None:
        groups = comparison.by_experiment
        self.mean_change = mean_change(comparison.pairs)
        self.most_changed = max(groups, key=lambda n: abs(mean_change(groups[n]) or 0), default="")
        self.overview = charts.overview(comparison)
        self.judged = lru_cache(4)(partial(_judged, comparison))
        self.sweeps = lru_cache(4)(partial(_sweeps, comparison))
        # The first view is made here, where other viewers wait for it and do not repeat it.
        self.judged(DEFAULT_THRESHOLD)
        if groups:
            self.sweeps(self.most_changed)


# Streamlit hashes no argument whose name starts with an underscore, and locks each key.
@st.cache_resource(max_entries=16, ttl=_KEPT_S, show_spinner=False)
def _small(key: Hashable, _make: Callable[[], Compared]) -> Compared:
    return _make()


@st.cache_resource(max_entries=2, ttl=_KEPT_S, show_spinner="Comparing")
def _large(key: Hashable, _make: Callable[[], Compared]) -> Compared:
    with _one_at_a_time:
        return _make()


def compared(shelf: Shelf, a: Run, b: Run) -> Compared:
    if (largest := max(a, b, key=lambda run: run.size)).size > MAX_ROWS:
        raise PerfcoreError(
            f"{largest.title} has over {MAX_ROWS:,} rows, which is more than a page compares; "
            "use perfcore compare"
        )

    def make() -> Compared:
        before = shelf.load(a)
        return Compared(Comparison(before, before if a == b else shelf.load(b)))

    keep = _large if a.size + b.size > _LARGE_ROWS else _small
    return keep((shelf.identity(a), shelf.identity(b)), make)
