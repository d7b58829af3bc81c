"""Real steps of the planned model, beside the predicted one."""

import importlib.util
from collections.abc import Sequence
from dataclasses import asdict

from perfcore import units
from perfcore.analysis.checks import Check
from perfcore.experiments.train_step import SETTINGS, TRAIN_STEP, setup_of
from perfcore.llm.training.setup import Setup
from perfcore.ui import model_check
from perfcore.ui.frame.layout import Metric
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
    settings = {name: asdict(setup)[name] for name in SETTINGS} | {"dtype": setup.half_dtype}
    what = "Runs real steps of transformers' own code for this model, with random weights."
    if setup.gpus > 1:
        what += " It checks one GPU's batch, unsharded: several GPUs are predicted only."
    missing = importlib.util.find_spec("transformers") is None
    refusal = "It needs the transformers package: `pip install transformers`." if missing else ""
    model_check.show(plan, TRAIN_STEP, [settings], what, _metrics, refusal)
