"""One training step of transformers' own implementation of a model, with random weights."""

from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.terms import Term
from perfcore.experiments.choice import Choice
from perfcore.experiments.spec import Case, Experiment, Param, Variant
from perfcore.experiments.whole_model import (
    HALF,
    LAYERS,
    MODEL,
    loaded_model,
    running_model,
    validate_model,
)
from perfcore.findings import Finding, listed
from perfcore.hardware.device import Device
from perfcore.llm.configs.style import style_of
from perfcore.llm.model import Model
from perfcore.llm.training.conflicts import conflict
from perfcore.llm.training.memory import optimizer_bytes, timeline, weight_bytes
from perfcore.llm.training.setup import PRECISIONS, Setup, Style
from perfcore.llm.training.timing import StepTime, model_flops, operator_steps
from perfcore.results.types import Params

# The parameters that are fields of a `Setup`.
SETTINGS = (
    *("batch", "seq", "lora_rank", "lora_targets", "base", "precision", "optimizer"),
    *("attention", "checkpointing", "fused_loss", "compiled", "accumulation"),
)


@dataclass(frozen=True)
class _Optional(Choice):
    """A point leaves it out at its default, and so pairs with runs that have no such setting."""

    def is_left_out(self, value: Any, device: Device) -> bool:
        return bool(value == self.default)


@dataclass(frozen=True)
class _Precision(Param):
    def default_for(self, earlier: Params, device: Device) -> Any:
        return "half" if earlier.get("lora_rank") else super().default_for(earlier, device)


def setup_of(params: Params) -> Setup:
    known = {name: params[name] for name in SETTINGS if name in params}
    return Setup(**known, half_dtype=params["dtype"])


def missing_packages(setup: Setup) -> str | None:
    """Of the optional ones that a real step needs."""
    eight_or_four = setup.base == "nf4" or setup.optimizer != "adamw"
    needed = ["transformers", *["peft"] * bool(setup.lora_rank), *["bitsandbytes"] * eight_or_four]
    if missing := [name for name in needed if find_spec(name) is None]:
        packages = f"{listed(missing)} package{'s' * (len(missing) > 1)}"
        return f"a real step needs the {packages}: pip install {' '.join(missing)}"
    return None


@lru_cache(maxsize=64)
def _step_cost(model: Model, style: Style, setup: Setup) -> Cost:
    steps = tuple(step for group in operator_steps(model, style, setup).values() for step in group)
    peak_bytes = timeline(model, style, setup).peak(setup.batch).total_bytes(setup.batch)
    held_bytes = weight_bytes(model, style, setup) + optimizer_bytes(model, style, setup)
    flops = model_flops(model, style, setup)
    return Cost(flops, setup.matmul_dtype, steps, held_bytes, peak_bytes - held_bytes)


def planned(case: Case) -> tuple[Model, Style, Setup]:
    setup = replace(setup_of(case.params), capability=case.device.capability)
    return running_model(case.params), style_of(loaded_model(case.params["model"])), setup


def _cost(case: Case) -> Cost:
    return _step_cost(*planned(case))


def _python(case: Case, card: Card) -> list[Term]:
    """Where the GPU waits for Python, the last kernel is launched near the step's end."""
    if not card.modelled:
        return []
    step = StepTime(*planned(case), card)
    return [
        Term("Python", "launch", 1, "step", step.alone_s if step.idle_s > 1e-9 else step.host_s)
    ]


def _unsupported(case: Case) -> str | None:
    if problem := conflict(*planned(case)):
        return problem.line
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
        f"FLOPs = {units.work(cost.flops / sequences)} both ways · {sequences:,} sequences",
        f"bytes = what each of {cost.launches:,} kernels reads and writes",
    ]


TRAIN_STEP = Experiment(
    name="train_step",
    summary="A training step of transformers' code for a model, whole or with LoRA",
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
        _Optional(
            "lora_rank",
            "LoRA rank",
            0,
            "0 trains every weight. Any other freezes the model, and trains fp32 adapters.",
            4096,
            low=0,
        ),
        _Optional(
            "lora_targets",
            "LoRA targets",
            "all",
            "The layers with adapters: the projections to queries and values, all of attention's, "
            "or every linear layer but the LM head",
            choices=("qv", "attention", "all"),
        ),
        _Optional(
            "base",
            "Frozen weights",
            "bf16",
            "nf4 is QLoRA: bitsandbytes' 4 bits with double quantization, widened for each GEMM",
            choices=("bf16", "nf4"),
        ),
        _Precision(
            "precision",
            "Precision",
            "autocast",
            "- **Autocast**: fp32 weights, copied to 16 bits for each GEMM\n"
            "- **Master**: a 16-bit model, and an fp32 copy in the optimizer\n"
            "- **16-bit**: weights, gradients and AdamW's moments alike; with LoRA, a 16-bit "
            "model under autocast\n"
            "- **fp32**: everything, without tensor cores",
            choices=(*PRECISIONS,),
            cpu_default="fp32",
        ),
        _Optional(
            "optimizer",
            "Optimizer",
            "adamw",
            "PyTorch's fused AdamW, or bitsandbytes' with a byte for each moment",
            choices=("adamw", "adamw_8bit"),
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
        _Optional(
            "fused_loss",
            "Fused loss",
            False,
            "Take the LM head, cross-entropy and their gradients 1,024 tokens at a time, so that "
            "the logits are never all in memory",
        ),
        _Optional("compiled", "torch.compile", False, "Fuse the elementwise kernels with Inductor"),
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
        Variant("transformers", "transformers' own implementation", timing="eager", setup_s=15),
    ),
    cost=_cost,
    formula=_formula,
    workload="train_step:TrainStep",
    recorded=False,
    unsupported=_unsupported,
    diagnose=_diagnose,
    validate=validate_model,
    outlasts_burst=True,
    terms=_python,
    python_terms=True,
    cannot_run=lambda case: missing_packages(setup_of(case.params)),
)
