"""One decoding step at a given context, and the proof that the cache changes no token."""

from functools import lru_cache
from typing import Any

import torch

from perfcore.experiments.kv_cache import decoder_shape
from perfcore.experiments.spec import Case
from perfcore.llm.decoder import VOCABULARY, DecoderShape
from perfcore.workloads.attention import attend_rows
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, WrongResultError
from perfcore.workloads.decoder import Decoder, random_weights

_PROMPT_TOKENS = 16
_GENERATED_TOKENS = 16
_REFERENCE_SCORES = 2**26


def _reference_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> torch.Tensor:
    chunk = max(1, _REFERENCE_SCORES // (k.shape[1] * k.shape[2]))
    chunks = torch.arange(q.shape[2], device=q.device).split(chunk)
    return torch.cat([attend_rows(q[:, :, r], k, v, r if causal else None) for r in chunks], dim=2)


@lru_cache(maxsize=64)
def _decode_both_ways(shape: DecoderShape, device: torch.device) -> dict[str, list[int]]:
    """In fp32, where rounding is too small to flip a near tie between two tokens."""
    weights = random_weights(shape, device)
    decoder = Decoder(shape, weights, torch.float32)
    prompt = torch.arange(_PROMPT_TOKENS, device=device)[None]
    return {
        name: decoder.generate(prompt, _GENERATED_TOKENS, cached=cached)[0].tolist()
        for name, cached in (("tokens_cached", True), ("tokens_uncached", False))
    }


class Decode(Workload):
    """The timed step reads a cache of random values, which takes as long as a prefilled one."""

    tolerance_factor = 5.0

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self._shape = decoder_shape(case.params)
        self._cached = case.variant != "uncached"
        self._tokens = _decode_both_ways(self._shape, self.device)  # before the inputs take memory

    def inputs(self) -> Tensors:
        """The tokens to feed, the cache (empty if uncached), then the weights."""
        batch, context = self.params["batch"], self.params["context"]
        weights = random_weights(self._shape, self.device)
        size = Decoder(self._shape, weights, self.dtype).cache_size(batch, context * self._cached)
        fed = 1 if self._cached else context
        tokens = torch.randint(VOCABULARY, (batch, fed), device=self.device)
        return tokens, self.random(*size), *weights

    def _logits(self, decoder: Decoder, tokens: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        if self._cached:
            return decoder.logits(tokens, cache, start=self.params["context"] - 1)
        return decoder.logits(tokens)

    def bind(self, inputs: Tensors) -> Call:
        decoder = Decoder(self._shape, inputs[2:], self.dtype)

        def step() -> Tensors:
            logits = self._logits(decoder, inputs[0], inputs[1])
            return logits, logits.argmax(-1)

        return step

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """The last sequence's logits."""
        reference = Decoder(self._shape, inputs[2:], self.reference_dtype, _reference_attention)
        expected = self._logits(reference, inputs[0][-1:], inputs[1][:, :, -1:])
        return [Comparison(output[0][-1:], expected, 1.0)]

    def details(self) -> dict[str, Any]:
        if self._tokens["tokens_cached"] != self._tokens["tokens_uncached"]:
            raise WrongResultError("decoding in fp32 gave other tokens with the cache than without")
        return dict(self._tokens)
