"""Real steps of the planned model, beside the predicted one."""

from collections.abc import Sequence

from perfcore import units
from perfcore.analysis.checks import Check
from perfcore.analysis.training import check_settings
from perfcore.errors import InputError
from perfcore.experiments.train_step import TRAIN_STEP, setup_of
from perfcore.llm.training.setup import Setup
from perfcore.ui import model_check
from perfcore.ui.frame.layout import Metric
from perfcore.ui.frame.messages import labelled
from perfcore.ui.model_plan import Plan


def _metrics(found: Sequence[Check]) -> list[Metric]:
    (check,) = found
    tokens, time_s = setup_of(check.row.case.params).tokens_per_step, check.row.time_s
    rate = f"{units.number(tokens / time_s)} tokens/s" if time_s else ""
    return [
        model_check.figure_metric("Peak memory", check.memory_bytes, units.size, ""),
        model_check.figure_metric("Step time", check.time_s, units.duration, rate),
    ]


def show(plan: Plan, setup: Setup) -> None:
    assert plan.loaded is not None, "a step needs a model"
    what = "Runs real steps of transformers' own code for this model, with random weights."
    if setup.lora_rank:
        what += " The adapters are peft's."
    if setup.compiled:
        what += " Compiling it first can take minutes."
    if setup.gpus > 1:
        what += " It checks one GPU's batch, unsharded: several GPUs are predicted only."
    try:
        settings, refusal = [check_settings(plan.loaded, setup)], ""
    except InputError as error:
        settings, refusal = [], f"It cannot be checked: {labelled(error)}."
    model_check.show(plan, TRAIN_STEP, settings, what, _metrics, refusal)
