"""The sidebar of a step, of which the ranking shows the settings that it does not search."""

from collections.abc import Iterable
from dataclasses import replace

from perfcore.analysis import training
from perfcore.experiments.sweeps import doublings
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.setup import USUAL_RANK
from perfcore.ui import link_settings
from perfcore.ui.model_plan import Plan

LABELS = {
    "lora_targets": {"qv": "Q, V", "attention": "Attention", "all": "All linear"},
    "base": {"nf4": "nf4 (QLoRA)", "stored": "As stored"},
    "precision": {"autocast": "Autocast", "master": "Master", "half": "16-bit", "fp32": "fp32"},
    "optimizer": {"adamw": "AdamW", "adamw_8bit": "8-bit AdamW"},
    "sharding": {"none": "None", "optimizer": "ZeRO-1", "gradients": "ZeRO-2", "weights": "FSDP"},
}


def choose(plan: Plan, only: Iterable[str] | None = None) -> Forecast:
    """With `only`, LoRA's rank is that of the LoRA methods among others, and so never 0."""
    plan.layers()
    assert plan.loaded is not None
    controls, params, chosen = plan.controls, training.step_params(plan.loaded), {"batch": 1}
    limit, values = plan.loaded.max_context or params["seq"].high, plan.controls.values
    if only is not None:
        meaning = "Of the LoRA and QLoRA settings. Full fine-tuning is ranked beside them."
        params["lora_rank"] = replace(params["lora_rank"], default=USUAL_RANK, help=meaning)
        controls.unset("lora_rank", "0")
    stops = {
        "batch": doublings(1, 256),
        "seq": doublings(min(128, limit), min(2**17, limit)),
        "lora_rank": [*[0] * (only is None), *doublings(4, 256)],
        "accumulation": doublings(1, 64),
        "gpus": doublings(1, 1024),
    }
    for name in only or params:
        param = params[name]
        if name == "lora_targets" and not (values["lora_rank"] or only):
            continue
        if name == "sharding" and values["gpus"] == 1:
            continue
        if name in stops:
            controls.number(param, stops[name])
        elif param.is_flag:
            controls.flag(param)
        else:
            controls.choice(param, LABELS.get(name))
        chosen[name] = values[name]
    gpus = chosen["gpus"]
    link = link_settings.choose(controls, plan.card, "all_gather", gpus) if gpus > 1 else None
    return training.forecast_of(plan.loaded, chosen, plan.card, link)


def link_basis(forecast: Forecast) -> str:
    link = link_settings.described(forecast.link, "all_gather", forecast.setup.gpus)
    return f"Several GPUs are predicted only, {link}. Transfers overlap the kernels."
