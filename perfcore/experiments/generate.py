"""A prefill or a decode step of this project's Llama-style decoder, with random weights."""

from collections.abc import Iterator
from dataclasses import replace

from perfcore import units
from perfcore.costmodel.counts.fusion import pointwise_step
from perfcore.costmodel.kernels import FusedAttention, Gemm
from perfcore.costmodel.roofline import Cost, Step
from perfcore.experiments.linear import BITS, LINEAR
from perfcore.experiments.spec import (
    Case,
    Experiment,
    Finding,
    Param,
    Variant,
    kernel_files,
    needs_triton,
)
from perfcore.experiments.whole_model import (
    HALF,
    LAYERS,
    MODEL,
    loaded_model,
    running_model,
    validate_model,
)
from perfcore.llm.configs.fields import MAX_CONTEXT
from perfcore.llm.inference.memory import Memory
from perfcore.llm.inference.precision import WEIGHT_FORMATS, Precision
from perfcore.llm.inference.steps import Feed, Kernels, decode, prefill
from perfcore.results.types import Params

FAMILIES = ("llama", "mistral", "phi3", "qwen2", "qwen3")
_FEEDS = {"decode": decode, "prefill": prefill}
_WIDEST = 32768  # that the norm's kernel takes
_LARGEST_HEAD = 256
_PYTHON_RATIO = 8  # a kernel's launch here, most of them Triton's, over a bare operator's


def feed_of(params: Params) -> Feed:
    return _FEEDS[params["phase"]](params["batch"], params["context"])


def _kernels(case: Case) -> Kernels:
    precision = Precision(case.params["weights"], half=case.params["dtype"])
    return Kernels(running_model(case.params), precision, case.device.sm_count)


def _as_ours(step: Step, case: Case, biased: bool) -> Iterator[Step]:
    """Where the decoder differs from the engine that the Inference page assumes."""
    kernel, dtype = step.kernel, case.params["dtype"]
    if isinstance(kernel, Gemm) and kernel.stored_share < 1:
        sizes = {"tokens": kernel.m, "n": kernel.n, "k": kernel.k, "dtype": dtype}
        (ours,) = LINEAR.cost(Case(sizes, case.params["weights"], case.device)).steps
        yield replace(step, traffic_bytes=ours.traffic_bytes, kernel=ours.kernel)
        if biased:
            yield pointwise_step("bias", kernel.m * kernel.n, 2, dtype, step.count)
        return
    yield step
    if isinstance(kernel, FusedAttention):
        elements = kernel.heads * kernel.seq * kernel.head_dim
        yield pointwise_step("heads side by side", elements, 2, dtype, step.count)


def _cost(case: Case) -> Cost:
    kernels, feed = _kernels(case), feed_of(case.params)
    biased = {matrix.name for matrix in kernels.model.layer_matrices if matrix.bias}
    engine = kernels.steps(feed)
    steps = tuple(ours for step in engine for ours in _as_ours(step, case, step.name in biased))
    memory = Memory(kernels, kernels.model.vocabulary, case.device.memory_bytes)
    return Cost(
        sum(step.flops * step.count for step in engine),
        case.params["dtype"],
        steps,
        memory.weight_bytes + memory.cache.total_bytes(feed.context, feed.batch),
        memory.activation_bytes(feed.tokens, feed.batch),
    )


def _unsupported(case: Case) -> str | None:
    params, family = case.params, loaded_model(case.params["model"]).family
    if family not in FAMILIES:
        return f"the decoder runs {', '.join(FAMILIES)}, so {family} is predicted only"
    if params["weights"] == "fp8":
        return "the decoder has no fp8 weights, so they are predicted only"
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
        kernels = f"{_cost(case).launches:,} kernels"
        return Finding(limit, f"Python issues {kernels} one by one; a graph replays them at once.")
    if case.params["weights"] in BITS and feed_of(case.params).tokens > 1:
        return Finding("compute", "Our kernels unpack the weights again for more tokens.")
    return None


def _formula(case: Case) -> list[str]:
    cost, feed = _cost(case), feed_of(case.params)
    weight_bytes = _kernels(case).weight_bytes_read(feed)
    return [
        f"FLOPs = {feed.tokens:,} tokens · {units.work(cost.flops / feed.tokens)}",
        f"bytes = {units.size(weight_bytes)} of weights, without the embedding table, + "
        f"{units.size(cost.traffic_bytes - weight_bytes)} of cache and activations",
    ]


GENERATE = Experiment(
    name="generate",
    summary="A prefill or a decode step of our Llama-style decoder",
    params=(
        replace(MODEL, default="llama-3.1-8b"),
        LAYERS,
        Param("phase", "Phase", "decode", "One new token, or whole prompts", choices=(*_FEEDS,)),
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
            python_ratio=_PYTHON_RATIO,
        ),
    ),
    cost=_cost,
    formula=_formula,
    workload="generate:Generate",
    recorded=False,
    code=(
        "workloads/generate.py",
        "workloads/llama.py",
        *kernel_files("_decoder_layer", "_rows", "rmsnorm", "linear", "quantize", "groups"),
        *kernel_files("attention", "_attention_blocks", "_online_softmax", "decode", "splits"),
    ),
    unsupported=_unsupported,
    diagnose=_diagnose,
    validate=validate_model,
)
