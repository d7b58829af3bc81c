"""A model for what a card's calibration leaves out, such as latencies, PCIe and the host.

A time is a sum of terms, each an amount times a cost. The amounts come from formulas. Each cost is
assumed until its probe, one setting at which that term dominates, has been measured.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.predict import Prediction

# Nominal ranges, as ratios. Neither is a measured interval.
_PROBED_SPREAD, _ASSUMED_SPREAD = 1.15, 2.0
_ROUNDS = 30


class Term(NamedTuple):
    name: str  # completes "limited by ..."
    part: str  # of a prediction: launch, memory or compute
    amount: float
    unit: str  # of the amount, in the singular
    assumed_s: float  # for each
    probe: Mapping[str, Any] | None = None  # the parameters that its probe changes
    spread: float = _ASSUMED_SPREAD  # of `assumed_s`
    origin: str = "assumed"  # likewise; public or sibling, if it was fitted to public timings


class Priced(NamedTuple):
    term: Term
    each_s: float
    origin: str  # measured, recorded, or the term's own

    @property
    def is_probed(self) -> bool:
        return self.origin != self.term.origin

    @property
    def time_s(self) -> float:
        return self.term.amount * self.each_s


def launch_term(card: Card, count: int = 1) -> Term:
    return Term("launch cost", "launch", count, "kernel", card.launch_s)


def solve(
    terms: Sequence[Term], probes: Mapping[str, tuple[Sequence[Term], float]], origin: str
) -> tuple[Priced, ...]:
    """`probes` holds, by a term's name, all the terms at its probe and the time that it took.

    Each cost in turn takes what the others leave of its probe's time, until they settle. One
    that is left nothing is too small to measure, and drops out.
    """
    if not terms:
        return ()
    each_s = {term.name: term.assumed_s for term in terms}
    for _ in range(_ROUNDS if len(probes) > 1 else 1):
        for name, (there, time_s) in probes.items():
            amounts = {term.name: term.amount for term in there}
            own = amounts.pop(name)
            left_s = time_s - sum(amount * each_s[other] for other, amount in amounts.items())
            each_s[name] = max(left_s, 0) / own
    return tuple(
        Priced(term, each_s[term.name], origin if term.name in probes else term.origin)
        for term in terms
    )


def unprobed(priced: Sequence[Priced]) -> list[str]:
    """The terms that count here, and whose probes have not been measured."""
    return [p.term.name for p in priced if p.term.probe and p.time_s and p.origin == "assumed"]


def total(priced: Sequence[Priced]) -> Prediction:
    parts_s = [
        sum(each.time_s for each in priced if each.term.part == part)
        for part in ("launch", "memory", "compute")
    ]
    guessed = (p.term.spread for p in priced if p.term.probe and p.time_s and not p.is_probed)
    spread = max(guessed, default=_PROBED_SPREAD)
    launch_s, memory_s, compute_s = parts_s
    basis = max(priced, key=lambda each: each.time_s).origin.replace("assumed", "datasheet")
    low_s, high_s = sum(parts_s) / spread, sum(parts_s) * spread
    return Prediction(launch_s, memory_s, compute_s, low_s, high_s, basis=basis)
