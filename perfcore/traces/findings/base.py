"""The shape of a finding."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

_MOST_EVIDENCE = 20


@dataclass(frozen=True)
class Evidence:
    what: str  # may hold names from the trace
    detail: str  # likewise
    count: int
    time_s: float
    gain_s: float
    experiment: Mapping[str, Any] | None = None  # its `name` and `params`
    window_s: tuple[float, float] | None = None  # one occurrence on the timeline


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    advice: str
    basis: str  # how the gain was estimated
    gain_s: float
    cases: int
    evidence: list[Evidence]  # the largest cases


def finding(kind: str, title: str, advice: str, basis: str, cases: Iterable[Evidence]) -> Finding:
    ranked = sorted((case for case in cases if case.gain_s > 0), key=lambda case: -case.gain_s)
    gain_s = sum(case.gain_s for case in ranked)
    return Finding(kind, title, advice, basis, gain_s, len(ranked), ranked[:_MOST_EVIDENCE])


def combined(cases: Iterable[Evidence]) -> list[Evidence]:
    """Cases that read the same become one, which points at the first of them."""
    alike: dict[tuple[str, str], list[Evidence]] = {}
    for case in cases:
        alike.setdefault((case.what, case.detail), []).append(case)
    return [
        replace(
            same[0],
            count=sum(case.count for case in same),
            time_s=sum(case.time_s for case in same),
            gain_s=sum(case.gain_s for case in same),
        )
        for same in alike.values()
    ]
