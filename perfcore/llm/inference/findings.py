"""What limits each phase of a static batch, and what would make it fit."""

from typing import Any

from perfcore import units
from perfcore.findings import Finding
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.model import copies_read

_LEAST_SPEEDUP = 1.05  # that is worth a change


def phase_figures(served: StaticBatch, phase: str) -> dict[str, Any]:
    """Of one card. A table shows them, and the phase's finding quotes them."""
    timed, kernels, held = served.phase(phase), served.deployment.kernels, served.footprint
    return {
        "phase": phase,
        "predicted_s": timed.time_s,
        "roofline_s": timed.roofline_s,
        "limit": timed.limit,
        "limit_share": timed.parts_s[timed.limit] / timed.time_s,
        "kernels": timed.cost.launches,
        "work_flops": float(timed.cost.flops),
        "attention_share": kernels.attention_flops(timed.forward) / timed.cost.flops,
        "moved_bytes": timed.cost.traffic_bytes,
        "weights_read_bytes": kernels.weight_bytes_read(timed.forward),
        # A decode step reads the cache, and reads and writes any recurrent state.
        "cache_bytes": held.cache_bytes + held.state_bytes * (2 if phase == "decode" else 1),
        "sent_bytes": timed.exchange.sent_bytes or None,
    }


def _explained(finding: Finding, served: StaticBatch) -> Finding:
    figures = finding.figures
    if finding.cause == "launch":
        return finding.with_detail("Its {kernels:kernel} are too small to hide their launches.")
    if finding.cause == "link":
        return finding.with_detail("Each card sends {sent_bytes} round the ring.")
    if finding.cause == "compute":
        return finding.with_detail("Attention is {attention_share} of its {work_flops}.")
    if 2 * figures["cache_bytes"] > figures["moved_bytes"]:
        what = "cache and state" if served.footprint.state_bytes else "KV cache"
        detail = "Of the {moved_bytes} that it moves, {cache_bytes} is {what}"
        return finding.with_detail(f"{detail}, so a larger batch gains little.", what=what)
    detail = "Of the {moved_bytes} that it moves, {weights_read_bytes} is weights"
    matrices, tokens = served.deployment.model.layer_matrices, served.batch
    if figures["phase"] == "prefill":
        return finding.with_detail(f"{detail}.")
    if routed := next((matrix for matrix in matrices if matrix.used < matrix.stored), None):
        experts = {"reached": copies_read(routed, tokens), "experts": routed.stored}
        detail += ": the batch reaches {reached} of {experts} experts."
        return finding.with_detail(detail, **experts)
    return finding.with_detail(f"{detail}, which a larger batch would share among more tokens.")


def limit(served: StaticBatch, phase: str) -> Finding:
    """With the change that speeds the phase up most, on no more cards."""
    figures = phase_figures(served, phase)
    finding = Finding(phase.capitalize(), figures["limit"], figures["limit_share"], figures=figures)
    finding = _explained(finding, served)
    times_s = {
        name: other.phase(phase).time_s
        for name, other in served.alternatives.items()
        if other.fits and other.deployment.ranks <= served.deployment.ranks
    }
    best = min(times_s, key=times_s.__getitem__, default=None)
    if best is None or figures["predicted_s"] < _LEAST_SPEEDUP * times_s[best]:
        return finding
    return finding.with_change("use {best}", figures["predicted_s"], times_s[best], best=best)


def misfit(served: StaticBatch) -> Finding | None:
    """By how much the batch does not fit, and each single change that would make it."""
    if served.fits:
        return None
    memory, cures = served.deployment.memory, []
    if batch := memory.largest_batch(served.context):
        cures.append(f"a batch of {batch:,}")
    if context := memory.largest_context(served.batch, served.context):
        cures.append(f"a context of {units.count(context, 'token')}")
    fitting = [name for name, other in served.alternatives.items() if other.fits]
    weights = [name for name in fitting if name.endswith("weights")]
    cures += [name for name in fitting if name not in weights[1:]]
    finding = Finding("The batch", "does not fit").with_detail(
        "This does not fit, by {shortfall_bytes}: it needs {peak_memory_bytes} on a card of "
        "{card_bytes}, and {weight_bytes} of that is weights.",
        peak_memory_bytes=served.footprint.total_bytes,
        shortfall_bytes=served.footprint.total_bytes - memory.capacity_bytes,
        card_bytes=memory.capacity_bytes,
        weight_bytes=memory.weight_bytes,
        cures=cures,
    )
    if not cures:
        return finding.with_detail("No single change cures it.")
    return finding.with_change("use {cures:or}")
