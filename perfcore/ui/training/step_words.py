"""A step in words: what limits it, what the prediction leaves out, and its formulas."""

from perfcore import units
from perfcore.analytic.blocks import Experts
from perfcore.analytic.model import forward_flops, parameters
from perfcore.analytic.training.forecast import Forecast
from perfcore.analytic.training.timing import PASSES, sent_bytes
from perfcore.ui.training.step_charts import PARTS, place

_STATE_ADVICE = "shard it over more GPUs, or train in 16 bits"
_LIMIT_NAMES = {"compute": "Arithmetic", "memory": "Memory traffic", "launch": "Launch cost"}
_LIMIT_ADVICE = {
    "compute": "Only a faster card or a narrower type shortens that",
    "memory": "Fused kernels, as from `torch.compile`, would move fewer",
    "launch": "A larger batch gives each more to do",
}


def _memory_advice(forecast: Forecast) -> str:
    memory, setup = forecast.memory, forecast.setup
    state_bytes = memory.total_bytes - memory.activations - memory.logits
    if state_bytes >= max(memory.activations, memory.logits):
        part, size_bytes, advice = "the model's state", state_bytes, _STATE_ADVICE
        if setup.shards("weights") > 1:
            advice = "more GPUs would divide it further"
    elif memory.logits > memory.activations:
        part, size_bytes = "the logits", memory.logits
        advice = "a loss computed in chunks would not hold them all"
    else:
        part, size_bytes = "activations", memory.activations
        advice = "checkpointing would recompute most of them"
        if setup.attention == "eager":
            advice = "fused attention would not store the scores"
        elif setup.checkpointing:
            advice = "only fewer tokens in a pass would shrink them"
    return f"{units.percent(size_bytes / memory.total_bytes)} of it is {part}: {advice}."


def memory_sentence(forecast: Forecast) -> str:
    if forecast.fits:
        early = "" if forecast.memory.gradients else ", before any weight has a gradient"
        when = f"Memory peaks in {place(forecast, forecast.peak)}{early}."
        return f"**It fits.** {when} {_memory_advice(forecast)}"
    excess = units.size(forecast.memory.total_bytes - forecast.capacity_bytes)
    if forecast.largest_batch:
        remedy = f"Batch {forecast.largest_batch:,} fits, and accumulation can make up the rest."
    elif gpus := forecast.fewest_gpus():
        where = f"sharded fully over {gpus:,} GPUs" if gpus > 1 else "on one GPU"
        remedy = f"Batch 1 fits {where}, with fused attention and checkpointing."
    else:
        remedy = "No sharding fits it: that takes a shorter sequence, or layers split over GPUs."
    return f"**It does not fit**, by {excess}. {_memory_advice(forecast)} {remedy}"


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
            f"{step.launches:,} operators {kernels}. A larger batch costs no more time."
        )
    limit, limit_s = max(step.limits_s.items(), key=lambda item: item[1])
    doing = {"compute": "multiplying", "memory": "moving bytes", "launch": "starting kernels"}
    share = units.percent(limit_s / step.kernels_s)
    return (
        f"**{_LIMIT_NAMES[limit]} limits the step**: {share} of it is spent {doing[limit]}. "
        f"{_LIMIT_ADVICE[limit]}."
    )


def caveats(forecast: Forecast, *, checked: bool) -> list[str]:
    model, setup, notes = forecast.model, forecast.setup, []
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
        notes.append("Several GPUs follow ZeRO's accounting, with transfers hidden behind kernels.")
    return notes


def formulas(forecast: Forecast, peak_flops_per_s: float) -> list[str]:
    model, setup, step, ceilings = forecast.model, forecast.setup, forecast.step, forecast.ceilings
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
        f"kernel = {units.duration(ceilings.launch_s)} + max(FLOPs / "
        f"{units.rate(ceilings.peak_flops_per_s[setup.matmul_dtype])}, bytes / "
        f"{units.bandwidth(ceilings.bandwidth_bytes_per_s)})",
        f"kernels = {limits} = {units.duration(step.kernels_s)}",
        f"Python = {step.launches:,} operators · {units.duration(ceilings.eager_launch_s)}"
        f" = {units.duration(step.host_s)}",
    ]
    if setup.gpus > 1:
        lines.append(
            f"links = {units.size(sent_bytes(model, setup))} sent round a ring / "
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
