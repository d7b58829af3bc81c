"""Whether a training step fits, what would make it, and what its time goes into."""

from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.findings import Finding, listed
from perfcore.llm.blocks import GroupedAttention
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.memory import Moment
from perfcore.llm.training.timing import ELEMENTWISE, GEMMS

TIGHT_SHARE = 0.9  # of the card, above which a fit is not to be relied on
_WORTH_FUSING_SHARE = 0.1  # of the kernels' time
_WORTH_COMPILING_RATIO = 0.95
_HOST_BOUND_SHARE = 0.1  # of the step, in which the GPU waits for Python


def place(forecast: Forecast, moment: Moment) -> str:
    """Such as "the backward pass of layer 3"."""
    ends = {0: "the embedding", len(forecast.model.layers) + 1: "the loss"}
    return f"the {moment.phase} pass of {ends.get(moment.segment, f'layer {moment.segment}')}"


def _falls_back(forecast: Forecast) -> bool:
    setup = forecast.setup
    can_group = forecast.card.device.is_gpu and not setup.compiled
    return can_group and any(
        isinstance(block := layer.mixer, GroupedAttention)
        and block.kv_heads < block.heads
        and (block.window is None or setup.seq < block.window)
        and sdpa_backend(setup.capability, setup.matmul_dtype, block.head_dim, grouped=True)
        == "math"
        for layer in set(forecast.model.layers)
    )


def _state_advice(forecast: Forecast) -> str:
    setup = forecast.setup
    if setup.shards("weights") == 1:
        ways = {
            "LoRA": not setup.lora_rank,
            "an nf4 base": setup.lora_rank and setup.base == "bf16",
            "8-bit AdamW": not setup.lora_rank and setup.optimizer == "adamw",
            "16-bit precision": setup.precision != "half",
            "FSDP" if setup.gpus > 1 else "sharding over more GPUs": True,
        }
        return f"which {listed([name for name in ways if ways[name]], 'or')} would shrink"
    shard_bytes = forecast.under(gpus=1, accumulation=2).timeline.resident.state_bytes / setup.gpus
    if 2 * shard_bytes < forecast.memory.state_bytes:
        return "mostly the layers gathered for use, which more GPUs would not divide"
    return "which more GPUs would divide further"


def largest_part(forecast: Forecast) -> Finding:
    memory, setup = forecast.memory, forecast.setup
    parts = {
        "state": memory.state_bytes,
        "activations": memory.activations,
        "logits": memory.logits,
        "copies": memory.copies,
    }
    part = max(parts, key=parts.__getitem__)
    if part == "state":
        text = f"weights, gradients and optimizer state, {_state_advice(forecast)}"
    elif part == "copies":
        text = "copies of weights, for autocast or for adapters on experts"
    elif part == "logits":
        whole = "logits, which a fused loss would not hold all at once"
        text = "one chunk's logits" if setup.fused_loss else whole
    elif setup.attention == "eager":
        text = "activations, among them scores that fused attention would not store"
    elif _falls_back(forecast):
        text = (
            "activations, among them fp32 scores: on this card no fused backend takes grouped "
            "queries in this dtype, so PyTorch falls back to its math path"
        )
    elif setup.checkpointing:
        text = "activations, which only fewer tokens in a micro-batch would shrink"
    else:
        text = "activations, which checkpointing would trade for time"
    share = parts[part] / memory.total_bytes
    finding = Finding("The peak", part, share)
    return finding.with_detail(f"Of the peak, {{part_share}} is {text}.", part_share=share)


def with_remedies(finding: Finding, forecast: Forecast) -> Finding:
    if not forecast.remedies:
        return finding.with_change("use a shorter sequence, or split the layers over GPUs")
    remedies = "; or ".join(forecast.remedies)
    return finding.with_change("to fit it, use {remedies}", remedies=remedies)


def fit(forecast: Forecast) -> Finding:
    peak_bytes, usable_bytes = forecast.memory.total_bytes, forecast.capacity_bytes
    figures = {"peak_bytes": peak_bytes, "usable_bytes": usable_bytes}
    if forecast.fits:
        tight = peak_bytes > TIGHT_SHARE * usable_bytes
        verdict = "only just fits**, and fragmentation may undo that." if tight else "fits.**"
        early = "" if forecast.memory.gradients else ", before any weight has a gradient"
        return Finding(
            "The step", "only just fits" if tight else "fits", figures=figures
        ).with_detail(
            f"**It {verdict} Memory peaks in {{place}}{early}.",
            place=place(forecast, forecast.peak),
        )
    finding = Finding("The step", "does not fit", figures=figures).with_detail(
        "**It does not fit**, by {excess_bytes}.", excess_bytes=peak_bytes - usable_bytes
    )
    return with_remedies(finding, forecast)


def limit(forecast: Forecast) -> Finding:
    step = forecast.step
    figures = {"kernels_s": step.kernels_s, "step_s": step.time_s, "launches": step.launches}
    if step.link_s == step.time_s:
        finding = Finding("The step", "link", figures=figures)
        finding = finding.with_detail("Transfers take {step_s}, and the kernels {kernels_s}.")
        return finding.with_change("put more tokens in each micro-batch to hide them")
    if step.idle_s > _HOST_BOUND_SHARE * step.time_s:
        finding = Finding("The step", "host", figures=figures).with_detail(
            "Its {launches:kernel} run in {kernels_s}, and the GPU waits {idle_s} for Python.",
            idle_s=step.idle_s,
        )
        return finding.with_change(
            "use a larger batch, which is nearly free until it waits no more"
        )
    shares = {kind: time_s / step.kernels_s for kind, time_s in step.kinds_s.items()}
    kind = max(shares, key=shares.__getitem__)
    finding = Finding("The step", kind, shares[kind]).with_detail(
        "**GEMMs and attention take {gemm_share} of the step**, elementwise kernels "
        "{elementwise_share}, and the optimizer {optimizer_share}.",
        gemm_share=shares[GEMMS],
        elementwise_share=shares[ELEMENTWISE],
        optimizer_share=shares["optimizer"],
    )
    if kind == "optimizer":
        return finding.with_change(
            "use a larger batch or gradient accumulation to update less often"
        )
    if kind == GEMMS and forecast.setup.matmul_dtype == "fp32":
        return finding.with_change("use autocast, which runs GEMMs on the tensor cores")
    if shares[ELEMENTWISE] > _WORTH_FUSING_SHARE and forecast.setup.capability >= (8, 0):
        after_s = forecast.under(compiled=True).step.time_s
        if after_s < _WORTH_COMPILING_RATIO * step.time_s:  # its attention can lose more
            return finding.with_change("try `torch.compile`", step.time_s, after_s)
    return finding
