"""Contiguous against paged cache, and a shared prefix, with the memory that each wastes."""

from collections.abc import Mapping
from dataclasses import replace

import streamlit as st

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.llm.serving import paging
from perfcore.llm.serving.paging import SCHEMES, Holding
from perfcore.llm.serving.step_times import PredictedTimes
from perfcore.llm.serving.traffic import Floats
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, RED, Axis, Chart
from perfcore.ui.frame.blocks import Card, show_cards
from perfcore.ui.frame.planning import Plan
from perfcore.ui.inference import serving, setup

_PAGE = Param("page_tokens", "Page, tokens", 16, "Tokens in a page", 65_536)
_PARTS = {"needed": GREEN, "copies of the prefix": ORANGE, "empty": RED}
_SCHEME_COLOURS = dict(zip(SCHEMES, (PURPLE, BLUE, GREEN), strict=True))
_REQUESTS_PER_SLOT = 12
_LEAST_REQUESTS = 200


def _means_bytes(holding: Holding) -> dict[str, float]:
    series = (holding.needed_bytes, holding.repeated_bytes, holding.empty_bytes)
    return {name: float(part.mean()) for name, part in zip(_PARTS, series, strict=True)}


def _empty(holding: Holding) -> str:
    return units.percent(float(holding.empty_bytes.sum() / holding.total_bytes.sum()))


def _waste_chart(held: Mapping[str, Holding]) -> Chart:
    rows = []
    for scheme, holding in held.items():
        parts = _means_bytes(holding)
        tips = {name: units.size(size) for name, size in parts.items()}
        rows += plots.stack(scheme, parts, tips, units.size(sum(parts.values())))
    return plots.bars("Mean cache memory", "", Axis("", unit="B"), _PARTS, rows, 56)


def _history_chart(held: Mapping[str, Holding], at_s: Floats) -> Chart:
    rows = [
        plots.point(scheme, x, y, f"{scheme}: {units.size(y)}")
        for scheme, holding in held.items()
        for x, y in zip(at_s.tolist(), holding.total_bytes.tolist(), strict=True)
    ]
    axes = Axis("Time", unit="s"), Axis("", unit="B")
    return plots.curves("Cache memory over time", "", axes, _SCHEME_COLOURS, rows, 318)


def _verdict(held: Mapping[str, Holding], longest: int, page: int, prefix: int) -> str:
    contiguous, paged, shared = (_means_bytes(holding) for holding in held.values())
    text = (
        f"Reserving {longest:,} tokens for every request leaves "
        f"**{units.size(contiguous['empty'])}** empty; pages of {page:,} leave "
        f"**{units.size(paged['empty'])}**."
    )
    if saved_bytes := paged["copies of the prefix"] - shared["copies of the prefix"]:
        return f"{text} Storing the prefix once saves **{units.size(saved_bytes)}** more."
    if prefix:
        text += (
            " Sharing the prefix saves nothing: that needs a prefix of a page or more, a layer "
            "without a window, and two slots."
        )
    return text


def show(plan: Plan) -> None:
    scene = serving.choose_scene(plan, default_slots=32)
    usual = min(512, setup.context_limit(plan) // 4)
    prefix, page = plan.controls.numbers(
        Param("prefix", "Shared prefix", usual, "Tokens", serving.MAX_TOKENS, low=0), _PAGE
    )
    traffic = replace(scene.traffic, prefix_tokens=prefix)
    scene = serving.open_scene(plan, replace(scene, traffic=traffic))
    deployment, memory, longest = scene.deployment, scene.deployment.memory, traffic.longest_tokens
    serving.simulating(plan, deployment)
    times = PredictedTimes(deployment)
    count = max(_LEAST_REQUESTS, _REQUESTS_PER_SLOT * scene.slots)
    run = scene.server(times, "in-flight").run(count)
    at_s = paging.moments_s(run)
    tokens = paging.cached_tokens(run, at_s)
    held = paging.holdings(
        tokens, memory.cache, deployment.cache, longest=longest, page=page, prefix=prefix
    )
    mean_sequences = float((tokens > 0).sum(axis=1).mean())
    room_bytes = memory.cache_room_bytes(memory.largest_batch(longest), longest)
    fitting = {name: one.sequences_in(room_bytes, mean_sequences) for name, one in held.items()}
    show_cards(
        [
            Card(
                f"**{scheme.capitalize()}**",
                f"{units.percent(holding.wasted_share)} wasted",
                [f"simulated; {_empty(holding)} empty; {fitting[scheme]:,} requests fit"],
                "Waste is empty space and further copies of the shared prefix",
            )
            for scheme, holding in held.items()
        ]
    )
    left, right = st.columns(2)
    with left:
        plan.chart(_waste_chart(held))
    with right:
        plan.chart(_history_chart(held, at_s))
    verdict = _verdict(held, longest, page, prefix)
    if reused := paging.reusable_tokens(memory.cache, prefix, page):
        prompt = prefix + traffic.prompt_tokens
        sooner_s = PredictedTimes(deployment, reused).prefill_s(prompt)
        verdict += (
            f" It need not be fed again either, so a mean prompt takes a predicted "
            f"{units.duration(sooner_s)} instead of {units.duration(times.prefill_s(prompt))}."
        )
    st.markdown(verdict)
    serving.caption(
        plan,
        deployment,
        f"{count:,} requests under in-flight batching, the same run for each scheme.",
    )
    plan.formulas(
        [
            *scene.formulas(times),
            f"contiguous = requests · the cache of {longest:,} tokens, "
            f"{units.size(memory.cache.total_bytes(longest, 1, deployment.cache))}",
            f"paged = Σ ⌈tokens / {page}⌉ pages, so a request leaves about ({page} − 1)/2 = "
            f"{(page - 1) / 2:g} tokens empty",
            f"shared = paged − (requests − 1) · ⌊{prefix:,} / {page}⌋ pages, in unwindowed layers",
            "wasted = 1 − needed / allocated, where the prefix is needed once",
            f"room = {units.size(room_bytes)} free / a request's mean allocation",
        ]
    )
    plan.table(
        "Simulated cache memory",
        [
            {"scheme": scheme}
            | {f"{name.split()[0]}_bytes": size for name, size in _means_bytes(holding).items()}
            | {
                "peak_bytes": float(holding.total_bytes.max()),
                "wasted_share": holding.wasted_share,
                "requests_that_fit": fitting[scheme],
            }
            for scheme, holding in held.items()
        ],
    )
