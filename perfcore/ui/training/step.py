"""One training step: its controls, headline figures and tables."""

from dataclasses import replace
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.experiments.train_step import SETTINGS, TRAIN_STEP
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.style import style_of
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import SHARDINGS, Setup
from perfcore.ui.frame.blocks import Card
from perfcore.ui.frame.planning import Plan
from perfcore.ui.training.step_charts import PARTS

GPUS = Param("gpus", "GPUs", 1, "Each takes a batch of its own", 2**20)
NODE_GPUS = 8  # in a usual server
ALTERNATIVE_COLUMNS = {"tokens a second": st.column_config.NumberColumn("tokens/s", format="%,d")}
OPERATOR_COLUMNS = {"flops": st.column_config.NumberColumn("FLOPs", format="scientific")}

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


def forecast_from_controls(plan: Plan, loaded: LoadedModel) -> Forecast:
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
        half_dtype=plan.half_dtype,
    )
    gpus, accumulation = controls.numbers(GPUS, _ACCUMULATION)
    setup, link = replace(setup, gpus=gpus, accumulation=accumulation), plan.link.default
    if gpus > 1:
        setup = replace(setup, sharding=controls.choice(_SHARDING, _SHARDING_LABELS))
        link = controls.number(plan.link, (16, 32, 50, 100, 150, 300, 450, 900))
    plan.ready()
    if setup.matmul_dtype not in plan.ceilings.peak_flops_per_s:
        raise InputError(f"no {setup.matmul_dtype} rate is known for {plan.device.name}")
    if seq > limit:
        st.warning(f"The sequence is beyond the model's {limit:,} positions.")
    return Forecast(model, style_of(loaded), setup, plan.source.card(), link * 1e9)


def cards(forecast: Forecast, plan: Plan, *, checked: bool) -> list[Card]:
    setup, step = forecast.setup, forecast.step
    peak_flops_per_s = plan.peak_flops_per_s(setup.matmul_dtype)
    room = (
        f"{'fits in' if forecast.fits else ':red[**over**] the'} {units.size(plan.capacity_bytes)}"
    )
    return [
        Card(
            "**Peak memory**, predicted",
            units.size(forecast.memory.total_bytes),
            [f"{room} usable", "" if checked else ":orange[approximate for this model]"],
            "Tensors on one GPU. The allocator's fragmentation comes on top.",
        ),
        Card(
            "**Largest batch**, predicted",
            f"{forecast.largest_batch:,}",
            [f"of {units.count(setup.seq, 'token')}, on each GPU"],
        ),
        Card(
            "**Step time**, predicted",
            units.duration(step.time_s),
            [f"{units.number(forecast.tokens_per_s)} tokens/s"],
            f"From {plan.rates}. Loading data is not counted.",
        ),
        Card(
            "**MFU**, predicted",
            units.percent(step.mfu(peak_flops_per_s)),
            [f"of {units.rate(peak_flops_per_s)}"],
            "The model's own FLOPs, without recomputation, as a share of the card's peak.",
        ),
    ]


def _changes(setup: Setup) -> dict[str, Setup]:
    other_attention = "eager" if setup.attention == "fused" else "fused"
    changes = {
        "as set": setup,
        f"checkpointing {'off' if setup.checkpointing else 'on'}": replace(
            setup, checkpointing=not setup.checkpointing
        ),
        f"{other_attention} attention": replace(setup, attention=other_attention),
    }
    for name, label in _PRECISION_LABELS.items():
        changes[f"precision: {label}"] = replace(setup, precision=name)
    gpus = setup.gpus if setup.gpus > 1 else NODE_GPUS
    for name, label in _SHARDING_LABELS.items():
        changes[f"{gpus:,} GPUs, sharding: {label}"] = replace(setup, gpus=gpus, sharding=name)
    return {name: other for name, other in changes.items() if other is setup or other != setup}


def alternatives(forecast: Forecast) -> list[dict[str, Any]]:
    others = {
        name: forecast if setup is forecast.setup else forecast.under(setup)
        for name, setup in _changes(forecast.setup).items()
        if setup.matmul_dtype in forecast.card.flops_per_s
    }
    return [
        {
            "change": name,
            "peak_bytes": other.memory.total_bytes,
            "fits": "yes" if other.fits else "no",
            "largest_batch": other.largest_batch,
            "step_s": other.step.time_s,
            "tokens_a_second": round(other.tokens_per_s),
        }
        for name, other in others.items()
    ]


def parts(forecast: Forecast) -> list[dict[str, Any]]:
    return [
        {"part": part, "at_the_peak_bytes": size, "share": size / forecast.memory.total_bytes}
        for part, size in zip(PARTS, forecast.memory, strict=True)
    ]


def operators(forecast: Forecast) -> list[dict[str, Any]]:
    step = forecast.step
    return [
        {
            "operator": operator,
            "phase": phase,
            "launches": step.costs[operator, phase].launches,
            "flops": float(step.costs[operator, phase].flops) or None,
            "moved_bytes": step.costs[operator, phase].traffic_bytes,
            "predicted_s": prediction.time_s,
            "share": prediction.time_s / step.kernels_s,
            "limit": prediction.limit,
        }
        for (operator, phase), prediction in sorted(step.times.items(), key=lambda i: -i[1].time_s)
    ]
