"""An opportunity to win time back, and the evidence for it. Their fields are those of the JSON."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from perfcore.findings import Finding
from perfcore.traces.model import Floats, Ints, Record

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
    events: Sequence[int] = ()  # the GPU events whose time it would shorten

    def record(self) -> Record:
        return {name: value for name, value in vars(self).items() if name != "events"}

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
    change: str | None = None  # the name that `perfcore module --with` has for the cure

    def record(self) -> Record:
        return vars(self) | {"evidence": [case.record() for case in self.evidence]}


def _with_cases(found: Opportunity, cases: Iterable[Evidence]) -> Opportunity:
    ranked = sorted((case for case in cases if case.gain_s > 0), key=lambda case: -case.gain_s)
    gain_s = sum(case.gain_s for case in ranked)
    return replace(found, gain_s=gain_s, cases=len(ranked), evidence=ranked)


def opportunity(
    kind: str,
    title: str,
    advice: str,
    basis: str,
    cases: Iterable[Evidence],
    change: str | None = None,
) -> Opportunity:
    return _with_cases(Opportunity(kind, title, advice, basis, 0, 0, [], change), cases)


class Ledger:
    """Gains that can be added up: each counts only on what the earlier ones leave."""

    def __init__(self, durations_ns: Ints, wall_s: float, least_s: float) -> None:
        self.kept: list[Opportunity] = []
        self.left_ns: Floats = durations_ns.astype(float)  # of each GPU event
        self._durations_ns, self._wall_s, self._least_s = durations_ns, wall_s, least_s

    def add(self, found: Opportunity) -> None:
        if found.gain_s <= self._least_s:
            return
        left_ns, cases = self.left_ns.copy(), []
        for case in found.evidence:
            events, gain_s = np.array(case.events, int), case.gain_s
            if all_ns := self._durations_ns[events].sum(dtype=float):
                saved_ns = left_ns[events] * min(gain_s * 1e9 / all_ns, 1)
                left_ns[events] -= saved_ns
                gain_s = float(saved_ns.sum()) / 1e9
            cases.append(replace(case, gain_s=gain_s, events=()))
        share = min(self._wall_s / (sum(case.gain_s for case in cases) or 1), 1)
        net = _with_cases(found, (replace(case, gain_s=case.gain_s * share) for case in cases))
        if net.gain_s > self._least_s:
            self.left_ns, self._wall_s = left_ns, self._wall_s - net.gain_s
            self.kept.append(replace(net, evidence=net.evidence[:_MOST_EVIDENCE]))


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
            events=[event for case in same for event in case.events],
        )
        for same in alike.values()
    ]
