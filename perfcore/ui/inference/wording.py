"""Sentences and formulas about a pass, computed from its numbers."""

from dataclasses import replace

from perfcore import units
from perfcore.analysis.explain import range_text
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.llm.inference.memory import CHUNK_TOKENS
from perfcore.llm.inference.precision import WEIGHT_FORMATS
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.model import copies_read
from perfcore.ui.frame.planning import kernel_formula


def hardware(deployment: Deployment) -> str:
    name = deployment.card.device.name
    return name if deployment.ranks == 1 else f"{deployment.ranks} × {name}"


def token_rate(tokens_per_s: float) -> str:
    return f"{units.number(tokens_per_s)} tokens/s"


def fewest_ranks(deployment: Deployment, batch: int, context: int) -> int | None:
    options = (replace(deployment, ranks=ranks) for ranks in possible_ranks(deployment.model))
    return next((option.ranks for option in options if option.memory.fits(batch, context)), None)


def misfit(deployment: Deployment, batch: int, context: int) -> str | None:
    """Why the load does not fit, and each single change that would make it."""
    memory = deployment.memory
    if memory.fits(batch, context):
        return None
    changes = []
    if smaller := memory.largest_batch(context):
        changes.append(f"a batch of {smaller:,}")
    if shorter := memory.largest_context(batch, context):
        changes.append(f"sequences of {units.count(shorter, 'token')}")
    if replace(deployment, cache="fp8").memory.fits(batch, context):
        changes.append("an fp8 cache")
    for weights in ("int8", "int4"):
        if replace(deployment, weights=weights).memory.fits(batch, context):
            changes.append(f"{weights} weights")
            break
    if ranks := fewest_ranks(deployment, batch, context):
        changes.append(units.count(ranks, "card"))
    cures = ", or ".join(changes)
    advice = f"It would fit with {cures}." if cures else "No single change cures it."
    return (
        f"This does not fit: a card has {units.size(memory.capacity_bytes)} and would need "
        f"{units.size(memory.footprint(batch, context).total_bytes)}, of which "
        f"{units.size(memory.weight_bytes)} is weights. {advice}"
    )


def _memory_cause(deployment: Deployment, timed: PassTime) -> str:
    forward, held = (
        timed.forward,
        deployment.memory.footprint(timed.forward.batch, timed.forward.context),
    )
    moved = f"it moves {units.size(timed.cost.traffic_bytes)}"
    if not forward.decoding:
        weight_bytes = deployment.kernels.weight_bytes_read(forward)
        tokens = units.count(forward.tokens, "token")
        return f"{moved} for {tokens}, of which {units.size(weight_bytes)} is weights"
    own_bytes = held.cache_bytes + 2 * held.state_bytes
    what = "cache and state" if held.state_bytes else "cache"
    moved += f" a step, of which {units.size(own_bytes)} is {what}"
    if 2 * own_bytes > timed.cost.traffic_bytes:
        helps = ["an fp8 cache"] if deployment.cache != "fp8" else []
        halved = deployment.memory.footprint(forward.batch, max(1, forward.context // 2))
        if 4 * halved.cache_bytes < 3 * held.cache_bytes:  # not where windows have capped it
            helps.append("a shorter context")
        mostly_cache = 2 * held.cache_bytes > own_bytes
        advice = f"; {' or '.join(helps)} would help" if helps and mostly_cache else ""
        return f"{moved}. A larger batch gains little now{advice}"
    narrower = "; narrower weights are read sooner" if deployment.weights != "int4" else ""
    if routed := next((m for m in deployment.model.layer_matrices if m.used < m.stored), None):
        reached = units.number(copies_read(routed, forward.tokens))
        return f"{moved}. The batch reaches {reached} of {routed.stored} experts{narrower}"
    return f"{moved}. A larger batch shares the weights among more tokens{narrower}"


def _cause(deployment: Deployment, timed: PassTime) -> str:
    if timed.limit == "memory":
        return _memory_cause(deployment, timed)
    if timed.limit == "launch":
        return f"its {timed.cost.launches:,} kernels are too small to hide their launches"
    if timed.limit == "link":
        return (
            f"each card sends {units.size(timed.exchange.sent_bytes)} in "
            f"{timed.exchange.hops:,} hops. Fewer cards or a faster link would help"
        )
    attending = deployment.kernels.attention_flops(timed.forward)
    cause = (
        f"it takes {units.work(timed.cost.flops)}, "
        f"{units.percent(attending / timed.cost.flops)} of it in attention"
    )
    if 2 * attending > timed.cost.flops:
        return f"{cause}, which narrower weights do not speed up"
    if deployment.weights.startswith("int"):
        return f"{cause}. Integer weights are widened first, so they save no arithmetic"
    if deployment.weights == "bf16" and deployment.precision.has_fp8:
        return f"{cause}. fp8 weights would speed up the linear layers"
    return cause


def limit(deployment: Deployment, timed: PassTime) -> str:
    phase = "Decode" if timed.forward.decoding else "Prefill"
    share = units.percent(timed.parts_s[timed.limit] / timed.time_s)
    cause = _cause(deployment, timed)
    return f"**{phase}** is limited by {timed.limit} ({share} of its time): {cause}."


def basis(deployment: Deployment, rates: str) -> str:
    text = f"Predicted from {rates}. It is for fused kernels in a CUDA graph, with no host time."
    if deployment.ranks > 1:
        text += " Figures of work and memory are per card. " + link_basis(deployment)
    return text


def link_basis(deployment: Deployment) -> str:
    link = deployment.link
    return (
        "Tensor parallelism is predicted only, on an assumed link of "
        f"{units.bandwidth(link.bandwidth_bytes_per_s)} one way and "
        f"{units.number(link.latency_s * 1e6)} µs a hop: set yours in the sidebar."
    )


def time_formulas(deployment: Deployment, timed: PassTime) -> list[str]:
    forward, cost, gpu = timed.forward, timed.cost, deployment.card
    attending = deployment.kernels.attention_flops(forward)
    weight_bytes = deployment.kernels.weight_bytes_read(forward)
    used = sorted({step.unit for step in cost.kernels if step.flops})
    parts = " + ".join(f"{units.duration(s)} {name}" for name, s in timed.parts_s.items() if s)
    lines = [
        f"# {'decode' if forward.decoding else 'prefill'}: batch {forward.batch:,} · "
        f"{units.count(forward.query_len, 'token')}, at a context of {forward.context:,}",
        f"FLOPs = {forward.tokens:,} tokens · "
        f"{units.work((cost.flops - attending) / forward.tokens)} "
        f"in weights + {units.work(attending)} in masked attention = {units.work(cost.flops)}",
        f"bytes = {units.size(weight_bytes)} of weights reached + "
        f"{units.size(cost.traffic_bytes - weight_bytes)} of cache, state and activations = "
        f"{units.size(cost.traffic_bytes)}",
        kernel_formula(gpu.ceilings, gpu if gpu.modelled else None, used),
    ]
    if deployment.ranks > 1:
        ranks, link, exchange = deployment.ranks, deployment.link, timed.exchange
        lines += [
            f"sent = {exchange.collectives - 1} all-reduces · 2 · ({ranks} − 1)/{ranks} · "
            f"{forward.tokens:,} tokens · {deployment.model.width:,} · 2 B + logits gathered = "
            f"{units.size(exchange.sent_bytes)}",
            f"link = {exchange.collectives} launches + {exchange.hops:,} hops · "
            f"{units.duration(link.latency_s)} + sent / "
            f"{units.bandwidth(link.bandwidth_bytes_per_s)} = {units.duration(timed.link_s)}",
        ]
    lines.append(
        f"predicted = Σ over {cost.launches:,} kernels{' + link' * (deployment.ranks > 1)}\n"
        f"          = {parts} = {units.duration(timed.time_s)}"
    )
    if gpu.modelled:
        lines.append(f"90% range of the kernels = {range_text(timed.kernels)}")
    if sheet := deployment.card.sheet:
        rates = ", ".join(f"{u} {units.rate(sheet.peak_flops_per_s[u])}" for u in used)
        lines.append(
            f"roofline = max(FLOPs / ({rates}), bytes / "
            f"{units.bandwidth(sheet.bandwidth_bytes_per_s)}"
            f"{', sent / link' * (deployment.ranks > 1)}) = {units.duration(timed.roofline_s)}"
        )
    if forward.decoding and forward.query_len == 1:
        lines.append(f"throughput = batch / predicted = {token_rate(timed.tokens_per_s)}")
    return [*lines, ""]


def memory_formulas(deployment: Deployment, batch: int, context: int) -> list[str]:
    held = deployment.memory.footprint(batch, context)
    return [
        "# memory of one card",
        f"weights = {WEIGHT_FORMATS[deployment.weights].description}; tables, logits, routers and "
        f"norms in 16 bits = {units.size(held.weight_bytes)}",
        f"cache = batch {batch:,} · {units.size(held.cache_bytes / batch)} for {context:,} tokens "
        f"in {deployment.cache}, windows capped = {units.size(held.cache_bytes)}",
        f"activations = the widest block, on up to {CHUNK_TOKENS:,} tokens at a time, and fp32 "
        f"logits = {units.size(held.activation_bytes)}",
        f"total = those + {units.size(held.state_bytes)} state + {units.size(held.runtime_bytes)} "
        f"runtime = {units.size(held.total_bytes)} of "
        f"{units.size(deployment.card.device.memory_bytes)}",
    ]
