"""The formulas of a pass and of its memory, with the numbers in."""

from perfcore import units
from perfcore.analysis.explain import range_text
from perfcore.llm.inference.deployment import Deployment, PassTime
from perfcore.llm.inference.memory import CHUNK_TOKENS
from perfcore.llm.inference.precision import WEIGHT_FORMATS
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.ui import link_settings
from perfcore.ui.model_plan import kernel_formula


def of_pass(deployment: Deployment, timed: PassTime) -> list[str]:
    forward, cost, card = timed.forward, timed.cost, deployment.card
    attending = deployment.kernels.attention_flops(forward)
    weight_bytes = deployment.kernels.weight_bytes_read(forward)
    used = sorted({step.unit for step in cost.kernels if step.flops})
    parts = " + ".join(f"{units.duration(s)} {name}" for name, s in timed.parts_s.items() if s)
    lines = [
        f"# {forward.phase}: batch {forward.batch:,} · "
        f"{units.count(forward.query_len, 'token')}, at a context of {forward.context:,}",
        f"FLOPs = {forward.tokens:,} tokens · "
        f"{units.work((cost.flops - attending) / forward.tokens)} "
        f"in weights + {units.work(attending)} in masked attention = {units.work(cost.flops)}",
        f"bytes = {units.size(weight_bytes)} of weights reached + "
        f"{units.size(cost.traffic_bytes - weight_bytes)} of cache, state and activations = "
        f"{units.size(cost.traffic_bytes)}",
        kernel_formula(card, used),
    ]
    if deployment.ranks > 1:
        ranks, link, exchange = deployment.ranks, deployment.link, timed.exchange
        lines += [
            f"sent = {exchange.collectives - 1} all-reduces · 2 · ({ranks} − 1)/{ranks} · "
            f"{forward.tokens:,} tokens · {deployment.model.width:,} · 2 B + logits gathered = "
            f"{units.size(exchange.sent_bytes)}",
            *link_settings.formula(link, exchange),
        ]
    lines.append(
        f"time = Σ over {cost.launches:,} kernels{' + link' * (deployment.ranks > 1)}\n"
        f"     = {parts} = {units.duration(timed.time_s)}"
    )
    if card.modelled:
        lines.append(f"90% range of the kernels = {range_text(timed.kernels)}")
    if sheet := card.sheet:
        rates = ", ".join(f"{u} {units.rate(sheet.peak_flops_per_s[u])}" for u in used)
        lines.append(
            f"roofline = max(FLOPs / ({rates}), bytes / "
            f"{units.bandwidth(sheet.bandwidth_bytes_per_s)}"
            f"{', sent / link' * (deployment.ranks > 1)}) = {units.duration(timed.roofline_s)}"
        )
    if forward.decoding and forward.query_len == 1:
        lines.append(f"throughput = batch / TPOT = {units.number(timed.tokens_per_s)} tokens/s")
    return [*lines, ""]


def of_batch(served: StaticBatch) -> list[str]:
    deployment, batch, context = served.deployment, served.batch, served.context
    held, stored = served.footprint, "as the checkpoint stores them"
    if not deployment.precision.checkpoint:
        usual = WEIGHT_FORMATS[deployment.weights].description
        stored = f"{usual}; tables, logits, routers and norms in 16 bits"
    return [
        *of_pass(deployment, served.prefill),
        *of_pass(deployment, served.decode),
        "# peak memory of one card",
        f"weights = {stored} = {units.size(held.weight_bytes)}",
        f"cache = batch {batch:,} · {units.size(held.cache_bytes / batch)} for {context:,} tokens "
        f"in {deployment.cache}, windows capped = {units.size(held.cache_bytes)}",
        f"activations = the widest block, on up to {CHUNK_TOKENS:,} tokens at a time, and fp32 "
        f"logits = {units.size(held.activation_bytes)}",
        f"total = those + {units.size(held.state_bytes)} state + {units.size(held.runtime_bytes)} "
        f"runtime = {units.size(held.total_bytes)} of "
        f"{units.size(deployment.card.device.memory_bytes)}",
    ]
