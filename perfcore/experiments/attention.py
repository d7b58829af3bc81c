"""Attention: storing the S × S scores against never writing them."""

from perfcore import units
from perfcore.costmodel.counts.attention import (
    AttentionShape,
    fused_cost,
    naive_cost,
    two_pass_backward_cost,
)
from perfcore.costmodel.counts.attention_workspace import (
    cudnn_workspace_bytes,
    flash_workspace_bytes,
)
from perfcore.costmodel.roofline import Cost
from perfcore.experiments.spec import (
    DTYPE,
    Case,
    Experiment,
    Finding,
    Param,
    Variant,
    kernel_files,
    needs_fused_backend,
    needs_storage_dtype,
    needs_triton,
    validate_groups,
)


def _shape(case: Case) -> AttentionShape:
    return AttentionShape(**{k: v for k, v in case.params.items() if k != "direction"})


def _two_pass(case: Case) -> bool:
    return case.variant.startswith("triton") and case.params["direction"] == "backward"


def _cost(case: Case) -> Cost:
    shape, backward = _shape(case), case.params["direction"] == "backward"
    if case.variant == "naive":
        return naive_cost(shape, backward=backward)
    if _two_pass(case):
        return two_pass_backward_cost(shape, case.variant)
    workspace_bytes = 0
    if case.variant == "flash" and case.device.is_gpu:
        workspace_bytes = flash_workspace_bytes(shape, case.device.sm_count, backward=backward)
    elif case.variant == "cudnn":
        workspace_bytes = cudnn_workspace_bytes(shape, backward=backward)
    return fused_cost(shape, workspace_bytes, backward=backward, backend=case.variant)


def _unsupported(case: Case) -> str | None:
    if reason := needs_storage_dtype(case.params["dtype"]):
        return reason
    if case.variant.startswith("triton"):
        return needs_triton(case.device)
    return None if case.variant == "naive" else needs_fused_backend(case)


def _diagnose(case: Case, limit: str, gap: float | None) -> Finding | None:
    if limit == "launch":
        return Finding(limit, "The sequence is too short to fill the device; batch more of them.")
    if case.variant == "naive":
        return Finding(
            limit,
            f"It stores {units.size(_shape(case).score_bytes)} of scores, four times more at each "
            "doubling of the sequence; a fused variant never writes them.",
        )
    if limit == "compute" and _two_pass(case):
        return Finding(
            limit,
            "Its two kernels both recompute the scores, so it runs seven S × S products where "
            "five are useful, and the exponentials take turns with them.",
        )
    if limit == "compute" and gap is not None and gap > 1.15:
        older = case.variant == "flash" and case.device.capability >= (9, 0)
        return Finding(
            limit,
            "The ceiling is a plain matmul's; here softmax's exponentials take turns with the "
            "products"
            + (", and this backend predates the card's matrix instructions." if older else "."),
        )
    return None


def _formula(case: Case) -> list[str]:
    shape, backward = _shape(case), case.params["direction"] == "backward"
    factors = (" / 2 (causal)" if shape.causal else "") + (" · 2.5 (backward)" if backward else "")
    lines = [
        f"FLOPs = 4·B·H·S²·d = 4 · {shape.batch} · {shape.heads} · {shape.seq}² · "
        f"{shape.head_dim}{factors}",
        f"Q = O = {units.size(shape.query_bytes)}; K = V = {units.size(shape.key_bytes)}",
    ]
    if case.variant == "naive":
        return [*lines, f"scores = B·H·S² elements = {units.size(shape.score_bytes)}"]
    if _two_pass(case):
        return [
            *lines,
            "bytes = 6·Q + 6·K and row sums, as both kernels read Q, K, V and dO",
            f"FLOPs run = 7/5 of the useful ones = {units.work(_cost(case).executed_flops)}",
        ]
    return [
        *lines,
        "bytes = Q + K + V + O" + (", their gradients and row sums" if backward else ""),
    ]


ATTENTION = Experiment(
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
        Variant("triton", "Our Triton flash kernel"),
        Variant("triton_pointers", "Our kernel as it runs on cards without TMA", default=False),
    ),
    cost=_cost,
    formula=_formula,
    code=(
        "workloads/attention.py",
        *kernel_files("attention", "_attention_backward", "_attention_blocks", "_online_softmax"),
    ),
    unsupported=_unsupported,
    diagnose=_diagnose,
    size_blocks={"seq": 128},
    validate=validate_groups,
)
