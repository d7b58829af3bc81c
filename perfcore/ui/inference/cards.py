"""One load on every catalogued card, and on more and more cards of one kind."""

from collections.abc import Mapping
from dataclasses import replace

import streamlit as st

from perfcore import sources, units
from perfcore.hardware.catalogue import catalogue, usual_link_gb_per_s
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Axis
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import setup, summary, wording
from perfcore.ui.inference.summary import Outlook


def _show_bars(plan: Plan, outlooks: Mapping[str, Outlook], key: str, row_height: int) -> None:
    titles = {"Time between tokens": True, "Time to first token": False}
    for (title, decoding), column in zip(titles.items(), st.columns(2), strict=True):
        rows = []
        for name, outlook in outlooks.items():
            timed = outlook.following if decoding else outlook.first
            if not outlook.fits:
                rows += summary.time_bar(name, {}, "does not fit")
                continue
            rows += summary.time_bar(name, timed.parts_s, units.duration(timed.time_s))
            if timed.roofline_s:
                rows.append(plots.bound(name, timed.roofline_s))
        axis = Axis("", unit="s")
        chart = plots.bars(title, "Grey: roofline.", axis, plots.PART_COLOURS, rows, row_height)
        with column:
            plan.chart(replace(chart, origin=key))


def _capacity(plan: Plan, outlook: Outlook) -> dict[str, int]:
    memory = outlook.deployment.memory
    return {
        "largest_batch": memory.largest_batch(outlook.context),
        "largest_context": memory.largest_context(outlook.batch, setup.context_limit(plan)),
    }


def _marked(name: str, outlook: Outlook) -> str:
    return f"{name} †" if outlook.deployment.precision.substitutions else name


def _show_best(fitting: Mapping[str, Outlook], total: int) -> None:
    name, best = next(iter(fitting.items()))
    soonest = min(fitting, key=lambda card: fitting[card].first.time_s)
    rate = wording.token_rate(best.following.tokens_per_s)
    first = units.duration(fitting[soonest].first.time_s)
    at_a_time = f"predicted; {units.count(best.deployment.ranks, 'card')} at a time"
    show_cards(
        [
            Card("**Kinds of card that fit**", f"{len(fitting)} of {total}", [at_a_time]),
            Card("**Fastest decode**", rate, [f"predicted for {name}"]),
            Card("**Soonest first token**", first, [f"predicted for {soonest}"]),
        ]
    )


def _link_bytes_per_s(outlook: Outlook) -> float | None:
    deployment = outlook.deployment
    return deployment.link.bandwidth_bytes_per_s if deployment.ranks > 1 else None


def _link_basis(outlook: Outlook) -> str:
    if outlook.deployment.ranks == 1:
        return ""
    return (
        "Tensor parallelism is predicted only, on each card's usual link, which the table gives, "
        f"and an assumed {units.duration(outlook.deployment.link.latency_s)} a hop."
    )


def show_catalogue(plan: Plan) -> None:
    chosen = summary.choose_outlook(plan, link_from_ranks=None)
    setup.ready(plan, chosen.deployment, chosen.context)
    outlooks, kinds = [], {}
    for sheet in catalogue().values():
        card = sources.predicted(sheet.key).card()
        kinds[card.device.name] = card.kind
        usual_bytes_per_s = usual_link_gb_per_s(sheet) * 1e9
        link = replace(chosen.deployment.link, bandwidth_bytes_per_s=usual_bytes_per_s)
        deployment = replace(chosen.deployment, card=card, link=link)
        outlooks.append(replace(chosen, deployment=deployment))
    outlooks.sort(key=lambda outlook: (not outlook.fits, outlook.following.time_s))
    named = {outlook.deployment.card.device.name: outlook for outlook in outlooks}
    fitting = {name: outlook for name, outlook in named.items() if outlook.fits}
    if fitting:
        _show_best(fitting, len(named))
        marked = {_marked(name, outlook): outlook for name, outlook in fitting.items()}
        _show_bars(
            plan,
            marked,
            "Predicted for each card; most are uncalibrated",
            14 if len(fitting) > 12 else 24,
        )
        name, best = next(iter(fitting.items()))
        st.markdown(f"{name} is the fastest. {wording.limit(best.deployment, best.following)}")
    else:
        st.warning("This load fits no card. Take more cards, narrower weights or a smaller load.")
    st.caption(
        "A card without a shipped calibration is scaled from the H100's by its datasheet, and may "
        "be off by half. † marks a card that lacks a chosen type, as the table explains. "
        + _link_basis(chosen)
    )
    plan.formulas([f"# on {outlooks[0].deployment.card.device.name}", "", *outlooks[0].formulas()])
    plan.table(
        "Predictions by card",
        [
            {"card": name}
            | outlook.record()
            | _capacity(plan, outlook)
            | {"link_bytes_per_s": _link_bytes_per_s(outlook)}
            | {"calibration": kinds[name]}
            | {"note": "; ".join(outlook.deployment.precision.substitutions) or None}
            for name, outlook in named.items()
        ],
    )


def _scaling(outlooks: Mapping[int, Outlook]) -> str:
    fitting = {ranks: outlook.following for ranks, outlook in outlooks.items() if outlook.fits}
    if not fitting:
        return f"This load does not fit on up to {units.count(max(outlooks), 'such card')}."
    fewest, fastest = min(fitting), min(fitting, key=lambda ranks: fitting[ranks].time_s)
    text = (
        f"This load needs at least **{fewest} cards**" if fewest > 1 else "This load fits one card"
    )
    if fastest == fewest:
        return f"{text}, and no larger number that divides its heads decodes faster."
    best, speedup = fitting[fastest], fitting[fewest].time_s / fitting[fastest].time_s
    return (
        f"{text}. Decoding is fastest on **{fastest}**: {units.number(speedup)}× the speed for "
        f"{units.number(fastest / fewest)}× the cards, with "
        f"{units.percent(best.link_s / best.time_s)} of each step spent on the link."
    )


def show_parallel(plan: Plan) -> None:
    chosen = summary.choose_outlook(plan, link_from_ranks=1)
    summary.open_view(plan, chosen)
    deployment = chosen.deployment
    outlooks = {
        ranks: replace(chosen, deployment=replace(deployment, ranks=ranks))
        for ranks in possible_ranks(deployment.model)
    }
    if any(outlook.fits for outlook in outlooks.values()):
        named = {units.count(ranks, "card"): outlook for ranks, outlook in outlooks.items()}
        _show_bars(plan, named, f"Predicted only, for {deployment.card.device.name}", 22)
    text = _scaling(outlooks)
    caches = {r: o.deployment.memory.cache.kv_bytes(chosen.context) for r, o in outlooks.items()}
    copied = [ranks for ranks, size in caches.items() if size * ranks > caches[1]]
    if copied:
        text += f" From {copied[0]} cards on, they hold copies of the same cache."
    st.markdown(text)
    st.caption(
        f"{wording.link_basis(deployment)} It is taken to join all the cards, though a server "
        f"usually has eight. Predicted from {plan.rates}."
    )
    plan.formulas(chosen.formulas())
    plan.table(
        "Predictions by number of cards",
        [
            {"cards": ranks}
            | outlook.record()
            | {"link_share": outlook.following.link_s / outlook.following.time_s}
            | _capacity(plan, outlook)
            for ranks, outlook in outlooks.items()
        ],
    )
