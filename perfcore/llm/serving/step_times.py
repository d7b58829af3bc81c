"""The time of an engine's step, in which decoding sequences share a pass with a chunk of prompts.

The cost model prices the kernels at a few sizes, and these are interpolated, so that a search or a
simulation can ask for many thousands of steps.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple, Protocol

from perfcore.costmodel.kernels import DecodeAttention, Gemm, KernelCall
from perfcore.llm.blocks import Experts, LatentAttention
from perfcore.llm.inference.deployment import Deployment
from perfcore.llm.inference.forward import ForwardPass, decode
from perfcore.llm.serving.overheads import SCHEDULERS, Overheads, fitted

_KNOT_BITS = 3  # four knots to each doubling, and every whole number up to 8


class StepTimes(Protocol):
    mixes: bool  # whether a step that prefills also decodes
    intake_s: float  # what requests that arrive together take in turn

    def step_s(self, batch: float, context: float, chunk: float = 0, prompt: float = 1) -> float:
        """`batch` sequences of mean `context` decode, beside `chunk` tokens of such prompts."""

    def delay_s(self, batch: float, context: float) -> float:
        """What a first token takes outside the queue and its own steps."""


class _Work(NamedTuple):
    """Kernels' times, by what an engine does to them."""

    latency_s: float
    conversion_s: float
    expert_math_s: float  # the experts' arithmetic alone
    cache_floor_s: float  # decode attention's bytes or arithmetic alone
    nccl_s: float
    pointwise_s: float = 0
    gemm_s: float = 0
    experts_s: float = 0
    cache_s: float = 0  # attention in decoding
    prompt_s: float = 0  # attention in prefill, and recurrences


def _between_knots(exact: Callable[[int], float], at: float) -> float:
    whole = int(at)
    gap = (1 << whole.bit_length() >> _KNOT_BITS) or 1
    below = whole - whole % gap
    low = exact(below)
    return low if at == below else low + (exact(below + gap) - low) * (at - below) / gap


def _kind(call: KernelCall) -> str:
    if isinstance(call.kernel, Gemm):
        return "experts_s" if call.name.startswith("expert") else "gemm_s"
    if isinstance(call.kernel, DecodeAttention):
        return "cache_s"
    if call.name.startswith("to fp"):
        return "conversion_s"
    return "prompt_s" if call.flops else "pointwise_s"


def _work(deployment: Deployment, calls: Iterable[KernelCall], nccl_s: float) -> _Work:
    kinds: dict[str, list[KernelCall]] = {}
    for call in calls:
        kinds.setdefault(_kind(call), []).append(call)
    priced = {kind: deployment.predict(*own) for kind, own in kinds.items()}
    converting_s = priced.pop("conversion_s").time_s if "conversion_s" in priced else 0
    rates, bytes_per_s = deployment.card.flops_per_s, deployment.card.read_bytes_per_s
    return _Work(
        sum(each.launch_s for each in priced.values()),
        converting_s,
        sum(call.count * call.flops / rates[call.unit] for call in kinds.get("experts_s", ())),
        sum(
            call.count * max(call.traffic_bytes / bytes_per_s, call.flops / rates[call.unit])
            for call in kinds.get("cache_s", ())
        ),
        nccl_s,
        **{kind: each.memory_s + each.compute_s for kind, each in priced.items()},
    )


class _Priced:
    """A deployment's kernels at whole sizes. They are the same under every engine."""

    def __init__(self, deployment: Deployment) -> None:
        kernels, link_s, experts = deployment.kernels, deployment.link.time_s, deployment.experts

        @cache
        def tokens(count: int) -> _Work:
            nccl_s = link_s(deployment.reductions(count))
            return _work(deployment, kernels.token_steps(count), nccl_s)

        @cache
        def sequences(forward: ForwardPass) -> _Work:
            nccl_s = link_s(deployment.gathering(forward.scored_tokens))
            return _work(deployment, kernels.sequence_steps(forward), nccl_s)

        self.tokens, self.sequences = tokens, sequences
        self.launches = sum(call.count for call in kernels.steps(decode(1, 1)))
        self.latent_layers = sum(isinstance(a, LatentAttention) for a in kernels.model.attentions)
        self.widened = bool(experts and deployment.precision.widens(experts.matrices[1]))
        self.reductions = 1 + kernels.blocks.total()


_priced = lru_cache(maxsize=64)(_Priced)


def reached_share(experts: Experts, tokens: float, skew: float) -> float:
    """The experts that the tokens reach, over those that even routing would.

    Where popularity has a gamma distribution, an expert that would get n picks under even routing
    gets none with the probability (1 + skew · n)^(−1 / skew).
    """
    picks = experts.per_token / experts.count
    missed = (1 - picks) * (1 + skew * picks * (tokens - 1)) ** (-1 / skew)
    return float((1 - missed) / (1 - (1 - picks) ** tokens))


class PredictedTimes:
    """`reused_tokens` at the start of each prompt are already in the cache."""

    def __init__(
        self,
        deployment: Deployment,
        engine: str = "vllm",
        overheads: Overheads | None = None,
        reused_tokens: int = 0,
    ) -> None:
        self.deployment, self.overheads = deployment, overheads or fitted().engines[engine]
        self.mixes, self.intake_s = SCHEDULERS[engine].mixes, self.overheads.intake_s
        self._priced = priced = _priced(deployment)

        @cache
        def prompt_s(tokens: int) -> float:
            whole = ForwardPass(1, tokens, reused_tokens + tokens, decoding=False)
            return sum(self._parts_s(priced.sequences(whole)).values())

        @cache
        def decoding_s(batch: int, context: int) -> float:
            return sum(self._parts_s(priced.sequences(decode(batch, context))).values())

        @cache
        def by_context(batch: float) -> Callable[[int], float]:
            """A whole step that only decodes, which a simulation asks for most."""
            size, own = max(batch, 1), self.overheads
            rest_s = _between_knots(self._tokens_s, size) + own.step_s + batch * own.sequence_s
            return cache(lambda at: rest_s + _between_knots(lambda n: decoding_s(n, at), size))

        self._tokens_s = cache(lambda count: sum(self._token_parts_s(count).values()))
        self._prompt_s, self._by_context = prompt_s, by_context

    def _parts_s(self, work: _Work, tokens: int = 0) -> dict[str, float]:
        own, experts, experts_s = self.overheads, self.deployment.experts, work.experts_s
        if experts and tokens:
            experts_s *= reached_share(experts, tokens, own.routing_skew)
        experts_s += work.expert_math_s * own.expert_math_ratio
        cache_s = work.cache_floor_s + (work.cache_s - work.cache_floor_s) * own.attention_ratio
        fused_s = work.latency_s * own.latency_ratio + work.conversion_s * own.conversion_ratio
        return {
            "GEMMs": work.gemm_s * own.gemm_ratio,
            "experts": experts_s * own.widened_ratio**self._priced.widened,
            "attention": cache_s + work.prompt_s,
            "small kernels": fused_s + work.pointwise_s,
            "link": work.nccl_s * own.nccl_ratio,
        }

    def _token_parts_s(self, tokens: int) -> dict[str, float]:
        """Over NVLink an engine reduces a small tensor itself, by reading every other card's."""
        deployment, own, ranks = self.deployment, self.overheads, self.deployment.ranks
        parts_s = self._parts_s(self._priced.tokens(tokens), tokens)
        if deployment.has_nvlink and ranks > 1 and deployment.link.own_hop_s is None:
            read_bytes = (ranks - 1) * tokens * deployment.token_bytes
            sending_s = read_bytes / deployment.link.bus_bytes_per_s("all_reduce", ranks)
            own_s = own.all_reduce_s + sending_s * own.all_reduce_ratio
            parts_s["link"] = min(parts_s["link"], self._priced.reductions * own_s)
        return parts_s

    def step_s(self, batch: float, context: float, chunk: float = 0, prompt: float = 1) -> float:
        """A step that prefills is not one CUDA graph, so it can wait for the host's launches."""
        if not chunk:
            return _between_knots(self._by_context(batch), context)
        own, tokens_s = self.overheads, self._tokens_s
        host_s = own.step_s + batch * own.sequence_s
        gpu_s = _between_knots(tokens_s, max(batch + chunk, 1))
        gpu_s += chunk / prompt * _between_knots(self._prompt_s, prompt)
        if batch:  # its attention and logits
            gpu_s += self.step_s(batch, context) - host_s - _between_knots(tokens_s, max(batch, 1))
        return max(gpu_s, self._priced.launches * own.eager_launch_s) + host_s

    def delay_s(self, batch: float, context: float) -> float:
        """The host's part, and the step that is already scheduled when the request arrives."""
        own = self.overheads
        host_s = own.request_s + self._priced.latent_layers * own.latent_layer_s
        return host_s + self.step_s(max(batch, 1), context)

    def decode_parts_s(self, batch: float, context: float) -> dict[str, float]:
        """A step without a prompt, by what takes the time."""
        whole = max(1, round(batch))
        own_s = self._parts_s(self._priced.sequences(decode(whole, round(context))))
        parts_s = {name: s + own_s[name] for name, s in self._token_parts_s(whole).items()}
        parts_s["host"] = self.overheads.step_s + batch * self.overheads.sequence_s
        scale = self.step_s(batch, context) / sum(parts_s.values())  # it lies between knots
        return {name: time_s * scale for name, time_s in parts_s.items() if time_s}


class RooflineTimes:
    """A step's least time by the datasheet: its weights or its arithmetic, and then its cache."""

    intake_s = 0.0

    def __init__(self, deployment: Deployment, engine: str) -> None:
        kernels, precision = deployment.kernels, deployment.precision
        top = deployment.card.sheet or deployment.card.ceilings
        assert top is not None, "a card that has predictions has one or the other"
        self._deployment, self._bytes_per_s = deployment, top.bandwidth_bytes_per_s
        self.mixes, self._skew = SCHEDULERS[engine].mixes, fitted().engines[engine].routing_skew
        self._token_s = self._expert_bytes = 0.0
        self._dense_bytes = precision.matrix_bytes(kernels.model.head)
        for block, layers in kernels.blocks.items():
            for matrix in block.matrices:
                held = layers * kernels.copies_held(matrix)
                flops = held / matrix.stored * matrix.flops_per_token
                self._token_s += flops / top.peak_flops_per_s[precision.unit(matrix)]
                if matrix.stored > 1:
                    self._expert_bytes += held * precision.matrix_bytes(matrix)
                else:
                    self._dense_bytes += held * precision.matrix_bytes(matrix)
        held_bytes = deployment.memory.cache.total_bytes
        self._cache_bytes = cache(lambda context: held_bytes(round(context), 1, deployment.cache))

    def step_s(self, batch: float, context: float, chunk: float = 0, prompt: float = 1) -> float:
        tokens, weight_bytes = max(batch + chunk, 1), float(self._dense_bytes)
        if experts := self._deployment.experts:
            even_share = 1 - (1 - experts.per_token / experts.count) ** tokens
            reached = even_share * reached_share(experts, tokens, self._skew)
            weight_bytes += self._expert_bytes * reached
        linear_s = max(weight_bytes / self._bytes_per_s, tokens * self._token_s)
        return linear_s + batch * self._cache_bytes(context) / self._bytes_per_s

    def delay_s(self, batch: float, context: float) -> float:
        return 0
