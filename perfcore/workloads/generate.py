"""One pass of the decoder on our kernels: whole prompts, or one token against a full cache."""

import torch

from perfcore.experiments.generate import GENERATE, forward_of, kernels_of
from perfcore.experiments.spec import Case
from perfcore.workloads.base import Call, Comparison, Tensors, Workload
from perfcore.workloads.decoder import FusedDecoder, ReferenceDecoder, Weights, random_weights
from perfcore.workloads.whole_model import refuse_what_cannot_fit


class Generate(Workload):
    """A decode step reads a cache of random values, which takes as long as a prefilled one."""

    tolerance_factor = 5.0

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        refuse_what_cannot_fit(GENERATE, case)
        self._weights: dict[torch.Tensor, Weights] = {}  # by the tokens of their set of inputs

    def inputs(self) -> Tensors:
        """Tokens, the cache, each sequence's length, and the weights."""
        kernels, forward = kernels_of(self.case), forward_of(self.params)
        model, batch, context = kernels.model, forward.batch, forward.context
        tokens = torch.randint(model.vocabulary, (batch, forward.query_len), device=self.device)
        lengths = torch.full((batch,), context, device=self.device)
        weights = random_weights(model, kernels.precision, self.device, context)
        self._weights[tokens] = weights
        return tokens, weights.new_cache(batch, context).normal_(), lengths, *weights.matrices()

    def bind(self, inputs: Tensors) -> Call:
        tokens, cache, lengths = inputs[:3]
        decoder = FusedDecoder(self._weights[tokens], lengths)

        def step() -> Tensors:
            logits = decoder.logits(tokens, cache)
            return logits, logits.argmax(-1)

        return step

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """The last sequence's last token, after what the cache now holds of the others."""
        tokens, cache = inputs[:2]
        reference = ReferenceDecoder(self._weights[tokens], torch.float32)
        return [Comparison(output[0][-1:], reference.logits(tokens[-1:, -1:], cache[:, :, -1:]), 1)]
