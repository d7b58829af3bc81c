"""What one card holds while it serves, and the largest batch and context that leave room."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from perfcore.costmodel.counts.attention_workspace import flash_forward_bytes
from perfcore.costmodel.kernels import Cost
from perfcore.hardware.device import RUNTIME_BYTES
from perfcore.llm.blocks import Experts, GroupedAttention
from perfcore.llm.inference.forward import ForwardPass
from perfcore.llm.inference.steps import Block, Kernels
from perfcore.llm.model import embedding_parameters, vector_parameters
from perfcore.llm.model_memory import Cache, cache_of

CHUNK_TOKENS = 8192  # longer prompts are prefilled in chunks, which bounds the activations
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


@dataclass(frozen=True)
class Memory:
    capacity_bytes: int
    weight_bytes: int
    cache: Cache
    cache_dtype: str
    # Of so many tokens from so many sequences. They are unknown for a family without layers.
    activation_bytes: Callable[[int, int], int] = lambda tokens, batch: 0

    def footprint(self, batch: int, context: int) -> Footprint:
        return Footprint(
            self.weight_bytes,
            self.cache.kv_bytes(context, batch, self.cache_dtype),
            batch * self.cache.state_bytes,
            self.activation_bytes(max(batch, min(batch * context, CHUNK_TOKENS)), batch),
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


def weight_bytes(kernels: Kernels) -> int:
    """Every expert, with scales. Tables and norms are not quantized."""
    model, precision = kernels.model, kernels.precision
    layer_bytes = sum(
        layers * kernels.copies_held(matrix) * precision.matrix_bytes(matrix)
        for block, layers in kernels.blocks.items()
        for matrix in block.matrices
    )
    head_bytes = 0 if model.tied else precision.matrix_bytes(model.head)
    plain = embedding_parameters(model) + vector_parameters(model)
    return layer_bytes + head_bytes + plain * precision.element_bytes


def _live_elements(block: Block) -> int:
    """Per token. An engine's temporaries are taken to live until their block ends."""
    outputs = sum(matrix.outputs * matrix.used for matrix in block.matrices)
    if isinstance(block, Experts):
        return outputs + block.expert.hidden * block.per_token
    return outputs + block.matrices[-1].inputs


def memory_of(kernels: Kernels, vocabulary: int, capacity_bytes: int) -> Memory:
    """`vocabulary` is the whole model's, since logits are gathered from every card."""
    model, precision = kernels.model, kernels.precision
    elements = 2 * model.width + max(map(_live_elements, kernels.blocks))

    def activation_bytes(tokens: int, batch: int) -> int:
        return tokens * elements * precision.element_bytes + batch * vocabulary * _LOGIT_BYTES

    held = (weight_bytes(kernels), cache_of(model), precision.cache)
    return Memory(capacity_bytes, *held, activation_bytes)


def _torch_peak_bytes(kernels: Kernels, block: Block, forward: ForwardPass) -> int:
    """The residual stream, and the input and output of the kernel between a block's GEMMs."""
    elements = block.width + block.matrices[0].outputs + block.matrices[-1].inputs
    peak_bytes = forward.tokens * elements * kernels.precision.element_bytes
    if isinstance(block, GroupedAttention) and forward.decoding and kernels.has_flash:
        programs, group = forward.batch * block.kv_heads, block.heads // block.kv_heads
        sizes = (programs, group, forward.context, block.head_dim)
        return peak_bytes + flash_forward_bytes(*sizes, kernels.sm_count)
    return peak_bytes


def pass_bytes(kernels: Kernels, forward: ForwardPass) -> tuple[int, int]:
    """What one unchunked pass on one card holds before it starts, and the most that it adds."""
    memory = memory_of(kernels, kernels.model.vocabulary, 0)
    cache_bytes = memory.cache.total_bytes(forward.context, forward.batch, memory.cache_dtype)
    if kernels.backend == "torch":
        peak_bytes = max(_torch_peak_bytes(kernels, block, forward) for block in kernels.blocks)
        return memory.weight_bytes + cache_bytes * forward.decoding, peak_bytes
    return memory.weight_bytes + cache_bytes, memory.activation_bytes(forward.tokens, forward.batch)


def pass_cost(kernels: Kernels, forward: ForwardPass) -> Cost:
    steps = kernels.steps(forward)
    flops = sum(step.flops * step.count for step in steps)
    return Cost(flops, kernels.precision.dtype, steps, *pass_bytes(kernels, forward))
