"""One training step: its controls, headline figures and tables."""

from dataclasses import replace
from typing import Any

import streamlit as st

from perfcore.costmodel.timing.collectives import usual_link
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.train_step import SETTINGS, TRAIN_STEP
from perfcore.findings import words
from perfcore.llm.blocks import Experts
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.style import is_checked, style_of
from perfcore.llm.training import findings
from perfcore.llm.training.forecast import Forecast, half_dtype, peak_flops_per_s
from perfcore.llm.training.setup import SHARDINGS, Setup
from perfcore.ui import link_settings
from perfcore.ui.frame.layout import Metric
from perfcore.ui.model_plan import Plan
from perfcore.ui.training import check, step_charts
from perfcore.ui.training.formulas import formulas

GPUS = Param("gpus", "GPUs", 1, "Each takes a batch of its own", 2**20)
_NODE_GPUS = 8  # in a usual server
_HEADLINE = (
    Metric(
        "**Peak memory**",
        "{peak_memory_bytes}",
        ["{exactness}", "{verdict} {usable_bytes} usable"],
        "The most that tensors hold on one GPU at any moment. Fragmentation comes on top.",
    ),
    Metric("**Largest batch**", "{largest_batch}", ["predicted", "of {seq:token}, on each GPU"]),
    Metric(
        "**Step time**",
        "{step_s}",
        ["predicted", "{tokens_per_s} tokens/s"],
        "Its GEMMs (matrix multiplications), other kernels and update, without loading data.",
    ),
    Metric(
        "**MFU**",
        "{mfu_share}",
        ["predicted", "of {peak_flops_per_s}"],
        "Model FLOPs utilization: the model's own FLOPs, without recomputation, over the peak.",
    ),
)
_CHARTS = {"time": step_charts.time_chart, "memory": step_charts.memory_chart}

_BATCH, _SEQ, _PRECISION, _ATTENTION, _CHECKPOINTING, _ACCUMULATION = map(
    TRAIN_STEP.param, SETTINGS
)
_PRECISION_LABELS = {"autocast": "Autocast", "master": "Master", "half": "16-bit", "fp32": "fp32"}
_SHARDING_LABELS = {"none": "None", "optimizer": "ZeRO-1", "gradients": "ZeRO-2", "weights": "FSDP"}
_SHARDING = Param(
    "sharding",
    "Sharding",
    "weights",
    "None is plain data parallelism. ZeRO-1 divides the optimizer's state among the GPUs, ZeRO-2 "
    "the gradients too, and FSDP the weights too.",
    choices=SHARDINGS,
)


def _forecast(plan: Plan, loaded: LoadedModel) -> Forecast:
    model, controls = plan.layers(), plan.controls
    limit = loaded.max_context or _SEQ.high
    batch = controls.number(_BATCH, doublings(1, 256))
    seq = controls.number(
        replace(_SEQ, default=min(_SEQ.default, limit)),
        doublings(min(128, limit), min(2**17, limit)),
    )
    setup = Setup(
        batch,
        seq,
        controls.choice(_PRECISION, _PRECISION_LABELS),
        controls.choice(_ATTENTION),
        controls.flag(_CHECKPOINTING),
        half_dtype=half_dtype(plan.card),
    )
    accumulation = controls.number(_ACCUMULATION, doublings(1, 64))
    gpus = controls.number(GPUS, doublings(1, 1024))
    setup, link = replace(setup, gpus=gpus, accumulation=accumulation), usual_link(plan.card.sheet)
    if gpus > 1:
        setup = replace(setup, sharding=controls.choice(_SHARDING, _SHARDING_LABELS))
        link = link_settings.choose(controls, plan.card, "all_gather", gpus)
    if setup.matmul_dtype not in plan.card.flops_per_s:
        raise InputError(f"no {setup.matmul_dtype} rate is known for {plan.card.device.name}")
    return Forecast(model, style_of(loaded), setup, plan.card, link)


def _record(forecast: Forecast) -> dict[str, Any]:
    step, peak_bytes = forecast.step, forecast.memory.total_bytes
    return {
        "peak_memory_bytes": peak_bytes,
        "fits": "yes" if forecast.fits else "no",
        "excess_bytes": None if forecast.fits else peak_bytes - forecast.capacity_bytes,
        "largest_batch": forecast.largest_batch,
        "step_s": step.time_s,
        "kernels_s": step.kernels_s,
        "tokens_per_s": forecast.tokens_per_s,
        "mfu_share": forecast.mfu,
    }


def _alternatives(now: Forecast) -> list[dict[str, Any]]:
    setup, gpus = now.setup, now.setup.gpus if now.setup.gpus > 1 else _NODE_GPUS
    attention = "eager" if setup.attention == "fused" else "fused"
    checkpointing = "no checkpointing" if setup.checkpointing else "checkpointing"
    changes = {
        "as set": now,
        **now.remedies,
        checkpointing: now.under(checkpointing=not setup.checkpointing),
        f"{attention} attention": now.under(attention=attention),
    }
    for name, label in _PRECISION_LABELS.items():
        changes[f"{label.lower()} precision"] = now.under(precision=name)
    for name, label in _SHARDING_LABELS.items():
        changes[f"{gpus:,} GPUs, sharding: {label}"] = now.under(gpus=gpus, sharding=name)
    return [
        {"change": name} | _record(other)
        for name, other in changes.items()
        if (other is now or other.setup != setup)
        and other.setup.matmul_dtype in now.card.flops_per_s
    ]


def _parts(forecast: Forecast) -> list[dict[str, Any]]:
    memory = forecast.memory
    parts = dict(zip(step_charts.PARTS, memory, strict=True))
    parts["weights, gradients and optimizer together"] = memory.state_bytes
    return [
        {"part": part, "at_the_peak_bytes": size, "share": size / memory.total_bytes}
        for part, size in parts.items()
    ]


def _operators(forecast: Forecast) -> list[dict[str, Any]]:
    """The totals of each kind of kernel, and then the slowest first."""
    step = forecast.step
    totals = [
        {"operator": "all", "phase": "all", "kind": kind, "predicted_s": time_s}
        | {"share": time_s / step.kernels_s}
        for kind, time_s in step.kinds_s.items()
    ]
    return totals + [
        group._asdict()
        | {
            "predicted_s": prediction.time_s,
            "share": prediction.time_s / step.kernels_s,
            "launches": step.costs[group].launches,
            "work_flops": float(step.costs[group].flops) or None,
            "moved_bytes": step.costs[group].traffic_bytes,
            "limit": prediction.limit,
        }
        for group, prediction in sorted(step.times.items(), key=lambda item: -item[1].time_s)
    ]


def _link_basis(forecast: Forecast) -> str:
    link = link_settings.described(forecast.link, "all_gather", forecast.setup.gpus)
    return f"Several GPUs are predicted only, {link}. Transfers overlap the kernels."


def _caveats(forecast: Forecast, *, checked: bool) -> list[str]:
    model, setup, notes = forecast.model, forecast.setup, []
    if not forecast.fits:
        notes.append("They are those of a card with room enough.")
    if setup.matmul_dtype == "fp16":
        notes.append("This card lacks bf16, so fp16 stands in; its loss scaling is not counted.")
    if not checked:
        notes.append(
            "Activations and time are approximate for this model: they follow the general "
            "pattern of its blocks rather than every operator in its code."
        )
    if model.recurrences:
        notes.append(
            "Recurrent layers are taken to run on fused kernels; plain PyTorch needs more."
        )
    has_experts = any(isinstance(layer.mlp, Experts) for layer in model.layers)
    if has_experts and setup.running.weight_bytes > setup.running.matmul_bytes:
        notes.append("Autocast passes over transformers' grouped experts, so they run in fp32.")
    if setup.attention == "fused":
        if forecast.style.caps_scores or any(getattr(a, "sinks", False) for a in model.attentions):
            notes.append(
                "transformers cannot run this family on SDPA. Without FlashAttention installed, "
                "choose eager attention."
            )
        if setup.precision == "fp32":
            notes.append("In fp32, SDPA may have no fused kernel, and then stores scores as eager.")
    if setup.gpus > 1:
        notes.append(_link_basis(forecast))
    if setup.gpus > _NODE_GPUS:
        notes.append("Between servers the network is the link: set its rate in the sidebar.")
    return notes


def show(plan: Plan) -> None:
    assert plan.loaded is not None, "a step needs a model"
    forecast, page, checked = _forecast(plan, plan.loaded), plan.page, is_checked(plan.loaded)
    usual = "time" if forecast.fits else "memory"
    chart = plan.controls.choice(Param("chart", "Chart", usual, "", choices=(*_CHARTS,)))
    plan.ready(forecast.setup.gpus, forecast.setup.seq)
    figures = _record(forecast) | {
        "exactness": "predicted" if checked else "predicted; :orange[approximate]",
        "verdict": "fits in" if forecast.fits else ":red[**over**] the",
        "usable_bytes": forecast.capacity_bytes,
        "seq": forecast.setup.seq,
        "peak_flops_per_s": peak_flops_per_s(plan.card, forecast.setup.matmul_dtype),
    }
    plan.headline(figures, *_HEADLINE)
    page.chart(_CHARTS[chart](forecast))
    memory = words(findings.fit(forecast), findings.largest_part(forecast))
    page.takeaway(memory, words(findings.limit(forecast), bold=True))
    st.caption(" ".join([plan.basis, *_caveats(forecast, checked=checked)]))
    page.section("Check on this GPU", check.show, plan, forecast.setup)

    def show_alternatives() -> None:
        page.table("What a change would do", _alternatives(forecast), time_unit="ms", titled=False)
        st.caption(_link_basis(forecast))

    page.section("What a change would do", show_alternatives)
    page.section(
        "Memory through the step", lambda: page.chart(step_charts.timeline_chart(forecast))
    )
    plan.table("Memory at the peak", _parts(forecast))
    plan.table("Operators", lambda: _operators(forecast))
    page.formulas(formulas(forecast))
