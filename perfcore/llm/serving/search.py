"""The cheapest cards, precision and parallelism that meet a TTFT and a TPOT.

No plan beats its own roofline, which takes little time to work out. So plans are priced in the
order of their roofline's cost, until that is dearer than the plans already found.
"""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from perfcore.costmodel.card import Card
from perfcore.errors import InputError, quoted
from perfcore.findings import Finding
from perfcore.hardware import catalogue
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.inference.precision import WEIGHT_FORMATS
from perfcore.llm.inference.sharding import possible_expert_ranks, possible_ranks
from perfcore.llm.serving.engine import MAX_SLOTS
from perfcore.llm.serving.plan import SERVER_CARDS, ServingPlan, Settings, layers_of, plan_for
from perfcore.llm.serving.steady_state import Outcome
from perfcore.llm.serving.step_times import RooflineTimes, StepTimes

Rank = tuple[float, float]  # what a given load costs, and then what a token does

MOST_OFFERS = 10
_NO_RANK = (math.inf, math.inf)
_LOADS = sorted({round(2 ** (step / 8)) for step in range(8 * 13 + 1)})  # running requests
_LIGHT_LOADS = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7)  # which only a rate can keep up
_PRICE = re.compile(r"(.+?)\s*[=:]\s*[$€£]?\s*(\d+(?:[.,]\d+)?|\.\d+)\s*(?:[,;\n]\s*|\s+|$)")
MOST_PRICE_CHARS = 8000


class Targets(NamedTuple):
    """The longest mean TTFT and TPOT."""

    ttft_s: float = math.inf
    tpot_s: float = math.inf

    def met_by(self, outcome: Outcome) -> bool:
        ttft_s = outcome.ttft_s
        return ttft_s is not None and ttft_s <= self.ttft_s and outcome.tpot_s <= self.tpot_s


@dataclass(frozen=True)
class Offer:
    plan: ServingPlan  # one replica, under its part of the load
    price: float | None  # of a card for an hour
    replicas: int
    most_tokens_per_s: float  # of a replica, within the targets
    has_demand: bool  # a load was given, so whole replicas are paid for

    @property
    def rank(self) -> Rank:
        """Without prices every card costs the same."""
        hourly = (self.price or 1) * self.plan.settings.tp
        return self.has_demand * hourly * self.replicas, hourly / self.most_tokens_per_s

    def figures(self) -> dict[str, Any]:
        gpus, rate = self.replicas * self.plan.settings.tp, self.plan.figures()["tokens_per_s"]
        hourly = self.price and self.price * gpus
        return {
            "replicas": self.replicas,
            "gpus": gpus,
            "price_per_hour": hourly,
            "price_per_million_tokens": hourly and hourly / (3600 * rate * self.replicas) * 1e6,
        }


def parse_prices(text: str) -> dict[str, float]:
    """`h100-sxm=2.50, b200=5` by the catalogue's keys. The currency is the user's."""
    prices, rest = {}, text.strip()
    if len(rest) > MOST_PRICE_CHARS:
        raise InputError(f"prices is longer than {MOST_PRICE_CHARS:,} characters")
    while rest:
        match = _PRICE.match(rest)
        if (
            not match
            or "=" in match[1]
            or not 0 < (price := float(match[2].replace(",", "."))) < 1e9
        ):
            raise InputError(f"a price is above 0 and looks like h100-sxm=2.5, got {quoted(rest)}")
        if (key := catalogue.by_key(match[1].strip()).key) in prices:
            raise InputError(f"{key} has two prices")
        prices[key], rest = price, rest[match.end() :]
    return prices


def candidates(loaded: LoadedModel, card: Card, given: Mapping[str, Any]) -> Iterator[ServingPlan]:
    """The settings that are not `given` vary: up to one server's cards, and the checkpoint's own
    format or a narrower one that the card multiplies."""
    model, own_bits = layers_of(loaded), WEIGHT_FORMATS[loaded.weights].bits
    narrower = [
        n for n in ("fp8", "fp4") if n in card.flops_per_s and WEIGHT_FORMATS[n].bits < own_bits
    ]
    alone = card.sheet is not None and (card.sheet.parent or "laptop" in card.sheet.key)
    counts = [n for n in possible_ranks(model) if n <= (1 if alone else SERVER_CARDS)]
    for weights in [given["weights"]] if "weights" in given else [loaded.weights, *narrower]:
        for tp in [given["tp"]] if "tp" in given else counts:
            groups = possible_expert_ranks(model, tp)
            if "tp" not in given and given.get("ep", 1) not in groups:
                continue
            for ep in [given["ep"]] if "ep" in given else sorted({1, groups[-1]}):
                settings = Settings(**{**given, "weights": weights, "tp": tp, "ep": ep})
                yield plan_for(loaded, card, settings)


class _Candidate(NamedTuple):
    plan: ServingPlan
    given: Mapping[str, Any]
    price: float | None

    def offer(self, load: float, outcome: Outcome) -> Offer:
        """With a replica at that load. Of a given load, each replica takes an equal share."""
        plan, clients, rate = (
            self.plan,
            self.given.get("concurrency"),
            self.given.get("request_rate"),
        )
        if rate:
            replicas = math.ceil(rate / outcome.requests_per_s)
            plan = plan.changed(request_rate=rate / replicas, concurrency=None)
        else:
            replicas = math.ceil((clients or load) / load)
            plan = plan.changed(concurrency=math.ceil((clients or load) / replicas))
        tokens_per_s = outcome.requests_per_s * plan.settings.output_tokens
        return Offer(plan, self.price, replicas, tokens_per_s, bool(rate or clients))

    def best(self, times: StepTimes, targets: Targets, to_beat: Rank = _NO_RANK) -> Offer | None:
        """At the heaviest load within the targets, which bisection finds."""
        server, by_rate = self.plan.server(times), bool(self.given.get("request_rate"))
        most = server.most_running
        if by_rate:
            loads = [load for load in (*_LIGHT_LOADS, *_LOADS) if load < most]
        else:
            most = min(int(most), self.given.get("concurrency") or MAX_SLOTS)
            loads = [*(load for load in _LOADS if load < most), most]
        low, high, found = 0, len(loads), None
        middle = high - 1
        while low < high:
            if by_rate:
                outcome = server.with_running(loads[middle])
            else:
                each = self.plan.settings.requests_per_client
                outcome = server.with_clients(int(loads[middle]), each)
            offer = self.offer(loads[middle], outcome)
            if targets.met_by(outcome):
                low, found = middle + 1, offer
            elif offer.rank >= to_beat:  # a lighter load only costs more
                return None
            else:
                high = middle
            middle = (low + 2 * high) // 3  # heavy loads settle it sooner
        return found if found and found.rank < to_beat else None


class Search(NamedTuple):
    offers: list[Offer]  # the cheapest first, and one for each card and format
    tried: int
    fitting: int
    nearest: ServingPlan | None  # where nothing fits or meets the targets, what comes closest


def cheapest(
    loaded: LoadedModel,
    cards: Iterable[tuple[Card, float | None]],
    givens: Iterable[Mapping[str, Any]],
    targets: Targets,
    progress: Callable[[float], object] = lambda share: None,
) -> Search:
    """`cards` come with their prices. Each of `givens` fixes some of the settings."""
    cards, givens = list(cards), list(givens)
    if any(given.get("concurrency") and given.get("request_rate") for given in givens):
        raise InputError("a search takes concurrency or request_rate, and not both")
    bounds, fitting, too_large = [], [], []
    for done, (card, price) in enumerate(cards):
        progress(done / len(cards) / 2)
        for given in givens:
            for plan in candidates(loaded, card, given):
                if not plan.fits:
                    too_large.append(plan)
                else:
                    roofline = RooflineTimes(plan.deployment, plan.settings.engine)
                    fitting.append((roofline.step_s(1, plan.server(roofline).context), plan))
                    candidate = _Candidate(plan, given, price)
                    if bound := candidate.best(roofline, targets):
                        bounds.append((bound.rank, candidate))
    if not fitting and not too_large:
        raise InputError(f"ep must divide the model's experts and some tp up to {SERVER_CARDS}")
    if not fitting:
        return Search([], len(too_large), 0, min(too_large, key=lambda plan: plan.shortfall_bytes))
    bounds.sort(key=lambda each: each[0])
    best: dict[tuple[Card, str], Offer] = {}
    offers: list[Offer] = []
    for done, (least, candidate) in enumerate(bounds):
        progress((1 + done / len(bounds)) / 2)
        key = candidate.plan.deployment.card, candidate.plan.deployment.weights
        to_beat = offers[-1].rank if len(offers) == MOST_OFFERS else _NO_RANK
        to_beat = min(to_beat, best[key].rank) if key in best else to_beat
        if least < to_beat and (offer := candidate.best(candidate.plan.times, targets, to_beat)):
            best[key] = offer
            offers = sorted(best.values(), key=lambda each: each.rank)[:MOST_OFFERS]
    fitting.sort(key=lambda each: each[0])
    alone = (
        plan.changed(concurrency=1, request_rate=None) for _, plan in fitting[: 4 * MOST_OFFERS]
    )
    nearest = None if offers else min(alone, key=lambda plan: _miss(plan, targets), default=None)
    return Search(offers, len(fitting) + len(too_large), len(fitting), nearest)


def _miss(plan: ServingPlan, targets: Targets) -> float:
    outcome = plan.outcome_with()
    return max((outcome.ttft_s or math.inf) / targets.ttft_s, outcome.tpot_s / targets.tpot_s)


def label(plan: ServingPlan) -> str:
    settings = plan.settings
    name = f"{settings.tp} × {plan.deployment.card.device.name}, {settings.weights}"
    return name + f", ep={settings.ep}" * (settings.ep > 1)


def verdict(search: Search) -> Finding:
    finding = Finding(
        "The search", "cheapest", figures={"tried": search.tried, "fitting": search.fitting}
    )
    plan = search.offers[0].plan if search.offers else search.nearest
    assert plan is not None, "some plan was tried"
    figures = plan.params | plan.figures() | {"card": plan.deployment.card.device.name}
    what = "{tp} × {card} with {weights} weights" + " and ep={ep}" * (plan.settings.ep > 1)
    times = "a TTFT of {ttft_s}" + " and a TPOT of {tpot_s}" * bool(figures["tpot_s"])
    if not search.fitting:
        return replace(finding, cause="does not fit").with_detail(
            f"None of the {{tried:plan}} fits. {what} comes closest, and lacks {{shortfall_bytes}} "
            "on each card. Allow narrower weights, more cards or shorter requests.",
            **figures,
        )
    if not search.offers:
        return replace(finding, cause="too slow").with_detail(
            f"None of the {{fitting:plan}} that fit meets the targets. With one client, {what} "
            f"comes closest, at {times}.",
            **figures,
        )
    offer = search.offers[0]
    lead = "Of {tried:plan}, the " + (
        "cheapest" if offer.price else "one that takes the fewest GPUs"
    )
    load = "{concurrency:client}" if plan.settings.concurrency else "{request_rate} requests/s"
    each = "Each of {replicas:replica}" if offer.replicas > 1 else "It"
    finding = finding.with_detail(
        f"{lead} is {what}. {each} serves {load} at {times}.", **figures, **offer.figures()
    )
    if offer.price:
        return finding.with_detail(
            "That costs {price_per_hour} an hour, or {price_per_million_tokens} for a million "
            "output tokens."
        )
    return finding
