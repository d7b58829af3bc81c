"""KV cache: one new token from a small decoder, with and without the earlier keys and values."""

from bisect import bisect_right
from dataclasses import replace

from perfcore import units
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import MODEL_PYTHON_RATIO
from perfcore.dtypes import DTYPE_BYTES, STORAGE_DTYPES
from perfcore.errors import InputError
from perfcore.experiments.cases import Result
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Variant,
    head_divisors,
    needs_storage_dtype,
    validate_groups,
)
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
from perfcore.hardware.device import Device
from perfcore.llm.blocks import GroupedAttention, Mlp
from perfcore.llm.inference.forward import ForwardPass, decode, prefill
from perfcore.llm.inference.memory import pass_bytes, pass_cost, weight_bytes
from perfcore.llm.inference.precision import Precision
from perfcore.llm.inference.steps import Kernels
from perfcore.llm.model import Layer, Model
from perfcore.llm.model_memory import cache_of
from perfcore.results.types import Params, Point

_VOCABULARY = 4096
_MLP_RATIO = 4


def kernels_of(params: Params, sm_count: int = 0) -> Kernels:
    """A pre-norm decoder with a GeLU MLP. The causal mask alone tells tokens their order."""
    width, dtype = params["heads"] * params["head_dim"], params["dtype"]
    attention = GroupedAttention(width, params["heads"], params["kv_heads"], params["head_dim"])
    layer = Layer(attention, Mlp(width, _MLP_RATIO * width, gated=False))
    model = Model(width, _VOCABULARY, (layer,) * params["layers"], tied=False)
    return Kernels(model, Precision(cache=dtype, dtype=dtype), sm_count, "torch")


def forward_of(case: Case) -> ForwardPass:
    """Without a cache, every token is a whole prefill."""
    phase = prefill if case.variant == "uncached" else decode
    return phase(case.params["batch"], case.params["context"])


def model_bytes(params: Params) -> int:
    return weight_bytes(kernels_of(params))


def cache_bytes(params: Params, **changed: int) -> int:
    at = params | changed
    return cache_of(kernels_of(at).model).kv_bytes(at["context"], at["batch"], params["dtype"])


def _grouped_heads(params: Params) -> int:
    heads: int = params["heads"]
    return heads // next((group for group in (4, 3, 2) if heads % group == 0 and heads > group), 1)


def sharing_schemes(params: Params) -> dict[str, Params]:
    """The same decoder as multi-head, grouped-query and multi-query attention."""
    heads, kv_heads = params["heads"], params["kv_heads"]
    grouped = kv_heads if 1 < kv_heads < heads else _grouped_heads(params)
    names = {grouped: "GQA", 1: "MQA", heads: "MHA"}  # where two coincide, the later name wins
    return {names[count]: params | {"kv_heads": count} for count in sorted(names, reverse=True)}


def _other_schemes(selected: Point) -> list[Point]:
    others = (each for each in sharing_schemes(selected.params).values() if each != selected.params)
    return [replace(selected, params=params, variants=("cached",)) for params in others]


def _throughput(row: Result) -> str:
    time_s = row.time_s or row.predicted_s
    return f"{units.number(row.case.params['batch'] / time_s)} tokens/s" if time_s else ""


def _cost(case: Case) -> Cost:
    """The useful work is the cached step's."""
    kernels = kernels_of(case.params, case.device.sm_count)
    useful = pass_cost(kernels, forward_of(case._replace(variant="cached")))
    return replace(pass_cost(kernels, forward_of(case)), flops=useful.flops)


def most_that_fits(params: Params, axis: str, device: Device) -> int:
    """The largest context or batch that a cached step has memory for, with the other held."""
    kernels, usable_bytes = kernels_of(params, device.sm_count), device.capacity_bytes

    def footprint_bytes(value: int) -> int:
        at = params | {axis: value}
        return sum(pass_bytes(kernels, decode(at["batch"], at["context"])))

    beyond = usable_bytes // cache_bytes(params, **{axis: 1}) + 1
    return bisect_right(range(1, beyond), usable_bytes, key=footprint_bytes)


def _validate(params: Params) -> None:
    validate_groups(params)
    if params["head_dim"] % 8:
        raise InputError(f"head_dim must be a multiple of 8, got {params['head_dim']}")


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    params, cost = case.params, _cost(case)
    if case.variant == "uncached":
        return case.finding(
            limit,
            "Each token is a prefill of all {context}: {work_ratio} the FLOPs of a cached step.",
            context=params["context"],
            work_ratio=cost.executed_flops / cost.flops,
        )
    if case.variant == "cached_eager" and limit == "launch":
        detail = "Python issues {kernels:kernel} one by one; a CUDA graph replays them at once."
        return case.finding(limit, detail, kernels=cost.launches)
    sizes = {"weight_bytes": model_bytes(params), "cache_bytes": cache_bytes(params)}
    detail = "Each step reads up to {weight_bytes} of weights and {cache_bytes} of cache."
    change = "use a larger batch, which shares the weights among more tokens"
    if sizes["cache_bytes"] > sizes["weight_bytes"]:
        change = "use fewer KV heads" if params["kv_heads"] > 1 else "use a shorter context"
    return case.finding(limit, detail, **sizes).with_change(change)


def _formula(case: Case) -> list[str]:
    params = case.params
    return [
        f"cache per token = 2 · layers · kv_heads · head_dim · bytes = 2 · {params['layers']} · "
        f"{params['kv_heads']} · {params['head_dim']} · {DTYPE_BYTES[params['dtype']]} B = "
        f"{cache_bytes(params, context=1, batch=1):,} B",
        f"cache = that · {params['context']:,} tokens · batch {params['batch']} = "
        f"{units.size(cache_bytes(params))}",
        f"weights = the layers, the embedding and the logits = {units.size(model_bytes(params))}",
        "FLOPs = batch · (2 · matrix weights + 4 · layers · context · width)",
    ]


KV_CACHE: Experiment = Experiment(
    name="kv_cache",
    summary="One new token from a small decoder, with and without the KV cache",
    params=(
        Param("context", "Context", 2048, "Tokens seen, the newest too", 2**22, cpu_default=128),
        Param("batch", "Batch", 8, "Sequences decoded together", 4096, cpu_default=1),
        Param("layers", "Layers", 8, "Transformer blocks", 128, cpu_default=2),
        Param("heads", "Heads", 16, "Query heads", 128, cpu_default=8),
        Param(
            "kv_heads",
            "KV heads",
            4,
            "As many as heads is MHA, 1 is MQA, between is GQA; a quarter of heads unless given",
            128,
            follows=_grouped_heads,
        ),
        Param("head_dim", "Head size", 128, "A multiple of 8", 256, low=8, cpu_default=32),
        DTYPE,
    ),
    variants=(
        Variant("cached", "Decode one token, and read the rest from the cache", setup_s=0.15),
        Variant(
            "cached_eager",
            "The same from Python, without a CUDA graph",
            timing="eager",
            python_ratio=lambda case: MODEL_PYTHON_RATIO,
        ),
        Variant("uncached", "Prefill the whole context again", setup_s=0.3),
    ),
    cost=_cost,
    formula=_formula,
    workload="generate:KvCache",
    unsupported=lambda case: (
        needs_storage_dtype(case.params["dtype"])
        or (
            "a CPU has no CUDA graphs, so the cached variant is already eager"
            if case.variant == "cached_eager" and not case.device.is_gpu
            else None
        )
    ),
    diagnose=_diagnose,
    validate=_validate,
    axes={
        "context": (doublings(128, 16384), doublings(16, 1024)),
        "batch": (doublings(1, 128), doublings(1, 16)),
    },
    axis_setting="axis",
    charts=("tpot",),
    stops={
        "context": doublings(16, 2**20),
        "batch": doublings(1, 512),
        "kv_heads": head_divisors,
        "head_dim": doublings(16, 256),
        "dtype": STORAGE_DTYPES,
    },
    note=_throughput,
    also=_other_schemes,
    also_recorded=lambda device: sharing_schemes(KV_CACHE.resolve({}, device)).values(),
)
