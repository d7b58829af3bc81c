"""What one card holds while it serves, and the largest batch and context that leave room."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from perfcore.llm.blocks import Experts
from perfcore.llm.inference.precision import HALF_BYTES
from perfcore.llm.inference.steps import Block, Kernels
from perfcore.llm.model import embedding_parameters, vector_parameters
from perfcore.llm.model_memory import RUNTIME_BYTES, Cache, cache_of

CHUNK_TOKENS = 8192  # longer prompts are fed in pieces, which bounds the activations
_LOGIT_BYTES = 4


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    cache_bytes: int
    state_bytes: int
    activation_bytes: int
    runtime_bytes: int = RUNTIME_BYTES

    @property
    def total_bytes(self) -> int:
        held_bytes = self.weight_bytes + self.cache_bytes + self.state_bytes
        return held_bytes + self.activation_bytes + self.runtime_bytes


def _live_elements(block: Block) -> int:
    """Per token. A block's temporaries are taken to live until it ends."""
    outputs = sum(matrix.outputs * matrix.used for matrix in block.matrices)
    if isinstance(block, Experts):
        return outputs + block.expert.hidden * block.per_token
    return outputs + block.matrices[-1].inputs


@dataclass(frozen=True)
class Memory:
    kernels: Kernels
    vocabulary: int  # the whole model's, since logits are gathered
    capacity_bytes: int

    @cached_property
    def cache(self) -> Cache:
        return cache_of(self.kernels.model)

    @cached_property
    def weight_bytes(self) -> int:
        """Every expert, with scales. Tables, the logits' matrix and norms stay in 16 bits."""
        model, precision = self.kernels.model, self.kernels.precision
        layer_bytes = sum(
            layers * matrix.stored * precision.matrix_bytes(matrix)
            for block, layers in self.kernels.blocks.items()
            for matrix in block.matrices
        )
        head = 0 if model.tied else model.head.parameters_each
        plain = embedding_parameters(model) + vector_parameters(model) + head
        return layer_bytes + plain * HALF_BYTES

    @cached_property
    def _activation_bytes_per_token(self) -> int:
        widest = max(map(_live_elements, self.kernels.blocks))
        return (2 * self.kernels.model.width + widest) * HALF_BYTES

    def activation_bytes(self, tokens: int, batch: int) -> int:
        return tokens * self._activation_bytes_per_token + batch * self.vocabulary * _LOGIT_BYTES

    def footprint(self, batch: int, context: int) -> Footprint:
        fed = max(batch, min(batch * context, CHUNK_TOKENS))
        return Footprint(
            self.weight_bytes,
            self.cache.kv_bytes(context, batch, self.kernels.precision.cache),
            batch * self.cache.state_bytes,
            self.activation_bytes(fed, batch),
        )

    def fits(self, batch: int, context: int) -> bool:
        return self.footprint(batch, context).total_bytes <= self.capacity_bytes

    def cache_room_bytes(self, batch: int, context: int) -> int:
        """What is left for cache and state beside the activations of such a batch."""
        held = self.footprint(batch, context)
        return max(0, self.capacity_bytes - held.total_bytes + held.cache_bytes + held.state_bytes)

    def largest_batch(self, context: int) -> int:
        each = self.footprint(1, context)
        ceiling = self.capacity_bytes // max(1, each.cache_bytes + each.state_bytes)
        return bisect_right(range(1, ceiling + 1), False, key=lambda n: not self.fits(n, context))

    def largest_context(self, batch: int, limit: int) -> int:
        return bisect_right(range(1, limit + 1), False, key=lambda n: not self.fits(batch, n))
