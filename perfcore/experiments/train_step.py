"""One training step of transformers' own implementation of a model, with random weights."""

from dataclasses import replace
from functools import lru_cache

from perfcore import units
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import MODEL_PYTHON_RATIO
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.experiments.whole_model import (
    HALF,
    LAYERS,
    MODEL,
    loaded_model,
    running_model,
    validate_model,
)
from perfcore.findings import Finding
from perfcore.llm.configs.style import style_of
from perfcore.llm.model import Model, parameters
from perfcore.llm.training.memory import timeline
from perfcore.llm.training.setup import PRECISIONS, Setup, Style
from perfcore.llm.training.timing import PASSES, model_flops, operator_steps
from perfcore.results.types import Params

SETTINGS = ("batch", "seq", "precision", "attention", "checkpointing", "accumulation")  # of a Setup


def setup_of(params: Params) -> Setup:
    return Setup(**{name: params[name] for name in SETTINGS}, half_dtype=params["dtype"])


@lru_cache(maxsize=64)
def _step_cost(model: Model, style: Style, setup: Setup) -> Cost:
    steps = tuple(step for group in operator_steps(model, style, setup).values() for step in group)
    peak_bytes = timeline(model, style, setup).peak(setup.batch).total_bytes(setup.batch)
    held_bytes = parameters(model) * (setup.stored.weight_bytes + setup.stored.optimizer_bytes)
    flops = model_flops(model, setup.seq) * setup.batch * setup.accumulation
    return Cost(flops, setup.matmul_dtype, steps, held_bytes, peak_bytes - held_bytes)


def _cost(case: Case) -> Cost:
    style = style_of(loaded_model(case.params["model"]))
    setup = replace(setup_of(case.params), capability=case.device.capability)
    return _step_cost(running_model(case.params), style, setup)


def _unsupported(case: Case) -> str | None:
    if case.params["precision"] == "master":
        return "torch's AdamW keeps no master copy of 16-bit weights"
    if case.params["seq"] < 2:
        return "a sequence of one token has no next token to learn"
    model = running_model(case.params | {"layers": 0})
    if model.recurrences:
        return "recurrent layers are predicted only, on fused kernels that transformers lacks"
    if case.params["attention"] == "fused" and any(
        getattr(block, "sinks", False) for block in model.attentions
    ):
        return "transformers has no SDPA for attention with sinks; choose eager attention"
    positions = model.learned_positions
    if positions and case.params["seq"] > positions:
        return f"the model has learned only {positions:,} positions"
    return None


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        detail = "Python issues {kernels:kernel}; a larger batch gives each more to do."
        return case.finding(limit, detail, kernels=_cost(case).launches)
    return None


def _formula(case: Case) -> list[str]:
    cost, setup = _cost(case), setup_of(case.params)
    sequences = setup.batch * setup.accumulation
    return [
        f"FLOPs = {PASSES} · {units.work(cost.flops / PASSES / sequences)} forward · "
        f"{sequences:,} sequences",
        f"bytes = what each of {cost.launches:,} kernels reads and writes",
    ]


TRAIN_STEP = Experiment(
    name="train_step",
    summary="A training step of transformers' code for a model, with fused AdamW",
    params=(
        replace(MODEL, cpu_default="gpt2"),
        replace(LAYERS, cpu_default=1),
        Param(
            "batch",
            "Batch",
            4,
            "The micro-batch: sequences in one pass on one GPU",
            2**16,
            cpu_default=1,
        ),
        Param("seq", "Sequence", 2048, "Tokens in each sequence", 2**24, cpu_default=32),
        Param(
            "precision",
            "Precision",
            "autocast",
            "- **Autocast**: fp32 weights, copied to 16 bits for each GEMM\n"
            "- **Master**: a 16-bit model, and an fp32 copy in the optimizer\n"
            "- **16-bit**: weights, gradients and AdamW's moments alike\n"
            "- **fp32**: everything, without tensor cores",
            choices=(*PRECISIONS,),
            cpu_default="fp32",
        ),
        Param(
            "attention",
            "Attention",
            "fused",
            "Fused is SDPA or FlashAttention. Eager stores every head's scores.",
            choices=("fused", "eager"),
        ),
        Param(
            "checkpointing",
            "Checkpointing",
            False,
            "Keep only each layer's input, and run it again",
        ),
        Param(
            "accumulation",
            "Gradient accumulation",
            1,
            "Micro-batches whose gradients are summed for one optimizer step",
            2**16,
        ),
        HALF,
    ),
    variants=(
        Variant(
            "transformers",
            "transformers' own implementation, uncompiled",
            timing="eager",
            setup_s=15,
            python_ratio=MODEL_PYTHON_RATIO,
        ),
    ),
    cost=_cost,
    formula=_formula,
    workload="train_step:TrainStep",
    recorded=False,
    unsupported=_unsupported,
    diagnose=_diagnose,
    validate=validate_model,
    always_sustained=True,
)
