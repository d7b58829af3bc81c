"""One pass of the Llama-style decoder: whole prompts, or one token against a full cache."""

import torch

from perfcore.experiments.generate import GENERATE, feed_of
from perfcore.experiments.linear import BITS
from perfcore.experiments.spec import Case
from perfcore.experiments.whole_model import running_model
from perfcore.workloads.base import Call, Comparison, Tensors, Workload
from perfcore.workloads.llama import Llama, random_llama
from perfcore.workloads.whole_model import refuse_what_cannot_fit


class Generate(Workload):
    """A decode step reads a cache of random values, which takes as long as a prefilled one."""

    tolerance_factor = 5.0

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        refuse_what_cannot_fit(GENERATE, case)
        self._model, self._feed = running_model(case.params), feed_of(case.params)
        self._decoders: dict[torch.Tensor, Llama] = {}  # by the tokens of their set of inputs

    def inputs(self) -> Tensors:
        """Tokens, the cache, each sequence's length, and the weights."""
        feed, bits = self._feed, BITS.get(self.params["weights"])
        decoder = random_llama(self._model, feed.context, self.dtype, self.device, bits)
        tokens = torch.randint(self._model.vocabulary, (feed.batch, feed.fed), device=self.device)
        lengths = torch.full((feed.batch,), feed.context, device=self.device)
        self._decoders[tokens] = decoder
        return tokens, decoder.new_cache(feed.batch).normal_(), lengths, *decoder.matrices()

    def bind(self, inputs: Tensors) -> Call:
        decoder = self._decoders[inputs[0]]

        def step() -> Tensors:
            logits = decoder.logits(*inputs[:3])
            return logits, logits.argmax(-1)

        return step

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """The last sequence's last token, after what the cache now holds of the others."""
        tokens, cache = inputs[:2]
        expected = self._decoders[tokens].reference_logits(tokens[-1, -1], cache[:, :, -1, :, :-1])
        return [Comparison(output[0][-1], expected, 1.0)]
