"""Decode attention: one new token against a cache, contiguous or in pages."""

from dataclasses import fields, replace

from perfcore import units
from perfcore.costmodel.counts.attention_workspace import flash_forward_bytes, flash_splits
from perfcore.costmodel.counts.decode import DecodeShape, decode_attention_cost
from perfcore.costmodel.counts.matmul import ceil_div, round_up
from perfcore.costmodel.kernels import Cost, DecodeAttention
from perfcore.dtypes import STORAGE_DTYPES
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Param,
    Takeaway,
    Variant,
    head_divisors,
    needs_fused_backend,
    needs_storage_dtype,
    needs_triton,
    validate_groups,
)
from perfcore.experiments.sweeps import doublings
from perfcore.findings import Finding
from perfcore.kernels.splits import QUERY_BLOCK, decode_splits

_NEAR_CEILING = 1.15  # over the time at the ceilings


def _shape(case: Case) -> DecodeShape:
    return DecodeShape(*(case.params[field.name] for field in fields(DecodeShape)))


def _page_size(case: Case) -> int:
    return int(case.params["page_size"]) if case.variant == "triton_paged" else 0


def _splits(case: Case) -> int:
    """Our kernel's. The libraries' are not modelled."""
    if not (case.variant.startswith("triton") and case.device.is_gpu):
        return 1
    shape = _shape(case)
    capacity = round_up(shape.context, _page_size(case) or 1)
    return decode_splits(shape.batch, shape.heads, shape.kv_heads, capacity, case.device.sm_count)


def _programs(shape: DecodeShape) -> int:
    return shape.batch * shape.kv_heads * ceil_div(shape.heads // shape.kv_heads, QUERY_BLOCK)


def _kernel(case: Case) -> DecodeAttention:
    shape, splits = _shape(case), 0 if case.variant == "cudnn" else _splits(case)
    programs = (
        _programs(shape) if case.variant.startswith("triton") else shape.batch * shape.kv_heads
    )
    if case.variant == "flash" and case.device.is_gpu:
        splits = flash_splits(programs, shape.context, shape.head_dim, case.device.sm_count)
    return DecodeAttention(case.variant, programs, shape.context, shape.head_dim, splits)


def _cost(case: Case) -> Cost:
    shape = _shape(case)
    cost = decode_attention_cost(shape, _kernel(case), _splits(case), _page_size(case))
    if case.variant != "flash" or not case.device.is_gpu:
        return cost
    # For one token, flash treats a group's query heads as the rows of one head.
    sizes = (shape.batch * shape.kv_heads, shape.heads // shape.kv_heads, shape.context)
    workspace_bytes = flash_forward_bytes(*sizes, shape.head_dim, case.device.sm_count)
    return replace(cost, memory_bytes=cost.memory_bytes + workspace_bytes)


def _unsupported(case: Case) -> str | None:
    if reason := needs_storage_dtype(case.params["dtype"]):
        return reason
    if case.variant.startswith("triton"):
        return needs_triton(case.device)
    return needs_fused_backend(case)


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        said = "The cache is too small to keep the memory busy."
        return case.finding(limit, said).with_change("batch more sequences")
    if limit != "memory":
        return case.finding(limit, "So many query heads share each key that arithmetic dominates.")
    shape, said = _shape(case), "The {cache_bytes} cache is read once"
    if case.variant.startswith("triton") and shape.heads > QUERY_BLOCK * shape.kv_heads:
        said += f" for every {QUERY_BLOCK} query heads, mostly from L2"
    if (splits := _splits(case)) > 1:
        said += ", split {splits} ways to occupy the SMs"
    if page_size := _page_size(case):
        said += ", with a page looked up for every {page_size:token}"
    figures = {"cache_bytes": shape.cache_bytes, "splits": splits, "page_size": page_size}
    if gap is not None and gap > _NEAR_CEILING:
        said += ", but at {copy_share} of the speed of a plain copy."
        return case.finding(limit, said, copy_share=1 / gap, **figures)
    return case.finding(limit, said + ".", **figures)


def _takeaway(results: Results) -> Takeaway:
    found = [results.ranking()]
    if pair := results.pair("triton", "triton_paged"):
        origin, (whole_s, paged_s) = results.figures(pair)
        said = "On pages of {page_size:token}, our kernel takes {ratio} its contiguous time."
        figures = {"page_size": _page_size(pair[1].case), "ratio": paged_s / whole_s}
        found.append(effect(pair[1], "paging", origin, said, **figures))
    return found


def _formula(case: Case) -> list[str]:
    shape = _shape(case)
    lines = [
        f"FLOPs = 4·B·H·T·d = 4 · {shape.batch} · {shape.heads} · {shape.context} · "
        f"{shape.head_dim}",
        f"cache = 2·B·KV·T·d = 2 · {shape.batch} · {shape.kv_heads} · {shape.context} · "
        f"{shape.head_dim} elements = {units.size(shape.cache_bytes)}",
        "bytes = cache + Q + O" + (" + the page table" if _page_size(case) else ""),
    ]
    if (splits := _splits(case)) > 1:
        partial = units.size(shape.partial_bytes(splits))
        lines[-1] += f" + {splits} splits' results ({partial}), written and read"
    return lines


DECODE = Experiment(
    name="decode",
    summary="Attention of one new token to a cache, contiguous or paged",
    params=(
        Param("batch", "Batch", 16, "Sequences", 4096, cpu_default=1),
        Param("heads", "Heads", 32, "Query heads", 256, cpu_default=8),
        Param(
            "kv_heads",
            "KV heads",
            8,
            "Key and value heads; a quarter of heads unless given",
            256,
            follows=lambda params: params["heads"] // (1 if params["heads"] % 4 else 4),
        ),
        Param("context", "Context", 4096, "Tokens in each cache", 2**22, cpu_default=1024),
        Param("head_dim", "Head size", 128, "Elements in a head", 256, cpu_default=64),
        Param("page_size", "Page size", 16, "Tokens in a page of the paged cache", 4096),
        DTYPE,
    ),
    variants=(
        Variant("flash", "PyTorch's flash backend"),
        Variant("cudnn", "PyTorch's cuDNN backend", compiles=True, setup_s=0.3),
        Variant("triton", "Our Triton kernel, which splits the context among SMs"),
        Variant("triton_paged", "The same kernel, on a cache in shuffled pages"),
    ),
    cost=_cost,
    formula=_formula,
    workload="decode:DecodeAttention",
    unsupported=_unsupported,
    diagnose=_diagnose,
    validate=validate_groups,
    page="Decode",
    question="How fast can one new token read its cache, and what do pages cost?",
    axes={
        "context": (doublings(128, 65536), doublings(128, 4096)),
        "batch": (doublings(1, 256), doublings(1, 16)),
    },
    axis_setting="axis",
    charts=("time", "bandwidth"),
    stops={"context": doublings(16, 2**20), "kv_heads": head_divisors, "dtype": STORAGE_DTYPES},
    takeaway=_takeaway,
)
