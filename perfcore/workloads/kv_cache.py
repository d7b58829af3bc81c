"""One decoding step at a given context, and the proof that the cache changes no token."""

from functools import lru_cache
from typing import Any

import torch

from perfcore.experiments.kv_cache import small_model
from perfcore.experiments.spec import Case
from perfcore.llm.inference.precision import Precision
from perfcore.llm.model import Model
from perfcore.workloads.base import Call, Comparison, Tensors, Workload, WrongResultError
from perfcore.workloads.decoder import Decoder, ReferenceDecoder, Weights, random_weights

_PROMPT_TOKENS = 16
_GENERATED_TOKENS = 16


@lru_cache(maxsize=64)
def _decode_both_ways(model: Model, dtype: str, device: torch.device) -> dict[str, list[int]]:
    """In fp32, where rounding is too small to flip a near tie between two tokens."""
    decoder = ReferenceDecoder(random_weights(model, Precision(dtype=dtype), device), torch.float32)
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
        self._model, self._cached = small_model(case.params), case.variant != "uncached"
        self._weights: dict[torch.Tensor, Weights] = {}  # by the tokens of their set of inputs
        # Before the inputs take memory.
        self._tokens = _decode_both_ways(self._model, self.dtype_name, self.device)

    def inputs(self) -> Tensors:
        """The new tokens, the cache (empty if uncached), then the weights."""
        batch, context = self.params["batch"], self.params["context"]
        query_len = 1 if self._cached else context
        tokens = torch.randint(self._model.vocabulary, (batch, query_len), device=self.device)
        weights = random_weights(self._model, Precision(dtype=self.dtype_name), self.device)
        self._weights[tokens] = weights
        cache = weights.new_cache(batch, context * self._cached).normal_()
        return tokens, cache, weights.embedding, *weights.matrices()

    def bind(self, inputs: Tensors) -> Call:
        tokens, cache = inputs[:2]
        decoder = Decoder(self._weights[tokens])

        def step() -> Tensors:
            logits = decoder.logits(tokens, cache if self._cached else None)
            return logits, logits.argmax(-1)

        return step

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """The last sequence's logits."""
        tokens, cache = inputs[:2]
        reference = ReferenceDecoder(self._weights[tokens], self.reference_dtype)
        expected = reference.logits(tokens[-1:], cache[:, :, -1:] if self._cached else None)
        return [Comparison(output[0][-1:], expected, 1.0)]

    def details(self) -> dict[str, Any]:
        if self._tokens["tokens_cached"] != self._tokens["tokens_uncached"]:
            raise WrongResultError("decoding in fp32 gave other tokens with the cache than without")
        return dict(self._tokens)
