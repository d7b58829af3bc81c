"""The costs in an experiment's own terms, from its probes where they have been measured."""

from collections.abc import Mapping

from perfcore.costmodel.card import Card, Ceilings
from perfcore.costmodel.terms import Priced, solve
from perfcore.experiments.spec import Case, Experiment
from perfcore.results.types import Measurement, Params, ResultKey, result_key


def probe_params(experiment: Experiment, case: Case) -> list[Params]:
    """Where a case's terms are probed, which does not depend on any rate."""
    terms = experiment.terms(case, Card(case.device, ceilings=Ceilings(1, {})))
    return [case.params | dict(term.probe) for term in terms if term.probe]


def price(
    experiment: Experiment,
    case: Case,
    load: str,
    card: Card,
    measurements: Mapping[ResultKey, Measurement],
    origin: str,
) -> tuple[Priced, ...]:
    """The probes are looked for among `measurements`, whose `origin` is measured or recorded."""
    terms, probes = experiment.terms(case, card), {}
    for term in terms:
        if term.probe:
            there = case._replace(params=case.params | dict(term.probe))
            found = measurements.get(result_key(case.variant, there.params, load))
            if found and found.time_s and not found.contended:
                probes[term.name] = experiment.terms(there, card), found.time_s
    return solve(terms, probes, origin)
