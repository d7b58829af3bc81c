"""A step in words: what limits it, what the prediction leaves out, and its formulas."""

from perfcore import units
from perfcore.costmodel.counts.collectives import ASSUMED_HOP_S
from perfcore.llm.blocks import Experts
from perfcore.llm.model import forward_flops, parameters
from perfcore.llm.training.forecast import Forecast
from perfcore.llm.training.timing import PASSES, exchange
from perfcore.ui.frame.planning import kernel_formula
from perfcore.ui.training.step import NODE_GPUS
from perfcore.ui.training.step_charts import PARTS, place

_TIGHT_SHARE = 0.9  # of the card, above which a fit is not to be relied on
_LIMITS = {  # its name, what the GPU is doing, and what would help
    "compute": ("Arithmetic", "multiplying", "Only a faster card or a narrower type shortens that"),
    "memory": (
        "Memory traffic",
        "moving bytes",
        "Fused kernels, as from `torch.compile`, would move fewer",
    ),
    "launch": ("Launch cost", "starting kernels", "A larger batch gives each more to do"),
}


def _state_advice(forecast: Forecast, state_bytes: int) -> str:
    setup = forecast.setup
    if setup.shards("weights") == 1:
        sharding = "FSDP" if setup.gpus > 1 else "sharding over more GPUs"
        narrower = " or 16-bit precision" if setup.precision != "half" else ""
        return f"which {sharding}{narrower} would shrink"
    shard_bytes = parameters(forecast.model) * setup.stored.state_bytes / setup.gpus
    if 2 * shard_bytes < state_bytes:
        return "mostly the layers gathered for use, which more GPUs would not divide"
    return "which more GPUs would divide further"


def _largest_part(forecast: Forecast) -> str:
    memory, setup = forecast.memory, forecast.setup
    state_bytes = memory.weights + memory.gradients + memory.optimizer
    if state_bytes >= max(memory.activations, memory.logits):
        part, size_bytes = "the model's state", state_bytes
        advice = _state_advice(forecast, state_bytes)
    elif memory.logits > memory.activations:
        part, size_bytes = "the logits", memory.logits
        advice = "which a loss computed in chunks would not hold all at once"
    else:
        part, size_bytes = "activations", memory.activations
        advice = "which checkpointing would trade for time"
        if setup.attention == "eager":
            advice = "among them scores that fused attention would not store"
        elif setup.checkpointing:
            advice = "which only fewer tokens in a pass would shrink"
    return f"{units.percent(size_bytes / memory.total_bytes)} of the peak is {part}, {advice}."


def memory_sentence(forecast: Forecast) -> str:
    spare_bytes = forecast.capacity_bytes - forecast.memory.total_bytes
    if forecast.fits:
        verdict = "**It fits.**"
        if forecast.memory.total_bytes > _TIGHT_SHARE * forecast.capacity_bytes:
            verdict = (
                f"**It only just fits**: fragmentation may take the {units.size(spare_bytes)} left."
            )
        early = "" if forecast.memory.gradients else ", before any weight has a gradient"
        when = f"Memory peaks in {place(forecast, forecast.peak)}{early}."
        return f"{verdict} {when} {_largest_part(forecast)}"
    if forecast.largest_batch:
        remedy = f"Batch {forecast.largest_batch:,} fits."
    elif gpus := forecast.fewest_gpus():
        where = f"with FSDP over {gpus:,} GPUs," if gpus > 1 else "on one GPU with"
        remedy = f"Batch 1 fits {where} fused attention and checkpointing."
    else:
        remedy = "No sharding fits it: that takes a shorter sequence, or layers split over GPUs."
    return f"**It does not fit**, by {units.size(-spare_bytes)}. {_largest_part(forecast)} {remedy}"


def time_sentence(forecast: Forecast) -> str:
    step = forecast.step
    kernels = f"against {units.duration(step.kernels_s)} in kernels"
    if step.link_s == step.time_s:
        return (
            f"**The links limit the step**: {units.duration(step.link_s)} of transfers {kernels}. "
            "More tokens in each pass would hide them."
        )
    if step.host_s == step.time_s:
        return (
            f"**Python limits the step**: {units.duration(step.host_s)} to issue "
            f"{step.launches:,} operators {kernels}. "
            "A larger batch is free until the kernels take as long."
        )
    limit, limit_s = max(step.limits_s.items(), key=lambda item: item[1])
    name, doing, advice = _LIMITS[limit]
    share = units.percent(limit_s / step.kernels_s)
    return f"**{name} limits the step**: {share} of it is spent {doing}. {advice}."


def link_basis(forecast: Forecast) -> str:
    return (
        "Several GPUs are predicted only, on an assumed link of "
        f"{units.bandwidth(forecast.link_bytes_per_s)} one way and "
        f"{units.duration(ASSUMED_HOP_S)} a hop, whose transfers overlap the kernels."
    )


def caveats(forecast: Forecast, *, checked: bool) -> list[str]:
    model, setup, notes = forecast.model, forecast.setup, []
    if not forecast.fits:
        notes.append("They are those of a card with room enough.")
    if setup.matmul_dtype == "fp16":
        notes.append("This card lacks bf16, so fp16 stands in; its loss scaling is not counted.")
    if not checked:
        notes.append(
            "Activations and time are approximate for this model: they follow the general "
            "pattern of its blocks rather than every operator in its code."
        )
    if model.recurrences:
        notes.append(
            "Recurrent layers are taken to run on fused kernels; plain PyTorch needs more."
        )
    has_experts = any(isinstance(layer.mlp, Experts) for layer in model.layers)
    if has_experts and setup.running.weight_bytes > setup.running.matmul_bytes:
        notes.append("Autocast passes over transformers' grouped experts, so they run in fp32.")
    if setup.attention == "fused":
        if forecast.style.caps_scores or any(getattr(a, "sinks", False) for a in model.attentions):
            notes.append(
                "transformers cannot run this family on SDPA. Without FlashAttention installed, "
                "choose eager attention."
            )
        if setup.precision == "fp32":
            notes.append("In fp32, SDPA may have no fused kernel, and then stores scores as eager.")
    if setup.gpus > 1:
        notes.append(link_basis(forecast))
    if setup.gpus > NODE_GPUS:
        notes.append("Between servers the network is the link: set its rate in the sidebar.")
    return notes


def formulas(forecast: Forecast, peak_flops_per_s: float) -> list[str]:
    model, setup, step = forecast.model, forecast.setup, forecast.step
    stored, peak, count = setup.stored, forecast.peak, parameters(model)
    parts = zip(PARTS, forecast.memory, strict=True)
    limits = " + ".join(f"{units.duration(s)} {name}" for name, s in step.limits_s.items())
    lines = [
        f"# Memory on one GPU, in {place(forecast, peak)}",
        f"state = {count:,} parameters · ({stored.weight_bytes} B weight + {stored.weight_bytes} B "
        f"gradient + {stored.optimizer_bytes} B optimizer) = "
        f"{units.size(count * stored.state_bytes)}, before any sharding",
        "a gradient exists only once the backward pass has reached it, unless passes accumulate",
        f"peak = {' + '.join(f'{units.size(size)} {part}' for part, size in parts if size)}",
        f"     = {peak.fixed_bytes:,} B + batch {setup.batch:,} · {peak.sequence_bytes:,} B"
        f" = {units.size(forecast.memory.total_bytes)}",
        f"largest batch = the most for which every moment is under "
        f"{units.size(forecast.capacity_bytes)} = {forecast.largest_batch:,}",
        "",
        "# Time",
        kernel_formula(
            forecast.card.ceilings,
            forecast.card if forecast.card.modelled else None,
            [setup.matmul_dtype],
        ),
        f"kernels = {limits} = {units.duration(step.kernels_s)}",
        f"Python = {step.launches:,} operators · {units.duration(step.host_s / step.launches)}"
        f" = {units.duration(step.host_s)}",
    ]
    if setup.gpus > 1:
        sent = exchange(model, setup)
        lines.append(
            f"links = {sent.hops:,} hops · {units.duration(ASSUMED_HOP_S)} + "
            f"{units.size(sent.sent_bytes)} sent round a ring / "
            f"{units.bandwidth(forecast.link_bytes_per_s)} = {units.duration(step.link_s)}"
        )
    return [
        *lines,
        f"step = the slowest of these = {units.duration(step.time_s)}",
        f"useful work = {PASSES} · {units.work(forward_flops(model, setup.seq))} forward · "
        f"{setup.batch * setup.accumulation:,} sequences = {units.work(step.useful_flops)}",
        f"MFU = useful work / step / {units.rate(peak_flops_per_s)}"
        f" = {units.percent(step.mfu(peak_flops_per_s))}",
    ]
