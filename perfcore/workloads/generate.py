"""One pass of the decoder: on our kernels for `generate`, and on PyTorch's for `kv_cache`."""

from functools import lru_cache
from typing import Any

import torch

from perfcore.experiments import generate, kv_cache
from perfcore.experiments.spec import Case
from perfcore.llm.inference.forward import ForwardPass
from perfcore.llm.inference.steps import Kernels
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, WrongResultError
from perfcore.workloads.decoder import (
    Decoder,
    FusedDecoder,
    OneTokenDecoder,
    ReferenceDecoder,
    random_weights,
)
from perfcore.workloads.whole_model import refuse_what_cannot_fit

_PROMPT_TOKENS = 16
_GENERATED_TOKENS = 16


class _Pass(Workload):
    """A decode step reads a cache of random values, which takes as long as a prefilled one."""

    tolerance_factor = 5.0
    _fused_decoder = FusedDecoder

    def __init__(self, case: Case, kernels: Kernels, forward: ForwardPass) -> None:
        super().__init__(case)
        self._kernels, self._forward, self._fused = kernels, forward, kernels.backend != "torch"
        self._cached = self._fused or forward.decoding
        self._decoders: dict[torch.Tensor, Decoder] = {}  # by the tokens of their set of inputs

    def inputs(self) -> Tensors:
        """The new tokens, the cache (empty if there is none), and the weights."""
        model, batch, context = self._kernels.model, self._forward.batch, self._forward.context
        tokens = torch.randint(
            model.vocabulary, (batch, self._forward.query_len), device=self.device
        )
        weights = random_weights(model, self._kernels.precision, self.device, context * self._fused)
        lengths = torch.full((batch,), context, device=self.device)
        self._decoders[tokens] = (
            self._fused_decoder(weights, lengths) if self._fused else Decoder(weights)
        )
        cache = weights.new_cache(batch, context * self._cached).normal_()
        return tokens, cache, *weights.matrices()

    def bind(self, inputs: Tensors) -> Call:
        tokens, cache = inputs[0], inputs[1] if self._cached else None
        decoder = self._decoders[tokens]

        def step() -> Tensors:
            logits = decoder.logits(tokens, cache)
            return logits, logits.argmax(-1)

        return step

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """The last sequence's last token, after what the cache now holds of the others."""
        tokens, cache = inputs[:2]
        reference = ReferenceDecoder(self._decoders[tokens].weights, self.reference_dtype)
        last = (tokens[-1:, -1:], cache[:, :, -1:]) if self._cached else (tokens[-1:], None)
        return [Comparison(output[0][-1:], reference.logits(*last), 1.0)]


class Generate(_Pass):
    def __init__(self, case: Case) -> None:
        super().__init__(case, generate.kernels_of(case), generate.forward_of(case.params))
        refuse_what_cannot_fit(generate.GENERATE, case)
        if generate.runs_matvecs(case):
            self._fused_decoder = OneTokenDecoder


@lru_cache(maxsize=64)
def _decode_both_ways(kernels: Kernels, device: torch.device) -> dict[str, list[int]]:
    """In fp32, where rounding is too small to flip a near tie between two tokens."""
    weights = random_weights(kernels.model, kernels.precision, device)
    decoder = ReferenceDecoder(weights, torch.float32)
    prompt = torch.arange(_PROMPT_TOKENS, device=device)[None]
    return {
        name: decoder.generate(prompt, _GENERATED_TOKENS, cached=cached)[0].tolist()
        for name, cached in (("tokens_cached", True), ("tokens_uncached", False))
    }


class KvCache(_Pass):
    """With the proof that the cache changes no token."""

    def __init__(self, case: Case) -> None:
        super().__init__(case, kv_cache.kernels_of(case.params), kv_cache.forward_of(case))
        self._tokens = _decode_both_ways(self._kernels, self.device)  # before inputs take memory

    def details(self) -> dict[str, Any]:
        if self._tokens["tokens_cached"] != self._tokens["tokens_uncached"]:
            raise WrongResultError("decoding in fp32 gave other tokens with the cache than without")
        return dict(self._tokens)
