"""A model on some cards, under an engine and a load: whether it fits, and how it then answers."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property
from typing import Any

from perfcore.costmodel.card import BASES, Card
from perfcore.costmodel.timing.collectives import Link, usual_link
from perfcore.errors import InputError
from perfcore.findings import listed
from perfcore.llm.blocks import LatentAttention
from perfcore.llm.configs import load
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.sharding import possible_expert_ranks, possible_ranks
from perfcore.llm.inference.static_batch import StaticBatch
from perfcore.llm.model import Model
from perfcore.llm.serving import paging
from perfcore.llm.serving.engine import MAX_SLOTS, STEP_TOKENS
from perfcore.llm.serving.overheads import SCHEDULERS, Spread, fitted
from perfcore.llm.serving.steady_state import Outcome, SteadyState
from perfcore.llm.serving.step_times import PredictedTimes, StepTimes

# Added to the fit's range as a log ratio, by what the card's kernels rest on, and for a link, a
# weight format or a family that no serving run covers. These are guesses.
_CARD_SPREADS, _UNTIMED_SPREAD = {"sibling": 0.15, "datasheet": 0.35}, 0.2
_BLACKWELL = (10, 0)
_MOST_TIMED_RUNNING = 256
SERVER_CARDS = 8
USUAL_CLIENTS = 32


@dataclass(frozen=True)
class Settings:
    engine: str = "vllm"
    weights: str | None = None  # by default the checkpoint's own
    cache: str | None = None
    tp: int = 1
    ep: int = 1
    concurrency: int | None = None
    request_rate: float | None = None  # a second
    input_tokens: int = 1024
    output_tokens: int = 1024
    requests_per_client: float = 10
    slots: int = MAX_SLOTS
    step_tokens: int = STEP_TOKENS


def usual_cache(card: Card, weights: str) -> str:
    """The timed runs on Blackwell hold as many requests as an fp8 cache would, and Hopper's not."""
    return "fp8" if weights in ("fp8", "fp4") and card.device.capability >= _BLACKWELL else "bf16"


def layers_of(loaded: LoadedModel) -> Model:
    if loaded.model is None:
        raise InputError(
            f"the layers of {loaded.family} are not described here, so its times are unknown; "
            "`perfcore model` gives its size"
        )
    return loaded.model


def require_parallel(model: Model, tp: int, ep: int) -> None:
    if tp not in (possible := possible_ranks(model)):
        choices = listed([*map(str, possible)], "or")
        raise InputError(f"tp={tp} does not divide this model's heads; choose {choices}")
    if ep not in (possible := possible_expert_ranks(model, tp)):
        if all(matrix.stored == 1 for matrix in model.layer_matrices):
            raise InputError(f"ep={ep} deals out experts, and this model has none; choose ep=1")
        choices = listed([*map(str, possible)], "or")
        raise InputError(f"ep={ep} must divide both tp={tp} and the experts; choose {choices}")


@cache
def _preset(name: str) -> Model | None:
    return load.from_preset(name).model


@dataclass(frozen=True)
class ServingPlan:
    """`plan_for` makes one, with every default of its settings filled in."""

    loaded: LoadedModel
    deployment: Deployment
    settings: Settings

    def changed(self, **changes: Any) -> "ServingPlan":
        deployment, settings = self.deployment, replace(self.settings, **changes)
        if changes.keys() & {"weights", "cache", "tp", "ep"}:
            return plan_for(self.loaded, deployment.card, settings, deployment.link)
        return ServingPlan(self.loaded, deployment, settings)

    def split(self, tp: int) -> dict[str, int]:
        """The change to so many cards, which may take fewer groups of experts."""
        return {"tp": tp} | (
            {"ep": math.gcd(tp, self.settings.ep)} if tp % self.settings.ep else {}
        )

    @cached_property
    def one_request(self) -> StaticBatch:
        return StaticBatch(
            self.deployment, 1, self.settings.input_tokens + self.settings.output_tokens
        )

    @property
    def fits(self) -> bool:
        """The weights and one whole request do. More clients than the cache holds only queue."""
        return self.one_request.fits

    @property
    def shortfall_bytes(self) -> int:
        needed_bytes = self.one_request.footprint.total_bytes
        return max(0, needed_bytes - self.deployment.memory.capacity_bytes)

    @cached_property
    def room(self) -> paging.Room:
        settings = self.settings
        lengths = settings.input_tokens, settings.output_tokens
        return paging.room(self.deployment.memory, *lengths, SCHEDULERS[settings.engine].reserves)

    @cached_property
    def times(self) -> PredictedTimes:
        return PredictedTimes(self.deployment, self.settings.engine)

    def server(self, times: StepTimes | None = None) -> SteadyState:
        settings, slots = self.settings, min(self.settings.slots, self.room.requests)
        lengths = settings.input_tokens, settings.output_tokens
        return SteadyState(times or self.times, *lengths, slots, settings.step_tokens)

    def outcome_with(self, times: StepTimes | None = None) -> Outcome:
        """With both a rate and clients, the load is the lighter of the two."""
        server, clients, rate = (
            self.server(times),
            self.settings.concurrency,
            self.settings.request_rate,
        )
        if clients:
            closed = server.with_clients(clients, self.settings.requests_per_client)
            if not rate or rate >= closed.requests_per_s:
                return closed
        assert rate is not None, "`plan_for` gives one or the other"
        return server.at_rate(rate)

    @cached_property
    def outcome(self) -> Outcome | None:
        return self.outcome_with() if self.fits else None

    @cached_property
    def is_timed(self) -> bool:
        """Whether the fit saw this model, card, engine and format, under as heavy a load."""
        deployment, sheet = self.deployment, self.deployment.card.sheet
        here = [sheet and sheet.key, self.settings.engine, deployment.weights]
        running = self.outcome.running if self.outcome else 0
        return running <= _MOST_TIMED_RUNNING and any(
            rest == here and _preset(name) == deployment.model for name, *rest in fitted().timed
        )

    @property
    def kind(self) -> str:
        if any(isinstance(block, LatentAttention) for block in self.deployment.kernels.blocks):
            return "latent"
        return "experts" if self.deployment.experts else "dense"

    @property
    def _kernel_basis(self) -> str:
        return self.deployment.card.basis_of("aligned matmul")

    @property
    def spread(self) -> Spread:
        deployment = self.deployment
        more = [_CARD_SPREADS.get(self._kernel_basis, 0)]
        more.append(_UNTIMED_SPREAD * deployment.weights.startswith("int"))
        more.append(_UNTIMED_SPREAD * bool(self.loaded.stand_in))
        if deployment.ranks > (SERVER_CARDS if deployment.has_nvlink else 1):
            more.append(math.log(deployment.link.spread(deployment.ranks)) / 2)
        own = fitted().spreads[f"{'timed' if self.is_timed else 'untimed'} {self.kind}"]
        return Spread(*(math.exp(math.hypot(math.log(ratio), *more)) for ratio in own))

    @property
    def basis(self) -> str:
        """Completes "It rests on ..."."""
        label = SCHEDULERS[self.settings.engine].label
        runs = "this model on this card" if self.is_timed else "other models, cards or settings"
        kernels = BASES[self._kernel_basis]
        return f"{kernels} for the kernels, and on public runs of {label} with {runs}"

    @property
    def params(self) -> dict[str, Any]:
        card = self.deployment.card
        gpu = card.sheet.key if card.sheet else card.device.name
        return {"model": self.loaded.name, "gpu": gpu} | asdict(self.settings)

    def figures(self) -> dict[str, Any]:
        """The rates count output tokens. Memory is one card's. None stands for unknown."""
        outcome, memory = self.outcome, self.deployment.memory
        ttft_s = outcome and outcome.ttft_s
        tpot_s = outcome.tpot_s if outcome and self.settings.output_tokens > 1 else None
        rate = outcome and outcome.requests_per_s * self.settings.output_tokens
        spread = self.spread
        return {
            "fits": self.fits,
            "ttft_s": ttft_s,
            "tpot_s": tpot_s,
            "tokens_per_s": rate,
            "gpu_tokens_per_s": rate and rate / self.settings.tp,
            "user_tokens_per_s": tpot_s and 1 / tpot_s,
            "requests_per_s": outcome and outcome.requests_per_s,
            "ttft_low_s": ttft_s and ttft_s / spread.ttft,
            "ttft_high_s": ttft_s and ttft_s * spread.ttft,
            "tpot_low_s": tpot_s and tpot_s / spread.tpot,
            "tpot_high_s": tpot_s and tpot_s * spread.tpot,
            "steady_ttft_s": outcome and outcome.steady_ttft_s,
            "stable": outcome and outcome.ttft_s is not None,
            "running": outcome and outcome.running,
            "waiting": outcome and outcome.waiting,
            "cache_requests": self.room.requests if self.fits else 0,
            "weight_bytes": memory.weight_bytes,
            "cache_room_bytes": self.room.room_bytes,
            "shortfall_bytes": self.shortfall_bytes,
        }

    def frontier(self, times: StepTimes | None = None) -> list[tuple[int, Outcome]]:
        """At 1, 2, 4 and more clients, up to the most that can run."""
        server = self.server(times)
        most = int(server.most_running)
        counts = sorted({*(2**power for power in range(most.bit_length())), most})
        return [(n, server.with_clients(n, self.settings.requests_per_client)) for n in counts]


def plan_for(
    loaded: LoadedModel, card: Card, settings: Settings, link: Link | None = None
) -> ServingPlan:
    model, weights = layers_of(loaded), settings.weights or loaded.weights
    require_parallel(model, settings.tp, settings.ep)
    cache_dtype = settings.cache or usual_cache(card, weights)
    clients = settings.concurrency or (None if settings.request_rate else USUAL_CLIENTS)
    settings = replace(
        settings,
        weights=weights,
        cache=cache_dtype,
        concurrency=clients,
        request_rate=settings.request_rate or None,
    )
    layout = (weights, cache_dtype, settings.tp, settings.ep, loaded.checkpoint)
    return ServingPlan(
        loaded, Deployment(model, card, link or usual_link(card.sheet), *layout), settings
    )
