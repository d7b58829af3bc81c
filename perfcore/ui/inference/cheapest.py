"""The search for the cheapest cards, precision and parallelism that meet a TTFT and a TPOT."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import streamlit as st

from perfcore import sources
from perfcore.experiments import serving_settings as params
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.spec import Param
from perfcore.hardware.catalogue import whole_cards
from perfcore.llm.serving import findings, search
from perfcore.llm.serving.search import Offer, Search, Targets
from perfcore.ui.charts import serving
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.messages import as_text
from perfcore.ui.inference import load, setup
from perfcore.ui.model_plan import Plan

_ANY = "any"
_WEIGHTS = replace(
    params.WEIGHTS,
    name="formats",
    default=_ANY,
    help="**any** tries the model's own format, and fp8 and fp4 where a card multiplies them",
    choices=(_ANY, *params.WEIGHTS.choices),
)
_DEMANDS = {_ANY: "Any"} | load.LOADS
_DEMAND = Param(
    "demand",
    "Load",
    _ANY,
    "With a load, whole replicas are paid for. Without one, each is kept as full as it can be",
    choices=(*_DEMANDS,),
)
_TTFT = Fractional("ttft_ms", "TTFT, ms", 1000, "The longest mean time to first token", 10**8)
_TPOT = Fractional("tpot_ms", "TPOT, ms", 50, "The longest mean time per output token", 10**6)
_PRICES = Param(
    "prices",
    "Prices per GPU-hour",
    "",
    "Such as `h100-sxm=2.5, b200=5`, in your currency. Only those cards are searched. Without "
    "prices, every card is, and each counts the same",
    search.MOST_PRICE_CHARS,
)
_KEPT = "inference.searches"
_MOST_KEPT = 8
_COLUMNS = ("ttft_s", "tpot_s", "gpu_tokens_per_s", "ttft_high_s", "tpot_high_s")


def _search(
    plan: Plan, given: Mapping[str, Any], targets: Targets, prices: Mapping[str, float]
) -> Search:
    """A session keeps its last few, so that opening a section does not search again."""
    assert plan.loaded is not None, "its layers have been found"
    kept: dict[object, Search] = st.session_state.setdefault(_KEPT, {})
    key, place = (plan.loaded, *given.items(), targets, *prices.items()), st.empty()
    if key not in kept:
        keys = list(prices or whole_cards())
        cards = [(sources.predicted(name).card(), prices.get(name)) for name in keys]
        shown = -1

        def progress(share: float) -> None:
            nonlocal shown
            if (percent := 5 * int(20 * share)) != shown:
                place.progress(shown := percent, f"Searching {len(cards)} kinds of card")

        kept[key] = search.cheapest(plan.loaded, cards, [given], targets, progress)
        place.empty()
        for old in [*kept][:-_MOST_KEPT]:
            del kept[old]
    return kept[key]


def _record(offer: Offer) -> dict[str, Any]:
    plan, figures = offer.plan, offer.plan.figures()
    names = ("weights", "cache", "tp", "ep", "concurrency", "request_rate")
    return (
        {"device": plan.deployment.card.device.name}
        | {name: plan.params[name] for name in names}
        | offer.figures()
        | {name: figures[name] for name in _COLUMNS}
        | {"rests_on": plan.basis, "note": " ".join(findings.caveats(plan)) or None}
    )


def show(plan: Plan) -> None:
    controls, page = plan.controls, plan.page
    plan.layers()
    targets = Targets(*(ms / 1e3 for ms in controls.numbers(_TTFT, _TPOT)))
    typed = controls.text(_PRICES)
    given: dict[str, Any] = {"engine": setup.choose_engine(plan)}
    if (weights := controls.choice(_WEIGHTS)) != _ANY:
        given["weights"] = weights
    if (demand := controls.choice(_DEMAND, _DEMANDS)) != _ANY:
        given |= load.choose_load(plan, demand)
    given |= load.choose_lengths(plan)
    if demand != "rate":
        (given["requests_per_client"],) = controls.numbers(params.REQUESTS)
    plan.ready(context=given["input_tokens"] + given["output_tokens"])
    prices = search.parse_prices(typed)
    plan.cite(
        "predicted", "each priced card" if prices else "each catalogued card", on_this_card=False
    )
    found = _search(plan, given, targets, prices)
    verdict = as_text(search.verdict(found).text)
    if not found.offers:
        st.warning(verdict)
        return
    rows, best = [_record(offer) for offer in found.offers], found.offers[0].plan
    cost = Metric(
        "**Per million tokens**",
        "{price_per_million_tokens}",
        ["predicted", "{price_per_hour} an hour"],
    )
    rate = Metric("**Tokens/s per GPU**", "{gpu_tokens_per_s}", ["predicted", "on {gpus:GPU}"])
    plan.headline(
        rows[0] | {"plan": search.label(best)},
        Metric(
            "**Cheapest**" if prices else "**Fewest GPUs**",
            "{device}",
            ["{plan}", "{replicas:replica}"],
        ),
        cost if prices else rate,
        Metric("**TTFT**", "{ttft_s}", ["predicted mean", "up to {ttft_high_s}"], setup.TTFT),
        Metric("**TPOT**", "{tpot_s}", ["predicted mean", "up to {tpot_high_s}"], setup.TPOT),
    )
    page.chart(serving.offers([offer.plan for offer in found.offers], rows, demand != _ANY))
    page.takeaway(verdict)
    st.caption(
        f"{'' if prices else 'Give your prices in the sidebar to rank by cost. '}Narrower weights "
        "can cost accuracy, which is not judged here. A plan meets the targets as predicted, so "
        f"leave room for the range. {findings.ranges(best).text}"
    )
    plan.table("The cheapest plans", rows)
    page.formulas(
        [
            "a replica's load = the heaviest at which mean TTFT and TPOT are within the targets",
            "replicas = ⌈the load / a replica's⌉, or 1 without a load",
            "price per hour = replicas · cards · a card's price",
            "price per million tokens = price per hour / (3,600 · output tokens/s) · 1,000,000",
        ]
    )
