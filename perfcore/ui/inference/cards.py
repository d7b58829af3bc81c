"""One batch on every catalogued card, and on more and more cards of one kind."""

from collections.abc import Mapping
from dataclasses import replace

import streamlit as st

from perfcore import sources, units
from perfcore.costmodel.timing.collectives import usual_link
from perfcore.findings import Finding, words
from perfcore.hardware.catalogue import catalogue
from perfcore.llm.inference import findings
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import formulas, setup, summary
from perfcore.ui.model_plan import Plan

_BARS_HEIGHT = 260  # in pixels, of all the rows together
_MOST_BARS = 20
_HEADLINE = (
    Metric(
        "**Kinds of card that fit**", "{fitting} of {kinds}", ["predicted; {ranks:card} at a time"]
    ),
    Metric(
        "**Lowest TPOT**",
        "{tpot_s}",
        ["predicted for {fastest}; {tokens_per_s} tokens/s"],
        setup.TPOT,
    ),
    Metric("**Lowest TTFT**", "{least_ttft_s}", ["predicted for {soonest}"], setup.TTFT),
)


def _bars(options: Mapping[str, StaticBatch], phase: str, origin: str = "") -> Chart:
    timed = {name: served.phase(phase) for name, served in options.items() if served.fits}
    chart = plots.stacked_bars(
        summary.PHASES[phase],
        "Grey: roofline.",
        plots.SECONDS,
        plots.PART_COLOURS,
        [(name, timed[name].parts_s if name in timed else {}) for name in options],
        row_height=max(13, min(24, _BARS_HEIGHT // len(options))),
        total_text=lambda time_s: units.duration(time_s) if time_s else "does not fit",
        more=[plots.bound(name, one.roofline_s) for name, one in timed.items() if one.roofline_s],
    )
    return replace(chart, origin=origin)


def show_catalogue(plan: Plan) -> None:
    chosen, page = setup.choose_batch(plan, link_from_ranks=None), plan.page
    ranks = chosen.deployment.ranks
    plan.ready(ranks, chosen.context)
    each = "each catalogued card" if ranks == 1 else f"{ranks} of each catalogued card"
    plan.cite("predicted", each, on_this_card=False)
    own = plan.card.sheet
    sheets = [sheet for sheet in catalogue().values() if not sheet.parent or sheet == own]
    options = [
        chosen.on(card=card, link=usual_link(card.sheet))
        for card in (sources.predicted(sheet.key).card() for sheet in sheets)
    ]
    options.sort(key=lambda served: (not served.fits, served.decode.time_s))
    named = {served.deployment.card.device.name: served for served in options}
    first, best = next(iter(named.items()))
    fitting = {name: served for name, served in named.items() if served.fits}
    marked = {
        f"{name} †" if served.deployment.precision.substitutions else name: served
        for place, (name, served) in enumerate(fitting.items())
        if place < _MOST_BARS or served.deployment.card.sheet == own
    }
    if fitting:
        ttft_s, soonest = min((served.prefill.time_s, name) for name, served in fitting.items())
        figures = {"fitting": len(fitting), "kinds": len(named), "ranks": ranks, "fastest": first}
        figures |= {"soonest": soonest, "least_ttft_s": ttft_s}
        plan.headline(best.record() | figures, *_HEADLINE)
        page.chart(_bars(marked, "decode"))
        limit = findings.limit(best, "decode").with_change("")
        page.takeaway(f"{first} has the lowest TPOT. {words(limit, bold=True)}")
    else:
        st.warning("This batch fits no card. Take more cards, narrower weights or a smaller batch.")
    hop = "Tensor parallelism is predicted only, with NCCL on each card's usual link."
    if len(marked) < len(fitting):
        st.caption(
            f"The charts show the {_MOST_BARS} cards with the lowest TPOT, and the chosen one if "
            "it fits. The table has them all."
        )
    st.caption(
        "A card that the table calls uncalibrated is scaled from another by its datasheet, and may "
        f"be off by half. † marks a card that lacks a chosen type. {hop * (ranks > 1)}"
    )
    if fitting:
        page.section("TTFT by card", lambda: page.chart(_bars(marked, "prefill")))

    def record(served: StaticBatch) -> dict[str, object]:
        card = served.deployment.card
        return summary.record(plan, served) | {
            "link_bytes_per_s": served.deployment.link.rated_bytes_per_s if ranks > 1 else None,
            "calibration": card.kind,
            "predictions": card.label,
            "note": "; ".join(served.deployment.precision.substitutions) or None,
        }

    plan.table(
        "Predictions by card", lambda: [{"device": k} | record(one) for k, one in named.items()]
    )
    plan.table(
        "Decode and prefill on the first card",
        [{"device": first} | findings.phase_figures(best, phase) for phase in summary.PHASES],
    )
    page.formulas([f"# on {first}", "", *formulas.of_batch(best)])


def _scaling(options: Mapping[int, StaticBatch]) -> Finding:
    finding = Finding("This batch", "scaling")
    fitting = {ranks: served.decode for ranks, served in options.items() if served.fits}
    if not fitting:
        return finding.with_detail("{subject} does not fit on up to {n:card}.", n=max(options))
    fewest, fastest = min(fitting), min(fitting, key=lambda ranks: fitting[ranks].time_s)
    needs = "needs at least **{fewest:card}**" if fewest > 1 else "fits one card"
    finding = finding.with_detail(f"{{subject}} {needs}.", fewest=fewest, fastest=fastest)
    if fastest == fewest:
        finding = finding.with_detail("No larger number that divides its heads has a lower TPOT.")
    else:
        best = fitting[fastest]
        finding = finding.with_detail(
            "TPOT falls from {most_s} to {least_s} on **{fastest:card}**, where {link_share} of "
            "each step is spent on the link.",
            most_s=fitting[fewest].time_s,
            least_s=best.time_s,
            link_share=best.link_s / best.time_s,
        )
    cache_bytes = {ranks: served.footprint.cache_bytes for ranks, served in options.items()}
    if copied := [ranks for ranks, size in cache_bytes.items() if size * ranks > cache_bytes[1]]:
        detail = "From {copied:card} on, they hold copies of the same KV cache."
        return finding.with_detail(detail, copied=copied[0])
    return finding


def show_parallel(plan: Plan) -> None:
    chosen, page = setup.choose_batch(plan, link_from_ranks=1), plan.page
    summary.open_view(plan, chosen)
    options = {ranks: chosen.split(ranks) for ranks in possible_ranks(chosen.deployment.model)}
    named = {units.count(ranks, "card"): served for ranks, served in options.items()}
    origin = f"Predicted for each number of {plan.card.device.name}"
    page.chart(_bars(named, "decode", origin))
    page.takeaway(_scaling(options).text)
    st.caption(
        f"{setup.link_basis(chosen.deployment)} It is taken to join all the cards, though a server "
        f"usually has eight. {plan.basis}"
    )
    page.section("TTFT by number of cards", lambda: page.chart(_bars(named, "prefill", origin)))
    plan.table(
        "Predictions by number of cards",
        lambda: [
            {"cards": ranks}
            | summary.record(plan, served)
            | {"link_share": served.decode.link_s / served.decode.time_s}
            for ranks, served in options.items()
        ],
    )
    page.formulas(formulas.of_batch(chosen))
