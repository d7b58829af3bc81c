"""What a serving plan's times go to, what holds it back, and the least change that would help."""

import math
from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from perfcore.findings import Finding
from perfcore.llm.inference.findings import misfit
from perfcore.llm.inference.precision import WEIGHT_FORMATS
from perfcore.llm.inference.sharding import possible_ranks
from perfcore.llm.serving.plan import SERVER_CARDS, ServingPlan

STALLS = "others' prompts"


def _changes(plan: ServingPlan) -> Iterator[list[dict[str, Any]]]:
    """Each kind of change that frees memory, its mildest first."""
    now, precision = plan.settings, plan.deployment.precision
    yield [{"cache": "fp8"}] * (now.cache != "fp8")
    yield [
        {"weights": name}
        for name, stored in WEIGHT_FORMATS.items()
        if stored.bits < WEIGHT_FORMATS[precision.weights].bits
        and (name != "fp4" or precision.has_fp4)
    ]
    yield [plan.split(tp) for tp in possible_ranks(plan.deployment.model) if tp > now.tp]


def cures(plan: ServingPlan, requests: int, together: int = 1) -> list[str]:
    """As name=value: the mildest changes of each `together` kinds with which so many fit."""
    found = []
    for kinds in combinations(_changes(plan), together):
        for parts in product(*kinds):
            change = {name: value for part in parts for name, value in part.items()}
            if requests > 1 and change.get("tp", 1) > SERVER_CARDS:  # a second server does better
                break
            if (other := plan.changed(**change)).fits and other.room.requests >= requests:
                found.append(" ".join(f"{name}={value}" for name, value in change.items()))
                break
    return found


def memory(plan: ServingPlan) -> Finding | None:
    """By how much the weights and one request, or else all the clients, overfill a card."""
    if problem := misfit(plan.one_request):
        longest = plan.deployment.memory.largest_context(1, plan.one_request.context)
        changes = cures(plan, 1) + [f"at most {longest:,} tokens a request"] * (longest > 1)
        changes = changes or cures(plan, 1, together=2) or cures(plan, 1, together=3)
        finding = Finding("The plan", "does not fit", figures=problem.figures).with_detail(
            "This does not fit, by {shortfall_bytes}: the weights and one request need "
            "{peak_memory_bytes} of a card's {card_bytes}, and {weight_bytes} of that is weights.",
            cures=changes,
        )
        if not changes:
            return finding.with_detail("No format, and no number of these cards, cures it.")
        return finding.with_change("use {cures:or}")
    room, clients = plan.room, min(plan.settings.concurrency or 0, plan.settings.slots)
    if clients <= room.requests:
        return None
    changes = [*cures(plan, clients), f"concurrency={room.requests}"]
    finding = Finding("The KV cache", "queueing").with_detail(
        "{subject} holds only {held:request} of {clients}, so the others queue. It has "
        "{room_bytes} on each card, and lacks {shortfall_bytes}.",
        held=room.requests,
        clients=clients,
        room_bytes=room.room_bytes,
        shortfall_bytes=clients * room.request_bytes - room.room_bytes,
    )
    return finding.with_change("to end the queue, use {cures:or}", cures=changes)


def queue(plan: ServingPlan) -> Finding | None:
    """Requests that wait for another reason than memory."""
    if not (outcome := plan.outcome):
        return None
    settings = plan.settings
    if outcome.ttft_s is None:
        rate = settings.request_rate or 0
        return Finding("The server", "unstable").with_detail(
            "{subject} sustains {capacity_per_s} requests/s, so at {rate_per_s} its queue only "
            "grows and TTFT has no mean. That rate takes {replicas:server} like it.",
            capacity_per_s=outcome.requests_per_s,
            rate_per_s=rate,
            replicas=int(rate / outcome.requests_per_s) + 1,
        )
    if not settings.concurrency or outcome.running >= min(settings.concurrency, plan.room.requests):
        return None
    if outcome.running == settings.slots:
        detail = "Only {slots:slot} may run, so the other clients queue."
        return Finding("Slots", "slots").with_detail(detail, slots=settings.slots)
    if outcome.running < plan.server().most_running:  # the rate is the lighter load
        return None
    return Finding("Prefill", "prefill").with_detail(
        "Prompts fill every step of {tokens:token} once {running:request} run, so the other "
        "clients queue.",
        tokens=settings.step_tokens,
        running=round(outcome.running),
    )


def tpot_parts_s(plan: ServingPlan) -> dict[str, float]:
    outcome = plan.outcome
    assert outcome is not None, "only a plan that fits has times"
    parts_s = plan.times.decode_parts_s(outcome.batch, plan.server().context)
    return parts_s | {STALLS: outcome.tpot_s - outcome.decode_s}


def time(plan: ServingPlan) -> Finding | None:
    if not (outcome := plan.outcome) or plan.settings.output_tokens == 1:
        return None
    parts_s = tpot_parts_s(plan)
    stalls_s = parts_s.pop(STALLS)
    largest = max(parts_s, key=parts_s.__getitem__)
    finding = Finding("TPOT", "time").with_detail(
        "A decode step of {batch:sequence} takes {decode_s}, and its largest part is {part}, at "
        "{part_share}.",
        batch=math.ceil(outcome.batch),
        decode_s=outcome.decode_s,
        part=f"the {largest}" if largest in ("link", "host", "experts") else largest,
        part_share=parts_s[largest] / outcome.decode_s,
    )
    if stalls_s > 0.005 * outcome.tpot_s:
        detail = "Prefilling other requests' prompts adds {stalls_s} to each token."
        finding = finding.with_detail(detail, stalls_s=stalls_s)
    if outcome.ttft_s and outcome.steady_ttft_s and outcome.ttft_s > 1.1 * outcome.steady_ttft_s:
        return finding.with_detail(
            "The mean TTFT includes the start, when all clients send at once; later requests wait "
            "{steady_s}.",
            steady_s=outcome.steady_ttft_s,
        )
    return finding


def ranges(plan: ServingPlan, *, each: bool = False) -> Finding:
    """As ratios if it stands for `each` of several plans."""
    spread, figures = plan.spread, plan.figures()
    finding = Finding("The prediction", "range", figures=figures | {"basis": plan.basis})
    detail = "TTFT should lie from {ttft_low_s} to {ttft_high_s}, "
    detail += "and TPOT from {tpot_low_s} to {tpot_high_s}"
    if each or not (figures["ttft_s"] and figures["tpot_s"]):
        detail = (
            "TTFT should be within {ttft_ratio} of the prediction, and TPOT within {tpot_ratio}"
        )
    return finding.with_detail(
        f"Nine times in ten, {detail}. {{subject}} rests on {{basis}}.",
        ttft_ratio=spread.ttft,
        tpot_ratio=spread.tpot,
    )


def caveats(plan: ServingPlan) -> list[str]:
    """What stands in for what was asked. They may quote a user's text."""
    deployment, loaded, tokens = plan.deployment, plan.loaded, plan.one_request.context
    name = deployment.card.device.name
    notes = [f"{name} {clause}." for clause in deployment.precision.substitutions]
    notes += filter(None, [loaded.stand_in])
    if loaded.packed_bytes is None:
        notes.append(f"The checkpoint's format is not known, so {deployment.weights} stands in.")
    if loaded.max_context and tokens > loaded.max_context:
        notes.append(f"{tokens:,} tokens are beyond the model's {loaded.max_context:,} positions.")
    if deployment.ranks > SERVER_CARDS:
        notes.append(f"One link is taken to join all {deployment.ranks} cards, in one server.")
    return notes


def record(plan: ServingPlan) -> dict[str, Any]:
    """A row of `perfcore infer`."""
    full, waiting = memory(plan), queue(plan)
    notes = [*caveats(plan), *(each.text for each in (full, waiting) if each)]
    return {
        "params": plan.params,
        **plan.figures(),
        "changes": full.figures["cures"] if full else [],
        "basis": plan.basis,
        "notes": notes,
    }
