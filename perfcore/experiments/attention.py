"""Attention: storing the S × S scores against never writing them."""

from bisect import bisect_right
from dataclasses import replace

from perfcore import units
from perfcore.costmodel.counts.attention import (
    AttentionShape,
    fused_cost,
    naive_cost,
    specialized_cost,
    two_pass_backward_cost,
)
from perfcore.costmodel.counts.sdpa import backend_cost, backend_for
from perfcore.costmodel.kernels import Cost
from perfcore.dtypes import STORAGE_DTYPES
from perfcore.experiments.cases import Result
from perfcore.experiments.results import Results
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
from perfcore.kernels.attention_plans import why_not_specialized

_NEAR_CEILING = 1.15  # over the time at the ceilings


def _shape(case: Case) -> AttentionShape:
    return AttentionShape(**{k: v for k, v in case.params.items() if k != "direction"})


def _two_pass(case: Case) -> bool:
    is_wide = case.variant == "cuda" and case.params["head_dim"] > 128
    return (is_wide or case.variant.startswith("triton")) and case.params["direction"] == "backward"


def _backend(case: Case) -> str:
    """What really runs the variant on this device."""
    if case.variant == "sdpa":
        backward = case.params["direction"] == "backward"
        return backend_for(_shape(case), case.device, backward=backward)
    return case.variant


def _cost(case: Case) -> Cost:
    shape, backward = _shape(case), case.params["direction"] == "backward"
    if case.variant == "naive":
        return naive_cost(shape, backward=backward)
    if case.variant == "cuda":
        return specialized_cost(shape, case.device.sm_count or 1, backward=backward)
    if _two_pass(case):
        return two_pass_backward_cost(shape, _backend(case))
    if case.variant.startswith("triton"):
        return fused_cost(shape, 0, backward=False, backend=_backend(case))
    return backend_cost(shape, _backend(case), case.device, backward=backward)


def _unsupported(case: Case) -> str | None:
    if reason := needs_storage_dtype(case.params["dtype"]):
        return reason
    if case.variant.startswith("triton"):
        return needs_triton(case.device)
    if case.variant == "cuda":
        dtype, head_dim = case.params["dtype"], case.params["head_dim"]
        return why_not_specialized(dtype, head_dim, case.device.capability)
    return None if case.variant in ("naive", "sdpa") else needs_fused_backend(case)


def _score_passes(case: Case) -> int:
    """How often naive attention writes or reads a tensor as large as the scores."""
    if case.params["direction"] == "backward":
        return 14 if case.params["causal"] else 10
    return 6 if case.params["causal"] else 4


def _scores(case: Case) -> Finding:
    score_bytes = _shape(case).score_bytes
    return case.finding(
        "scores",
        "The {score_bytes} of scores in naive attention go through {level} {passes} times; a fused "
        "kernel never writes them.",
        score_bytes=score_bytes,
        level="DRAM" if score_bytes > (case.device.l2_bytes or 0) else "L2 or DRAM",
        passes=_score_passes(case),
    )


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if _backend(case) == "math":
        return case.finding(
            limit,
            "No fused backend takes this case on this card, so PyTorch falls back to its math "
            "path, which stores {score_bytes} of scores in fp32.",
            score_bytes=replace(_shape(case), dtype="fp32").score_bytes,
        ).with_change("repeat K and V for each query head, or use a head size in multiples of 8")
    if limit == "launch":
        said = "The sequence is too short to fill the device."
        return case.finding(limit, said).with_change("batch more sequences")
    if case.variant == "naive":
        return replace(_scores(case), cause=limit)
    if limit == "compute" and _two_pass(case):
        return case.finding(
            limit,
            "One kernel makes dQ and another dK and dV. Both recompute the scores, so seven S × S "
            "products run where five are useful.",
        )
    if limit == "compute" and gap is not None and gap > _NEAR_CEILING:
        if _backend(case) in ("flash", "efficient") and case.device.capability >= (9, 0):
            return case.finding(limit, "This backend predates the card's matrix instructions.")
        said = "Softmax's exponentials take turns with the products, which a plain GEMM is spared."
        if case.variant == "cuda":
            said = "The products hide only part of softmax's exponentials, which a GEMM is spared."
        return case.finding(limit, said)
    return None


def longest_sequence(case: Case) -> int:
    """The most tokens that the variant has memory for, with the other sizes held."""

    def footprint_bytes(seq: int) -> int:
        return _cost(case._replace(params=case.params | {"seq": seq})).footprint_bytes

    lengths = range(1, ATTENTION.param("seq").high + 1)
    return bisect_right(lengths, case.device.capacity_bytes, key=footprint_bytes)


def _takeaway(results: Results) -> Takeaway:
    longest = {name: longest_sequence(case) for name, case in results.cases.items()}
    if not longest:
        return []
    first = min(longest, key=longest.__getitem__)
    last = max(longest, key=longest.__getitem__)
    limit = ATTENTION.param("seq").high
    said = "The longest sequence that fits is " + "at least " * (longest[first] == limit)
    said += "{tokens:token} for {subject}"
    if longest[last] > longest[first]:
        said += ", and " + "at least " * (longest[last] == limit) + "{most} for {best}"
    figures = {"tokens": longest[first], "most": longest[last], "best": last}
    fits = Finding(first, "longest sequence", origin="predicted").with_detail(said + ".", **figures)
    naive = results.cases.get("naive")
    return [fits, results.ranking(), _scores(naive) if naive else None]


def _note(row: Result) -> str:
    memory = f"{units.size(row.cost.memory_bytes)} predicted"
    if row.peak_memory_bytes:
        memory = f"{units.size(row.peak_memory_bytes)} peak, {memory}"
    return f"{units.rate(row.cost.flops / row.time_s)}  \n{memory}" if row.time_s else memory


def _formula(case: Case) -> list[str]:
    shape, backward = _shape(case), case.params["direction"] == "backward"
    factors = (" / 2 (causal)" if shape.causal else "") + (" · 2.5 (backward)" if backward else "")
    lines = [
        f"FLOPs = 4·B·H·S²·d = 4 · {shape.batch} · {shape.heads} · {shape.seq}² · "
        f"{shape.head_dim}{factors}",
        f"Q = O = {units.size(shape.query_bytes)}; K = V = {units.size(shape.key_bytes)}",
    ]
    if case.variant == "sdpa":
        lines.insert(0, f"backend = {_backend(case)}")
    if _backend(case) in ("naive", "math"):
        stored = shape if case.variant == "naive" else replace(shape, dtype="fp32")
        return [*lines, f"scores = B·H·S² elements = {units.size(stored.score_bytes)}"]
    if _two_pass(case):
        lines.append(
            f"FLOPs run = 7/5 of the useful ones = {units.work(_cost(case).executed_flops)}"
        )
    if case.variant == "cuda" and backward:
        moved = (f"{units.size(call.traffic_bytes)} ({call.name})" for call in _cost(case).kernels)
        return [*lines, f"bytes = {' + '.join(moved)}"]
    if _two_pass(case):
        return [*lines, "bytes = 6·Q + 6·K and row sums, as both kernels read Q, K, V and dO"]
    return [
        *lines,
        "bytes = Q + K + V + O" + (", their gradients and row sums" if backward else ""),
    ]


ATTENTION: Experiment = Experiment(
    name="attention",
    summary="Self-attention, naive against fused: time and peak memory",
    params=(
        Param("batch", "Batch", 4, "Sequences", 4096, cpu_default=1),
        Param("heads", "Heads", 16, "Query heads", 256, cpu_default=4),
        Param(
            "kv_heads",
            "KV heads",
            16,
            "Key and value heads; as many as heads unless given, fewer for grouped queries",
            256,
            follows=lambda params: params["heads"],
        ),
        Param("seq", "Sequence length", 4096, "Tokens in a sequence", 2**20, cpu_default=512),
        Param("head_dim", "Head size", 128, "Elements in a head", 256, cpu_default=64),
        Param("causal", "Causal mask", False, "A token sees only itself and earlier tokens"),
        Param(
            "direction",
            "Direction",
            "forward",
            "Backward times the gradient pass alone",
            choices=("forward", "backward"),
        ),
        DTYPE,
    ),
    variants=(
        Variant("naive", "softmax(Q·Kᵀ)·V in PyTorch operators"),
        Variant("flash", "PyTorch's flash backend"),
        Variant("cudnn", "PyTorch's cuDNN backend", compiles=True, setup_s=0.3),
        Variant("sdpa", "PyTorch's own choice", compiles=True, setup_s=0.3, default=False),
        Variant("triton", "Our Triton flash kernel"),
        Variant("cuda", "Our warp-specialized kernel in CUDA C++", default=False, on_hopper=True),
        Variant("triton_pointers", "Our kernel as it runs on cards without TMA", default=False),
    ),
    cost=_cost,
    formula=_formula,
    workload="attention:Attention",
    unsupported=_unsupported,
    diagnose=_diagnose,
    size_blocks={"seq": 128},
    validate=validate_groups,
    page="Attention",
    question="What do the S × S scores cost, and when do they stop fitting?",
    axes={"seq": (doublings(256, 65536), doublings(64, 2048))},
    charts=("memory", "time"),
    stops={"seq": doublings(64, 2**17), "kv_heads": head_divisors, "dtype": STORAGE_DTYPES},
    switch=(
        Param("tma", "TMA in our kernel", True, "Off, it loads as on cards before Hopper"),
        dict.fromkeys(("triton", "cuda"), "triton_pointers"),
    ),
    note=_note,
    takeaway=_takeaway,
    also_recorded=lambda device: (
        other | {"seq": seq}
        for other in ({"causal": True}, {"kv_heads": 4})
        for seq in doublings(256, 16384, 4)
    ),
)
