"""An opportunity to win time back, and the evidence for it. Their fields are those of the JSON."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfcore.findings import Finding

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

    @property
    def figures(self) -> Finding:
        times = "{count} times, {time_s} in all" if self.count > 1 else "{time_s}"
        detail = times + "; gain about {gain_s}"
        return Finding(self.what, "evidence", detail=detail, figures=vars(self))


@dataclass(frozen=True)
class Opportunity:
    kind: str
    title: str
    advice: str
    basis: str  # how the gain was estimated
    gain_s: float
    cases: int
    evidence: list[Evidence]  # the largest cases


def opportunity(
    kind: str, title: str, advice: str, basis: str, cases: Iterable[Evidence]
) -> Opportunity:
    ranked = sorted((case for case in cases if case.gain_s > 0), key=lambda case: -case.gain_s)
    gain_s = sum(case.gain_s for case in ranked)
    return Opportunity(kind, title, advice, basis, gain_s, len(ranked), ranked[:_MOST_EVIDENCE])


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
