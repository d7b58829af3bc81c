"""The costs in an experiment's own terms, from its probes where they have been measured."""

from collections.abc import Mapping
from typing import NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.roofline import Ceilings
from perfcore.costmodel.terms import Priced, Rates, solve
from perfcore.experiments.spec import Case, Experiment
from perfcore.hardware import catalogue
from perfcore.hardware.catalogue import Datasheet
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Params, ResultKey, result_key

# For a device that has neither a calibration nor a datasheet.
_ASSUMED_CLOCK_HZ = 1.7e9
_ASSUMED_L2_RATIO = 2


class Known(NamedTuple):
    """An experiment's results, among which its probes may be."""

    measurements: Mapping[ResultKey, Measurement]
    origin: str  # measured or recorded


NOTHING = Known({}, "measured")


def rates_of(
    device: Device, sheet: Datasheet | None, ceilings: Ceilings, card: Card | None
) -> Rates:
    known, bandwidth = card.constants if card else {}, ceilings.bandwidth_bytes_per_s
    return Rates(
        ceilings.launch_s,
        ceilings.eager_launch_s,
        known.get("dram_read_bytes_per_s", bandwidth),
        known.get("l2_bytes_per_s", _ASSUMED_L2_RATIO * bandwidth),
        card.l2_bytes if card else device.l2_bytes or 1,
        known.get("clock_hz", _ASSUMED_CLOCK_HZ),
        1e9 * catalogue.usual_link_gb_per_s(sheet),
    )


def probe_params(experiment: Experiment, case: Case) -> list[Params]:
    """Where a case's terms are probed, which does not depend on any rate."""
    terms = experiment.terms(case, Rates(1, 1, 1, 1, 1, 1, 1))
    return [case.params | dict(term.probe) for term in terms if term.probe]


def price(
    experiment: Experiment, case: Case, load: str, rates: Rates, known: Known
) -> tuple[Priced, ...]:
    terms, probes = experiment.terms(case, rates), {}
    for term in terms:
        if term.probe:
            there = case._replace(params=case.params | dict(term.probe))
            found = known.measurements.get(result_key(case.variant, there.params, load))
            if found and found.time_s and not found.contended:
                probes[term.name] = experiment.terms(there, rates), found.time_s
    return solve(terms, probes, known.origin)
