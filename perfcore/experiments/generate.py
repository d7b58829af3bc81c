"""A prefill or a decode step of this project's Llama-style decoder, with random weights."""

from dataclasses import replace

from perfcore import units
from perfcore.costmodel.kernels import Cost
from perfcore.experiments.spec import Case, Experiment, Param, Variant, needs_triton
from perfcore.experiments.whole_model import (
    HALF,
    LAYERS,
    MODEL,
    loaded_model,
    running_model,
    validate_model,
)
from perfcore.findings import Finding
from perfcore.hardware.device import Device
from perfcore.kernels.int4_plans import why_simple
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.inference import one_token
from perfcore.llm.inference.forward import ForwardPass, decode, prefill
from perfcore.llm.inference.memory import pass_cost
from perfcore.llm.inference.precision import WEIGHT_FORMATS, Precision
from perfcore.llm.inference.steps import Kernels
from perfcore.results.types import Params

FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
CUBLAS = "cublas"
_PHASES = {"decode": decode, "prefill": prefill}
_WIDEST = 32768  # that the norm's kernel takes
_LARGEST_HEAD = 256
_PYTHON_RATIO = 8  # a kernel's launch here, most of them Triton's, over a bare operator's
_MATVEC_PYTHON_RATIO = 1.2 * _PYTHON_RATIO  # all of them are Triton's


def forward_of(params: Params) -> ForwardPass:
    return _PHASES[params["phase"]](params["batch"], params["context"])


def kernels_of(case: Case) -> Kernels:
    precision = Precision(case.params["weights"], dtype=case.params["dtype"])
    model, device = running_model(case.params), case.device
    return Kernels(model, precision, device.sm_count, "triton", device.capability)


def suits_matvecs(loaded: LoadedModel, load: Params, device: Device) -> bool:
    """Whether our matrix-vector kernel takes this model, load and card."""
    alone = (load["phase"], load["batch"], load["weights"]) == ("decode", 1, "bf16")
    runs = alone and loaded.family in FAMILIES and device.capability == (9, 0)
    return runs and loaded.model is not None and one_token.takes(loaded.model)


def runs_matvecs(case: Case) -> bool:
    params, variant, device = case
    return variant != CUBLAS and suits_matvecs(loaded_model(params["model"]), params, device)


def _cost(case: Case) -> Cost:
    cost = pass_cost(kernels_of(case), forward_of(case.params))
    return one_token.fused(cost) if runs_matvecs(case) else cost


def _unsupported(case: Case) -> str | None:
    params, family = case.params, loaded_model(case.params["model"]).family
    if family not in FAMILIES:
        return f"the decoder runs {', '.join(FAMILIES)}, so {family} is predicted only"
    if params["weights"] in ("fp8", "fp4"):
        return f"the decoder has no {params['weights']} weights, so they are predicted only"
    model = running_model(params)
    window = min(block.window or params["context"] for block in model.attentions)
    if params["context"] > window:
        return f"the decoder has no sliding window, so beyond {window:,} tokens is predicted only"
    head_dim = model.attentions[0].flops_per_pair() // (4 * model.attentions[0].heads)
    if model.width > _WIDEST or head_dim > _LARGEST_HEAD or head_dim % 2:
        return f"the decoder takes widths up to {_WIDEST:,} and even heads up to {_LARGEST_HEAD}"
    return needs_triton(case.device)


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if case.variant == "eager" and limit == "launch":
        detail = "Python issues {kernels:kernel} one by one; a CUDA graph replays them at once."
        return case.finding(limit, detail, kernels=_cost(case).launches)
    bits = {"int8": 8, "int4": 4}.get(case.params["weights"])
    is_simple = bits and why_simple(bits, case.params["dtype"], case.device.capability)
    if is_simple and forward_of(case.params).tokens > 1:
        return case.finding("compute", "Our kernels unpack the weights again for more tokens.")
    return None


def _formula(case: Case) -> list[str]:
    cost, forward = _cost(case), forward_of(case.params)
    weight_bytes = kernels_of(case).weight_bytes_read(forward)
    return [
        f"FLOPs = {forward.tokens:,} tokens · {units.work(cost.flops / forward.tokens)}",
        f"bytes = {units.size(weight_bytes)} of weights, without the embedding table, + "
        f"{units.size(cost.traffic_bytes - weight_bytes)} of cache and activations",
    ]


GENERATE = Experiment(
    name="generate",
    summary="A prefill or a decode step of our Llama-style decoder",
    params=(
        replace(MODEL, default="llama-3.1-8b"),
        LAYERS,
        Param("phase", "Phase", "decode", "One new token, or whole prompts", choices=(*_PHASES,)),
        Param("batch", "Batch", 1, "Sequences served together", 65_536),
        Param("context", "Context", 2048, "Tokens in each sequence", MAX_CONTEXT),
        Param("weights", "Weights", "bf16", "How they are stored", choices=(*WEIGHT_FORMATS,)),
        HALF,
    ),
    variants=(
        Variant("graph", "Replayed from a CUDA graph", setup_s=4),
        Variant(
            "eager",
            "The same kernels, launched from Python",
            timing="eager",
            setup_s=1,
            python_ratio=lambda case: _MATVEC_PYTHON_RATIO if runs_matvecs(case) else _PYTHON_RATIO,
        ),
        Variant(
            CUBLAS,
            "From a CUDA graph, with cuBLAS's GEMMs and no overlap even at batch 1",
            setup_s=4,
            default=False,
        ),
    ),
    cost=_cost,
    formula=_formula,
    workload="generate:Generate",
    recorded=False,
    unsupported=_unsupported,
    diagnose=_diagnose,
    validate=validate_model,
    outlasts_burst=True,
)
