"""NCCL's and gloo's collectives, beside their latency and bandwidth."""

from dataclasses import replace
from typing import Any

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.collectives import COLLECTIVES, Collective
from perfcore.costmodel.counts.matmul import round_up
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.costmodel.predict import Prediction
from perfcore.costmodel.terms import Term
from perfcore.costmodel.timing.collectives import Link, usual_link
from perfcore.errors import InputError
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import bandwidth_reading
from perfcore.experiments.results import Results, effect
from perfcore.experiments.spec import Case, Experiment, Param, Takeaway, Variant
from perfcore.experiments.sweeps import doublings
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.results.types import Params

ELEMENT_BYTES = 4
_MOST_CPU_RANKS = 8  # each imports torch
# Assumed until they are probed: a 400 Gb/s network, and gloo over loopback.
_NETWORK_BYTES_PER_S, _GLOO_BYTES_PER_S, _GLOO_HOP_S = 50e9, 1e9, 100e-6


def tensor_bytes(params: Params) -> int:
    """Rounded up, so that every rank's chunk has the same whole number of elements."""
    return round_up(params["size_bytes"], ELEMENT_BYTES * params["ranks"])


def _exchange(case: Case) -> Collective:
    return Collective(case.variant, tensor_bytes(case.params), case.params["ranks"])


def link_of(case: Case, card: Card) -> Link:
    link = usual_link(card.sheet)
    if case.params["machines"] == 1:
        return link
    slowest = min(_NETWORK_BYTES_PER_S, link.bus_bytes_per_s(case.variant, case.params["ranks"]))
    return replace(link, basis="datasheet", own_bytes_per_s=slowest)


def _cost(case: Case) -> Cost:
    whole_bytes, ranks = tensor_bytes(case.params), case.params["ranks"]
    held_bytes = 3 * whole_bytes * (1 if case.device.is_gpu else ranks // case.params["machines"])
    return Cost(0, "fp32", (KernelCall(case.variant, 0, whole_bytes),), held_bytes, 0)


def _terms(case: Case, card: Card) -> list[Term]:
    on_gpu, sent = case.device.is_gpu, _exchange(case)
    small, large = {"size_bytes": 768}, {"size_bytes": 3 * 2 ** (26 if on_gpu else 21)}
    call_s = 3 * card.eager_launch_s
    if not sent.hops:  # an all-reduce then has nothing to do, and the others copy
        call = Term("the call's latency", "launch", 1, "call", call_s, small)
        if case.variant == "all_reduce":
            return [call]
        # A GPU copies while Python makes the next call.
        byte_s = 2 / card.read_bytes_per_s
        hidden_bytes = min(call_s / byte_s, 2**26) if on_gpu else 0
        copied_bytes = max(tensor_bytes(case.params) - hidden_bytes, 0)
        name = "copying after the call" if on_gpu else "a local copy"
        return [call, Term(name, "memory", copied_bytes, "byte", byte_s, large)]
    latency_s, rate = sent.hops * _GLOO_HOP_S + call_s, _GLOO_BYTES_PER_S
    fitted: dict[str, Any] = {}
    if on_gpu:
        link = link_of(case, card)
        rate, kernel_s = link.bus_bytes_per_s(sent.name, sent.ranks), link.timing(sent).time_s
        # Python makes the next call while NCCL's kernel runs, so the slower of the two decides.
        latency_s = max(call_s, kernel_s) - sent.sent_bytes / rate
        if kernel_s > call_s:
            origin = link.basis.replace("datasheet", "assumed")
            fitted = {"spread": link.spread(sent.ranks), "origin": origin}
    return [
        # One probe cannot tell the call from the hops, so each hop carries its share of the call.
        Term("latency", "launch", sent.hops, "hop", latency_s / sent.hops, small, **fitted),
        Term("the link's bandwidth", "memory", sent.sent_bytes, "byte", 1 / rate, large, **fitted),
    ]


def _kernel_time(row: Result) -> Prediction | None:
    """As nccl-tests times it. A bandwidth that was measured here takes the place of the fit's."""
    case, card, sent = row.case, row.card, _exchange(row.case)
    if not (case.device.is_gpu and row.priced):
        return None
    link = link_of(case, card)
    if sent.hops:
        if (sending := row.priced[-1]).is_probed and sending.each_s:
            link = replace(link, own_bytes_per_s=1 / sending.each_s)
        _, latency_s, moving_s = link.timing(sent)
    elif case.variant == "all_reduce":
        latency_s = moving_s = 0
    else:
        latency_s, moving_s = card.launch_s, sent.tensor_bytes * row.priced[-1].each_s
    time_s, spread = latency_s + moving_s, link.spread(sent.ranks)
    return Prediction(latency_s, moving_s, 0, time_s / spread, time_s * spread)


def _usual_ranks(device: Device) -> int:
    """Every GPU of this machine. A card that is only predicted is taken to be one of eight."""
    if not device.is_gpu:
        return 2
    return len(local.gpus()) if device in local.gpus() else 1 if device.uuid else 8


def _validate(params: Params) -> None:
    if params["ranks"] % params["machines"]:
        raise InputError(f"machines ({params['machines']}) must divide ranks ({params['ranks']})")


def _cannot_run(case: Case) -> str | None:
    ranks, device = case.params["ranks"], case.device
    if local.under_torchrun():
        return None
    if case.params["machines"] > 1:
        return "several machines need `torchrun ... -m perfcore run collectives`"
    if not device.is_gpu:
        return f"a CPU runs {_MOST_CPU_RANKS} ranks at most" if ranks > _MOST_CPU_RANKS else None
    if ranks > len(local.gpus()):
        return f"each NCCL rank needs a GPU of its own, and this machine has {len(local.gpus())}"
    return "a ring of several GPUs starts from cuda:0" if ranks > 1 and device.index else None


def _formula(case: Case) -> list[str]:
    ranks, sent = case.params["ranks"], _exchange(case)
    laps = "2 · " if case.variant == "all_reduce" else ""
    return [
        f"hops = {laps}({ranks} − 1) = {sent.hops}, each with 1/{ranks} of "
        f"{units.size(tensor_bytes(case.params))}",
        f"bus bandwidth = what one rank sends / time = {units.size(sent.sent_bytes)} / time",
    ]


def _takeaway(results: Results) -> Takeaway:
    if not (row := results.focus.get("all_reduce") or next(iter(results.focus.values()), None)):
        return []
    ranks, costs = row.case.params["ranks"], {each.term.unit: each for each in row.priced}
    if ranks == 1:
        said = "With one rank nothing crosses a link, so these are only calls and local copies."
        change = "raise Ranks to predict a ring, or pick the CPU under Source to measure gloo's"
        return [row.case.finding("one rank", said).with_change(change)]
    origin, (speed,) = results.figures([row], _BUS)
    sent = _exchange(row.case).sent_bytes / tensor_bytes(row.case.params)
    said = (
        "{subject} reaches a bus bandwidth of {bus_bytes_per_s}. Each of the {ranks} ranks sends "
        "{sent_ratio} the tensor."
    )
    found = effect(row, "ring", origin, said, bus_bytes_per_s=speed, ranks=ranks, sent_ratio=sent)
    if not (costs["hop"].each_s and costs["byte"].each_s):
        return [found]
    small = row.case._replace(params=row.case.params | {"size_bytes": 1})
    hop_s = costs["hop"].each_s
    if not costs["hop"].is_probed:  # NCCL's latency grows with the size, as protocols change
        hop_s = _terms(small, row.card)[0].assumed_s
    even_bytes = costs["hop"].term.amount * hop_s / costs["byte"].each_s / sent
    said = "By the model, latency outweighs bandwidth below {even_bytes}."
    return [found.with_detail(said, even_bytes=even_bytes)]


_BUS = bandwidth_reading("bus", "Bus bandwidth", lambda row: _exchange(row.case).sent_bytes)
_MEANINGS = (
    "Each rank starts with one chunk, and ends with all of them",
    "Each rank starts with a whole tensor, and ends with the sum of one chunk",
    "A reduce-scatter and then an all-gather: every rank ends with the whole sum",
    "Each rank sends a different chunk of its tensor to every other, as experts exchange tokens",
)

RING = Experiment(
    name="collectives",
    summary="All-gather, reduce-scatter, all-reduce and all-to-all, through NCCL or gloo",
    params=(
        Param("size_bytes", "Tensor size", 2**26, "Of the whole tensor", 2**33, cpu_default=2**22),
        Param("ranks", "Ranks", 8, "Processes in the ring", 4096, on_device=_usual_ranks),
        Param("machines", "Machines", 1, "That the ranks are spread over", 512),
    ),
    variants=tuple(
        Variant(
            name, meaning, timing="host", setup_s=0.2, default=name != "all_to_all", offered=True
        )
        for name, meaning in zip(COLLECTIVES, _MEANINGS, strict=True)
    ),
    cost=_cost,
    formula=_formula,
    code=("measure/collectives.py",),
    validate=_validate,
    terms=_terms,
    kernel_time=_kernel_time,
    readings=(_BUS,),
    on_roofline=False,
    distributed=True,
    cannot_run=_cannot_run,
    page="Collectives",
    label="Collectives",
    question="What does it cost to share a tensor among ranks?",
    axes={"size_bytes": (doublings(2**10, 2**30, 4), doublings(2**10, 2**24, 4))},
    takeaway=_takeaway,
    stops={"ranks": (1, 2, 3, 4, 8, 16, 32, 64), "machines": (1, 2, 4, 8)},
)
