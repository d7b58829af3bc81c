"""The page's headline, and its views: layers, operators, roofline, memory and advice."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import streamlit as st

from perfcore import units
from perfcore.analysis.checks import Figure
from perfcore.experiments.spec import Param
from perfcore.findings import Finding, words
from perfcore.modules.advice import advise, largest_batch
from perfcore.modules.results import Advice, ModelRow
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.messages import literal, one_line_errors
from perfcore.ui.model_check import figure_metric
from perfcore.ui.model_plan import kernel_formula
from perfcore.ui.your_model import charts, records, takeaways
from perfcore.ui.your_model.jobs import ModelJobs, await_ceilings, measure_button, why_not_measured
from perfcore.ui.your_model.layer_groups import layer_groups
from perfcore.ui.your_model.page import ModelPage

_VIEW = Param("view", "View", "layers", "")
_VIEWS = {name: name.title() for name in ("layers", "operators", "roofline", "memory", "advice")}
_SHOW = Param("show", "Bars", "time", "What the bars show", choices=(*charts.QUANTITIES,))
_IN_CODE = {
    "channels_last": "model.to(memory_format=torch.channels_last)",
    "compile": "torch.compile(model)",
    "cuda_graphs": "torch.cuda.graph(graph)",
    "fused_attention": "F.scaled_dot_product_attention(q, k, v)",
    "fused_optimizer": "fused=True",
    "checkpointing": "checkpoint(block, x, use_reentrant=False)",
}


def _markdown(*findings: Finding | None) -> str:
    """One paragraph, in which users' names stay text."""

    def quoted(finding: Finding) -> Finding:
        figures = dict(finding.figures)
        if "name" in figures:
            figures["name"] = literal(str(figures["name"]))
        if "names" in figures:
            figures["names"] = [*map(literal, figures["names"])]
        return replace(finding, figures=figures)

    return words(*(quoted(each) for each in findings if each), bold=True)


def _metric(
    label: str,
    predicted: float,
    measured: float | None,
    text: Callable[[float | None], str],
    line: str,
    is_partial: bool,
) -> Metric:
    if measured:
        lacking = ":orange[the prediction is partial]" if is_partial else line
        return figure_metric(label, Figure(predicted, measured), text, lacking)
    kind = ":orange[partial]" if is_partial else "predicted"
    return Metric(f"**{label}**, {kind}", text(predicted), [line])


def _headline(page: ModelPage, row: ModelRow) -> None:
    predicted, capacity_bytes = row.predicted, row.card.device.capacity_bytes
    spread = f"range {units.duration(predicted.low_s)} to {units.duration(predicted.high_s)}"
    host = f"Python launches them in {units.duration(predicted.host_s)}" * (not row.kernel_time_s)
    room = f"of {units.size(capacity_bytes)}"
    room = room if row.fits else f":red[does not fit in {units.size(capacity_bytes)}]"
    figures = [
        ("Step time", row.predicted_s, row.time_s, units.duration, spread * (not row.time_s)),
        ("Kernel time", predicted.kernel_time_s, row.kernel_time_s, units.duration, host),
        ("Peak memory", row.predicted_memory_bytes, row.peak_memory_bytes, units.size, room),
    ]
    metrics = [_metric(*figure, row.partial) for figure in figures]
    rate, dtype = records.rate_flops_per_s(row), row.setup.compute_dtype
    peak = charts.roof(row).peak_flops_per_s.get(dtype)
    share = f"{units.percent(rate / peak)} of the {dtype} peak" if rate and peak else ""
    kind = ":orange[partial]" if row.partial else "measured" if row.time_s else "predicted"
    meaning = "The FLOPs of products, convolutions and attention over the step's time, as in MFU"
    page.headline([*metrics, Metric(f"**Rate**, {kind}", units.rate(rate), [share], meaning)])


def _troubles(row: ModelRow) -> None:
    if (measured := row.measurement) and not measured.ok:
        st.error(f"The step was not timed: {literal(measured.reason or measured.status)}")
    elif measured and measured.contended:
        st.warning("Another process was using the card, so the measured times may be too slow.")
    if row.profile and row.profile.reason:
        st.warning(f"The step was timed, but not profiled: {literal(row.profile.reason)}")


class _Views:
    def __init__(self, page: ModelPage, row: ModelRow, jobs: ModelJobs | None) -> None:
        self._page, self._row, self._jobs = page, row, jobs
        self.table = partial(page.table, time_unit="ms")
        self._predicted = replace(page.source_origin("predicted"), record=page.origin.record)

    def _takeaway(self, *findings: Finding | None) -> None:
        """What is wrong with the whole step comes before what the chart shows."""
        row, fit = self._row, takeaways.of_fit(self._row)
        said = [*findings, fit] if row.fits else [fit, *findings]
        self._page.takeaway(_markdown(takeaways.partial(row), takeaways.limit(row), *said))

    def layers(self, quantity: charts.Quantity) -> None:
        row, counted = self._row, None if quantity is charts.TIME else self._predicted
        self._page.chart(charts.layer_chart(row, quantity), counted)
        self._takeaway(*takeaways.of_layers(row, quantity))
        groups = layer_groups(row.layers, quantity.field)
        self.table("Layers", records.of_parts(groups, row, "layers"))
        self.table("Module tree", lambda: records.of_parts(row.layers, row, "layer"), folded=True)

    def operators(self, quantity: charts.Quantity) -> None:
        row, counted = self._row, None if quantity is charts.TIME else self._predicted
        self._page.chart(charts.operator_chart(row, quantity), counted)
        self._takeaway(*takeaways.of_operators(row, quantity))
        self.table("Operators", records.of_parts(row.operators, row, "operator"))

    def roofline(self) -> None:
        row = self._row
        self._page.chart(charts.roofline_chart(row))
        self._takeaway(takeaways.of_roofline(row))
        self.table("Operators", records.of_parts(row.operators, row, "operator"))

    def memory(self) -> None:
        row = self._row
        self._page.chart(charts.memory_chart(row))
        self._takeaway(takeaways.of_memory(row))
        peak = [takeaways.peak_moment(row)] if row.operations else []
        self.table("Memory at the peak", peak, origin=self._predicted)
        self.table(
            "Memory at each operator", lambda: row.memory, origin=self._predicted, folded=True
        )

    def advice(self) -> None:
        page, row = self._page, self._row
        with st.spinner("Following the step with each change"):
            row.advice = advise(page.model.follow, row)
        page.attach([each.after for each in row.advice])
        if any(each.time_s for each in row.advice):  # even if the step itself does not fit
            page.cite(replace(page.source_origin("live"), record=page.origin.record))
        page.chart(charts.advice_chart(row))
        self._takeaway(takeaways.of_advice(row))
        for each in row.advice:
            self._change(each)
        if row.advice:
            self.table("Changes", records.of_advice(row.advice), folded=True)

    def _change(self, advice: Advice) -> None:
        page, jobs = self._page, self._jobs
        text, buttons = st.container(border=True).columns([3, 1], vertical_alignment="center")
        code = [literal(_IN_CODE[name]) for name in advice.changes if name in _IN_CODE]
        said = " ".join([_markdown(takeaways.of_change(advice)), *code])
        text.markdown("  \n".join(filter(None, (said, _markdown(takeaways.of_trial(advice))))))
        why_not = why_not_measured(page, advice.after)
        is_busy = bool(jobs and jobs.running)
        with buttons.container(horizontal=True, horizontal_alignment="right", gap="xsmall"):
            st.button(
                "Trying…" if jobs and jobs.is_trying(advice) else "Try it",
                f"try {advice.change}",
                why_not or "Time the step with and without it, and compare their outputs",
                partial(jobs.try_it, advice) if jobs else None,
                disabled=bool(why_not) or is_busy,
            )
            about = "Make this change in the sidebar"
            st.button("Apply", f"apply {advice.change}", about, page.controls.apply, (advice,))


def _formulas(row: ModelRow) -> list[str]:
    predicted, duration = row.predicted, units.duration
    return [
        kernel_formula(row.card, charts.roof(row).peak_flops_per_s),
        f"kernel time = the sum over {len(row.operations):,} operators"
        f" = {duration(predicted.kernel_time_s)}",
        f"GPU = kernel time + the gaps between kernels = {duration(predicted.gpu_s)}",
        f"host = what Python takes to launch them = {duration(predicted.host_s)}",
        f"step = max(GPU, host), more where it waits for a value = {duration(predicted.time_s)}",
        "roofline = max(FLOPs / peak, bytes / bandwidth) for each operator, by the dense datasheet",
        f"Times come from {row.card.label}.",
    ]


@one_line_errors()
def show(page: ModelPage) -> None:
    controls = page.controls
    await_ceilings(page)
    top = st.container()
    with st.container(horizontal=True, horizontal_alignment="distribute"):
        view = controls.tabs(controls.own(_VIEW).name, _VIEWS)
        chosen = []
        if view in ("layers", "operators"):
            labels = {name: each.label for name, each in charts.QUANTITIES.items()}
            chosen = [charts.QUANTITIES[controls.tabs(controls.own(_SHOW).name, labels)]]
    row = page.step()
    if view == "memory" or not row.fits:  # it takes a second size of the step
        row.largest_batch = largest_batch(page.model.follow, row)
    jobs = ModelJobs(page) if page.live else None
    with top:
        page.introduce(row)
        measure_button(page, row, jobs)
        _troubles(row)
        _headline(page, row)
    views = _Views(page, row, jobs)
    getattr(views, view)(*chosen)
    if row.unpriced:
        views.table("Unpriced", [each._asdict() for each in row.unpriced])
    views.table("The whole step", [records.of_step(row)], folded=True)
    page.formulas(_formulas(row))
