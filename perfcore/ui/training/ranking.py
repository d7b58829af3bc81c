"""Which settings fit this model, card and sequence length, and which of them is fastest."""

from collections.abc import Sequence
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.analysis import training
from perfcore.llm.training import ranking
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import USUAL_RANK
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan
from perfcore.ui.training import settings, step, step_charts

_GIVEN = ("seq", "lora_rank", "lora_targets", "attention", "accumulation", "gpus", "sharding")
_KEPT = "training ranking"


def _ranked(start: Forecast) -> list[Forecast]:
    """The last search is kept, so that opening a section does not repeat it."""
    known, found = st.session_state.get(_KEPT, (None, []))
    if known != start:
        bar = st.empty()

        def progress(done: int, total: int) -> None:
            if done % 8 == 0:
                bar.progress(done / total, f"Trying {total} settings")

        found = ranking.ranked(
            start, {"lora_rank": (0, start.setup.lora_rank or USUAL_RANK)}, progress
        )
        st.session_state[_KEPT] = start, found
        bar.empty()
    return list(found)


def _metric(best: Forecast) -> Metric:
    label, size = f"**{ranking.method(best.setup)}**", units.size(best.memory.total_bytes)
    if not best.fits:
        return Metric(label, "Does not fit", ["predicted", f"needs at least {size}"])
    mark = "; :orange[not checked on a GPU]" * bool(training.unchecked(best.setup))
    rate = f"{units.number(best.ranked_tokens_per_s)} tokens/s"
    return Metric(label, rate, [f"predicted{mark}", f"batch {best.setup.batch:,}, in {size}"])


def _records(found: Sequence[Forecast]) -> list[dict[str, Any]]:
    shown = ("tokens_per_s", "peak_memory_bytes", "fits", "excess_bytes", "step_s")
    return [
        {"place": place if each.fits else None, "method": ranking.method(each.setup)}
        | {"with": ", ".join(ranking.options(each.setup)), "batch": each.setup.batch}
        | {name: figures[name] for name in shown}
        | {"ranked_tokens_per_s": each.ranked_tokens_per_s}
        | {"not_checked_on_a_GPU": ", ".join(training.unchecked(each.setup)) or None}
        for place, each in enumerate(found, 1)
        for figures in [step.record(each)]
    ]


def _open(plan: Plan, forecast: Forecast) -> None:
    for name in ("batch", *ranking.SEARCHED):
        plan.controls.put(name, str(getattr(forecast.setup, name)))
    plan.controls.put("view", "step")


def show(plan: Plan) -> None:
    assert plan.loaded is not None, "a step needs a model"
    start, page = settings.choose(plan, _GIVEN), plan.page
    plan.ready(start.setup.gpus, start.setup.seq)
    best = ranking.best_of_each(found := _ranked(start))
    page.headline([_metric(each) for each in best])
    if found[0].fits:
        page.chart(step_charts.ranking_chart(found))
    page.takeaway(*(verdict.text for verdict in ranking.verdicts(found)))
    with st.container(horizontal=True):
        for each in best:
            label = f"See the step: {ranking.method(each.setup)}"
            st.button(label, on_click=_open, args=(plan, each))
    notes = [
        f"{sum(each.fits for each in found)} of {len(found)} settings fit in the card's usable "
        f"{units.size(start.capacity_bytes)}. Each takes the largest power of two up to "
        f"{ranking.MOST_BATCH} as its batch that leaves a tenth of that free. The methods train "
        "different weights, so speed alone does not choose between them, and a lead of a few "
        "percent is within the prediction's error.",
        plan.basis,
        *training.caveats(*((plan.loaded, each) for each in best)),
        *[settings.link_basis(start)] * (start.setup.gpus > 1),
    ]
    st.caption(" ".join(notes))
    plan.table("All settings, ranked", lambda: _records(found))
