"""What the cost model says that a trace's kernels should take, on its own card or on another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from perfcore.costmodel.card import Card
from perfcore.costmodel.predict import Prediction, gap_s
from perfcore.costmodel.steps.operations import Operation
from perfcore.costmodel.steps.timing import timed
from perfcore.findings import Finding
from perfcore.hardware.catalogue import Datasheet
from perfcore.results import cards
from perfcore.traces.model import Kind, Record, Trace, look_up
from perfcore.traces.names import short_name
from perfcore.traces.work import Group, Groups, Trait, unit_of

_SLOWER = 1.5  # times the prediction. The model's own error is seldom as large
_WORTH_SHARE = 0.002  # of all kernel time


class Pricer:
    """The groups as the operations of a step, on one card. An operation's `layer` is its group."""

    def __init__(self, groups: Groups, sheet: Datasheet, ran_on: Datasheet | None) -> None:
        self.sheet = sheet
        self.operations = {
            number: Operation(call, work, str(number), tf32=unit_of(group, work, ran_on) == "tf32")
            for number, group in enumerate(groups.all)
            if (call := group.call) and (work := group.work)
        }
        priced = timed(self.operations.values(), self.card) if self.operations else []
        self.predictions = {int(each.operation.layer): each.gpu for each in priced if each.gpu}

    @property
    def card(self) -> Card:
        """A trace without shapes is spared loading it."""
        return cards.catalogued(self.sheet)

    def kernel_times_s(self, operations: Sequence[Operation]) -> dict[int, float]:
        """By group, for one call. A group is left out if any of its operations has no price."""
        times_s, unpriced = dict[int, float](), set[int]()
        for each in timed(operations, self.card):
            number = int(each.operation.layer)
            times_s[number] = times_s.get(number, 0.0) + each.kernel_time_s
            unpriced |= set() if each.gpu else {number}
        return {number: time_s for number, time_s in times_s.items() if number not in unpriced}


@dataclass(frozen=True)
class Projection:
    """Its fields are those of the JSON."""

    predicted_kernel_time_s: float | None = None
    priced_share: float = 0.0  # of the measured kernel time
    # On another card: the measured times, each scaled by the ratio of the two cards' predictions.
    projected_kernel_time_s: float | None = None

    def finding(self, kernel_time_s: float, card: str) -> Finding:
        scaled = self.projected_kernel_time_s is not None
        found = Finding("The cost model", "prediction").with_detail(
            "{subject} predicts {predicted_kernel_time_s} of kernels on the {card}, against "
            "{kernel_time_s} in the trace. It prices {priced_share} of that time"
            + ("." if self.priced_share > 0.995 else ", and {rest}."),
            **vars(self),
            card=card,
            kernel_time_s=kernel_time_s,
            rest="scales the rest by the two cards' rates" if scaled else "keeps the rest as it is",
        )
        if not scaled:
            return found
        return found.with_detail(
            "Scaling each measured time by the model's ratio between the cards gives "
            "{projected_kernel_time_s}. The host and the network would be no faster."
        )


def _rate(card: Card, unit: str) -> float:
    return card.flops_per_s.get(unit) or card.flops_per_s["fp32"]


def _scaled_s(trace: Trace, groups: Groups, own: Card, other: Card) -> np.ndarray:
    """Each GPU event on another card, by its name alone: a product by the peaks, and any other
    kernel by the bandwidths. Neither a kernel's start nor communication is any faster."""
    bandwidths = [card.constants["dram_bytes_per_s"] for card in (own, other)]
    ratios = {
        Trait.COMMUNICATION: 1.0,
        Trait.TENSOR_CORES: _rate(own, "fp16") / _rate(other, "fp16"),
        Trait.PLAIN_FP32: _rate(own, "fp32") / _rate(other, "fp32"),
    }
    traits = [groups.gpu_traits & trait > 0 for trait in ratios]
    ratio = np.select(traits, [*ratios.values()], bandwidths[0] / bandwidths[1])
    times_s = trace.gpu.duration_ns / 1e9
    start_s = np.minimum(times_s, own.constants["launch_s"] - gap_s(own))
    return np.asarray(start_s + (times_s - start_s) * ratio)


def projection(trace: Trace, groups: Groups, own: Pricer | None, on: Pricer | None) -> Projection:
    gpu = trace.gpu
    if on is None or not (all_ns := gpu.duration_ns[gpu.is_kernel].sum(dtype=float)):
        return Projection()
    priced = {n: each for n, each in on.predictions.items() if groups.all[n].kernel_time_s}
    is_priced = np.isin(np.arange(len(groups.all)), [*priced])
    rest = gpu.is_kernel & (look_up(is_priced.astype(int), groups.of_gpu_event, 0) == 0)
    rest |= gpu.kind == Kind.COMMUNICATION
    share = float(1 - gpu.duration_ns[rest].sum(dtype=float) / all_ns)
    model_s = sum(each.kernel_time_s * groups.all[n].calls for n, each in priced.items())
    if own is None or own is on:
        return Projection(model_s + float(gpu.duration_ns[rest].sum(dtype=float)) / 1e9, share)

    def projected_s(number: int, there: Prediction) -> float:
        group, here = groups.all[number], own.predictions.get(number)
        if here and here.kernel_time_s:
            return group.kernel_time_s * there.kernel_time_s / here.kernel_time_s
        return there.kernel_time_s * group.calls

    rest_s = float(_scaled_s(trace, groups, own.card, on.card)[rest].sum())
    return Projection(
        model_s + rest_s, share, sum(map(projected_s, priced, priced.values())) + rest_s
    )


def _slower_row(group: Group, predicted_s: float) -> Record:
    return {
        "name": group.name,
        "shapes": group.shapes,
        "calls": group.calls,
        "excess_s": group.kernel_time_s - predicted_s,
        "kernel_time_s": group.kernel_time_s,
        "predicted_kernel_time_s": predicted_s,
        "slowdown": group.kernel_time_s / predicted_s,
        "longest_kernel": short_name(group.kernel),
    }


def slower_than_predicted(groups: Groups, own: Pricer | None) -> list[Record]:
    """Operators that have a model of their own kind, and ran well past its range."""
    rows, least_s = [], _WORTH_SHARE * sum(group.kernel_time_s for group in groups.all)
    for number, each in own.predictions.items() if own else ():
        group = groups.all[number]
        usual_s = group.calls * max(_SLOWER * each.kernel_time_s, each.high_s - each.idle_s)
        if group.work and group.work.modelled and group.kernel_time_s > usual_s > 0:
            rows.append(_slower_row(group, each.kernel_time_s * group.calls))
    return sorted((r for r in rows if r["excess_s"] > least_s), key=lambda r: -r["excess_s"])
