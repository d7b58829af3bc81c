"""Contiguous against paged cache, and a shared prefix, with the memory that each wastes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from perfcore import units
from perfcore.experiments.spec import Param
from perfcore.findings import Finding
from perfcore.llm.serving import paging
from perfcore.llm.serving.paging import SCHEMES, Holding
from perfcore.llm.serving.traffic import Floats
from perfcore.ui.charts import plots
from perfcore.ui.charts.style import BLUE, GREEN, ORANGE, PURPLE, RED, Axis, Chart
from perfcore.ui.frame.layout import Metric
from perfcore.ui.inference import serving, setup
from perfcore.ui.model_plan import Plan

_PAGE = Param("page_tokens", "Page, tokens", 16, "Tokens in a page", 65_536)
_PARTS = {"needed": GREEN, "copies of the prefix": ORANGE, "empty": RED}
_SCHEME_COLOURS = dict(zip(SCHEMES, (PURPLE, BLUE, GREEN), strict=True))
_REQUESTS_PER_SLOT = 12
_LEAST_REQUESTS = 200
_WASTE = Metric(
    "**{name}**",
    "{wasted_share} wasted",
    ["simulated; {empty_share} empty", "{requests_that_fit:request} would fit"],
    "Waste is empty space and further copies of the shared prefix",
)


def _means_bytes(holding: Holding) -> dict[str, float]:
    series = (holding.needed_bytes, holding.repeated_bytes, holding.empty_bytes)
    return {name: float(part.mean()) for name, part in zip(_PARTS, series, strict=True)}


def _waste_chart(held: Mapping[str, Holding]) -> Chart:
    rows = [(scheme, _means_bytes(holding)) for scheme, holding in held.items()]
    return plots.stacked_bars("Mean cache memory", "", plots.BYTES, _PARTS, rows, 56)


def _history_chart(held: Mapping[str, Holding], at_s: Floats) -> Chart:
    marks = []
    for scheme, holding in held.items():
        marks += plots.line(scheme, zip(at_s, holding.total_bytes, strict=True))
    axes = Axis("Time", unit="s"), plots.BYTES
    return plots.curves("Cache memory over time", "", axes, _SCHEME_COLOURS, marks)


def _record(scheme: str, holding: Holding, requests_that_fit: int) -> dict[str, Any]:
    means = {f"{name.split()[0]}_bytes": size for name, size in _means_bytes(holding).items()}
    return {"scheme": scheme, **means} | {
        "peak_bytes": float(holding.total_bytes.max()),
        "wasted_share": holding.wasted_share,
        "empty_share": float(holding.empty_bytes.sum() / holding.total_bytes.sum()),
        "requests_that_fit": requests_that_fit,
    }


def _finding(records: Sequence[Mapping[str, Any]], longest: int, page: int, prefix: int) -> Finding:
    contiguous, paged, shared = records
    finding = Finding("The cache", "fragmentation", contiguous["wasted_share"]).with_detail(
        "Reserving {longest:token} for every request leaves **{contiguous_bytes}** empty; pages of "
        "{page} leave **{paged_bytes}**.",
        longest=longest,
        page=page,
        contiguous_bytes=contiguous["empty_bytes"],
        paged_bytes=paged["empty_bytes"],
    )
    if paged["copies_bytes"] > shared["copies_bytes"]:
        return finding.with_detail(
            "Sharing the prefix cuts its copies from **{before_bytes}** to **{after_bytes}**.",
            before_bytes=paged["copies_bytes"],
            after_bytes=shared["copies_bytes"],
        )
    why = "that needs a prefix of a page or more, a layer without a window, and two slots"
    return finding.with_detail(f"Sharing the prefix saves nothing: {why}.") if prefix else finding


def show(plan: Plan) -> None:
    scene = serving.choose_scene(plan, default_slots=32)
    usual = min(512, plan.context_limit(serving.MAX_TOKENS) // 4)
    prefix, page = plan.controls.numbers(
        Param("prefix", "Shared prefix", usual, "Tokens", serving.MAX_TOKENS, low=0), _PAGE
    )
    traffic = replace(scene.traffic, prefix_tokens=prefix)
    scene = serving.open_scene(plan, replace(scene, traffic=traffic))
    deployment, memory, longest = scene.deployment, scene.deployment.memory, traffic.longest_tokens
    times = scene.times()
    count = max(_LEAST_REQUESTS, _REQUESTS_PER_SLOT * scene.slots)
    run = scene.server(times, "in-flight").run(count)
    at_s = paging.moments_s(run)
    tokens = paging.cached_tokens(run, at_s)
    held = paging.holdings(
        tokens, memory.cache, deployment.cache, longest=longest, page=page, prefix=prefix
    )
    mean_sequences = float((tokens > 0).sum(axis=1).mean())
    room_bytes = memory.cache_room_bytes(memory.largest_batch(longest), longest)
    reused = paging.reusable_tokens(memory.cache, prefix, page)
    prompt = prefix + traffic.prompt_tokens
    prefills = ((times, prompt), (times, prompt), (scene.times(reused), prompt - reused))
    records: list[dict[str, Any]] = [
        _record(scheme, holding, holding.sequences_in(room_bytes, mean_sequences))
        | {"mean_prefill_s": own.step_s(0, 0, new, new)}
        for (scheme, holding), (own, new) in zip(held.items(), prefills, strict=True)
    ]
    plan.page.headline([_WASTE.of(r | {"name": r["scheme"].capitalize()}) for r in records])
    plan.page.chart(_waste_chart(held))
    finding = _finding(records, longest, page, prefix)
    if reused:
        before_s, after_s = (record["mean_prefill_s"] for record in records[1:])
        finding = finding.with_change("skip the shared prefix in each prefill", before_s, after_s)
    plan.page.takeaway(finding.text)
    what = f"Each scheme holds the same {count:,} requests, under in-flight batching."
    setup.show_basis(plan, deployment, what, scene.engine)
    plan.page.section("Cache memory over time", lambda: plan.page.chart(_history_chart(held, at_s)))
    plan.table("Simulated cache memory", records)
    plan.page.formulas(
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
