"""One training step: its controls, headline figures and tables."""

from typing import Any

import streamlit as st

from perfcore.analysis import training
from perfcore.experiments.spec import Param
from perfcore.findings import words
from perfcore.llm.configs.style import is_checked
from perfcore.llm.training import findings
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.forecast import Forecast, peak_flops_per_s
from perfcore.llm.training.setup import USUAL_RANK
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.messages import labelled
from perfcore.ui.model_plan import Plan, parameter_count
from perfcore.ui.training import check, settings, step_charts
from perfcore.ui.training.formulas import formulas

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
        ["{timing}", "{tokens_per_s} tokens/s"],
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
_SWITCHES = {
    "checkpointing": "checkpointing",
    "fused_loss": "fused loss",
    "compiled": "torch.compile",
}


def record(forecast: Forecast) -> dict[str, Any]:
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
    setup, gpus = now.setup, now.setup.gpus if now.setup.gpus > 1 else training.NODE_GPUS
    attention = "eager" if setup.attention == "fused" else "fused"
    optimizer = "adamw" if setup.optimizer != "adamw" else "adamw_8bit"
    changes = {
        "as set": now,
        **now.remedies,
        f"{attention} attention": now.under(attention=attention),
    }
    for name, label in _SWITCHES.items():
        is_on = getattr(setup, name)
        changes[f"{'no ' * is_on}{label}"] = now.under(**{name: not is_on})
    changes[settings.LABELS["optimizer"][optimizer]] = now.under(optimizer=optimizer)
    rank = setup.lora_rank or USUAL_RANK
    for name, base in (("LoRA", "bf16"), ("QLoRA", "nf4")):
        changes[f"{name} of rank {rank}"] = now.under(lora_rank=rank, base=base, precision="half")
    changes["full fine-tuning"] = now.under(lora_rank=0, base="bf16")
    for name, label in settings.LABELS["precision"].items():
        changes[f"{label.lower()} precision"] = now.under(precision=name)
    for name, label in settings.LABELS["sharding"].items():
        changes[f"{gpus:,} GPUs, sharding: {label}"] = now.under(gpus=gpus, sharding=name)
    return [
        {"change": name} | record(other)
        for name, other in changes.items()
        if (other is now or other.setup != setup)
        and other.setup.matmul_dtype in now.card.flops_per_s
        and not conflict(other.model, other.style, other.setup)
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


def _trained(forecast: Forecast, whole: int) -> str:
    count = forecast.trainable_parameters
    return (
        f"The adapters have **{count:,} trainable parameters**, {100 * count / whole:.2g}% as many "
        f"as the model's {parameter_count(whole)}."
    ) * bool(forecast.setup.lora_rank)


def show(plan: Plan) -> None:
    assert plan.loaded is not None, "a step needs a model"
    forecast, page, stand_ins = settings.choose(plan), plan.page, []
    while problem := conflict(forecast.model, forecast.style, forecast.setup):
        stand_ins.append(f"{problem.reason}, so {problem.setting}={problem.value} stands in")
        forecast = forecast.under(**{problem.setting: problem.value})
    usual = "time" if forecast.fits else "memory"
    chart = plan.controls.choice(Param("chart", "Chart", usual, "", choices=(*_CHARTS,)))
    plan.ready(forecast.setup.gpus, forecast.setup.seq)
    for line in stand_ins:
        st.info(f"{labelled(line)}.")
    mark = "; :orange[not checked on a GPU]" * bool(training.unchecked(forecast.setup))
    figures = record(forecast) | {
        "exactness": f"predicted{mark if is_checked(plan.loaded) else '; :orange[approximate]'}",
        "timing": f"predicted{mark}",
        "verdict": "fits in" if forecast.fits else ":red[**over**] the",
        "usable_bytes": forecast.capacity_bytes,
        "seq": forecast.setup.seq,
        "peak_flops_per_s": peak_flops_per_s(plan.card, forecast.setup.matmul_dtype),
    }
    plan.headline(figures, *_HEADLINE)
    page.chart(_CHARTS[chart](forecast))
    memory = words(findings.fit(forecast), findings.largest_part(forecast))
    trained = _trained(forecast, plan.loaded.parameters)
    page.takeaway(memory, words(findings.limit(forecast), bold=True), trained)
    notes = ["They are those of a card with room enough."] * (not forecast.fits)
    notes += training.caveats((plan.loaded, forecast))
    notes += [settings.link_basis(forecast)] * (forecast.setup.gpus > 1)
    st.caption(" ".join([plan.basis, *notes]))
    page.section("Check on this GPU", check.show, plan, forecast.setup)

    def show_alternatives() -> None:
        page.table("What a change would do", _alternatives(forecast), time_unit="ms", titled=False)
        st.caption(settings.link_basis(forecast))

    page.section("What a change would do", show_alternatives)
    page.section(
        "Memory through the step", lambda: page.chart(step_charts.timeline_chart(forecast))
    )
    plan.table("Memory at the peak", _parts(forecast))
    plan.table("Operators", lambda: _operators(forecast))
    page.formulas(formulas(forecast))
