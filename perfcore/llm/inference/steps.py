"""One forward pass as kernels, each with its FLOPs and bytes.

The Inference page, the serving simulation and the `generate` and `kv_cache` experiments all
expand a model here. FLOPs count GEMMs, attention and recurrences only, so the other kernels have
traffic and a launch.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from perfcore.costmodel.counts.attention_workspace import flash_splits
from perfcore.costmodel.counts.decode import DecodeShape, decode_attention_cost
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.counts.quantized import conversion_call, quantized_linear_cost
from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.costmodel.kernels import (
    DecodeAttention,
    Elementwise,
    FusedAttention,
    Gemm,
    KernelCall,
)
from perfcore.dtypes import DTYPE_BYTES, DTYPES
from perfcore.kernels.splits import QUERY_BLOCK, decode_splits
from perfcore.llm.blocks import Attention, Experts, GroupedAttention, Matrix, Mlp, Recurrent
from perfcore.llm.inference.forward import ForwardPass
from perfcore.llm.inference.precision import Precision
from perfcore.llm.model import Model, copies_read

Block = Attention | Recurrent | Mlp | Experts

# Whose kernels run the model.
#   engine  A serving engine's: a norm is fused with the residual sum, and the rotary embedding with
#           the write to the cache. Integer weights are widened on chip at no cost.
#   triton  The same, but with this project's integer GEMMs, whose unpacking is priced.
#   torch   One PyTorch operator at a time, with SDPA and no rotary embedding. A prompt is not
#           written to the cache.
Backend = Literal["engine", "triton", "torch"]

_HOPPER = (9, 0)


def busiest_share(picks: float, groups: int, pool: float = math.inf) -> float:
    """The largest group's share of `picks` that fall at random, drawn from `pool` equal places.

    The largest of n normal deviates lies about 1.3 · √(ln n) − 0.5 deviations above their mean.
    """
    if groups == 1:
        return 1
    deviation = math.sqrt(max(0, 1 - picks / pool) / (picks * groups))
    return min(1, 1 / groups + (1.3 * math.sqrt(math.log(groups)) - 0.5) * deviation)


@dataclass(frozen=True)
class Kernels:
    """The kernels of a model, or of one card's part of it. Like layers are costed once."""

    model: Model
    precision: Precision
    sm_count: int = 0  # where it is known, decode attention is split to occupy them
    backend: Backend = "engine"
    capability: tuple[int, int] = _HOPPER  # decides a prompt's attention, and our int4 kernel
    expert_ranks: int = 1  # the groups of cards that the experts are dealt out to

    @cached_property
    def blocks(self) -> Counter[Block]:
        layers = self.model.layers
        return Counter(block for layer in layers for block in (layer.mixer, layer.mlp) if block)

    def steps(self, forward: ForwardPass) -> tuple[KernelCall, ...]:
        return self.token_steps(forward.tokens) + self.sequence_steps(forward)

    def token_steps(self, tokens: int) -> tuple[KernelCall, ...]:
        """What treats each token alike, so that prompts and decoding can share one pass."""
        model, stream = self.model, tokens * self.model.width
        # Of a table, only the rows looked up are read.
        embedding = self._moving("embedding", stream * (2 + bool(model.learned_positions)))
        ends = {embedding: 1} | self._norms(stream)
        return self._counted(lambda block: self._token_wise(block, tokens), ends)

    def sequence_steps(self, forward: ForwardPass) -> tuple[KernelCall, ...]:
        """Attention and recurrences, and the logits at each sequence's end."""
        model = self.model
        logits = Elementwise("row max", forward.scored_tokens * model.vocabulary, model.vocabulary)
        logit_bytes = logits.elements * self.precision.element_bytes
        ends = [*self._linear(model.head, forward.scored_tokens)]
        ends.append(KernelCall("pick the token", 0, logit_bytes, kernel=logits))
        return self._counted(lambda block: self._mixing(block, forward), dict.fromkeys(ends, 1))

    def _counted(
        self, of_block: Callable[[Block], Iterable[KernelCall]], others: dict[KernelCall, int]
    ) -> tuple[KernelCall, ...]:
        counts = Counter(others)
        for block, layers in self.blocks.items():
            for step in of_block(block):
                counts[step] += layers
        return tuple(  # `replace` would take a tenth of a search
            KernelCall(step.name, step.flops, step.traffic_bytes, step.unit, count, step.kernel)
            for step, count in counts.items()
        )

    def copies_held(self, matrix: Matrix) -> int:
        return ceil_div(matrix.stored, self.expert_ranks)

    def _reached(self, matrix: Matrix, tokens: int) -> tuple[int, float]:
        """Its rows and the copies that they reach, on the card that the others wait for."""
        rows, copies = tokens * matrix.used, copies_read(matrix, tokens)
        if matrix.stored == 1 or self.expert_ranks == 1:
            return rows, copies
        copies *= busiest_share(copies, self.expert_ranks, matrix.stored)
        return math.ceil(rows * busiest_share(rows, self.expert_ranks)), max(1, copies)

    def weight_bytes_read(self, forward: ForwardPass) -> float:
        """Of the linear layers: the logits' matrix, and only the experts that the tokens reach."""
        stored_bytes = self.precision.matrix_bytes
        return stored_bytes(self.model.head) + sum(
            layers * stored_bytes(matrix) * self._reached(matrix, forward.tokens)[1]
            for block, layers in self.blocks.items()
            for matrix in block.matrices
        )

    def attention_flops(self, forward: ForwardPass) -> int:
        return sum(
            forward.pairs(block.window) * block.flops_per_pair(decoding=forward.decoding)
            for block in self.model.attentions
        )

    @property
    def has_flash(self) -> bool:
        """SDPA's flash backend has no fp32, and the backend that does is not modelled."""
        return bool(self.sm_count) and self.precision.dtype != "fp32"

    def _streaming(self, name: str, traffic_bytes: float) -> KernelCall:
        """Its input, about half of its traffic, is what the kernel before it has just written."""
        half_bytes = round(traffic_bytes / 2)
        elements = half_bytes // self.precision.element_bytes
        return KernelCall(
            name, 0, traffic_bytes, kernel=Elementwise("copy", elements, 0, half_bytes, True)
        )

    def _moving(self, name: str, elements: float) -> KernelCall:
        return self._streaming(name, elements * self.precision.element_bytes)

    @cached_property
    def _norm_count(self) -> int:
        return 1 + sum(layer.norms for layer in self.model.layers)

    def _norms(self, stream: int) -> dict[KernelCall, int]:
        """Of a residual stream of that many elements, with the sums that precede them."""
        width, size = self.model.width, self.precision.element_bytes
        if self.backend == "torch":
            kernel = Elementwise("builtin rmsnorm", stream, width, stream * size)  # just summed
            norm = KernelCall("norm", 0, (2 * stream + width) * size, kernel=kernel)
            return {
                norm: self._norm_count,
                self._moving("residual", 3 * stream): self.blocks.total(),
            }
        kernel = Elementwise("triton rmsnorm", stream, width, 2 * stream * size, cold=True)
        fused = KernelCall("residual and norm", 0, (4 * stream + width) * size, kernel=kernel)
        return {fused: self._norm_count}

    def _token_wise(self, block: Block, tokens: int) -> Iterator[KernelCall]:
        for matrix in block.matrices:
            yield from self._linear(matrix, tokens)
        if isinstance(block, Mlp):
            yield self._activation("activation", block, tokens)
        elif isinstance(block, Experts):
            routed = ceil_div(tokens * block.per_token, self.expert_ranks)
            yield self._moving("pick experts", tokens * block.count + 2 * routed)
            yield self._activation("expert activation", block.expert, routed)
            yield self._moving("sum experts", (routed + tokens) * block.expert.width)
            if block.shared:
                yield self._activation("shared activation", block.shared, tokens)

    def _mixing(self, block: Block, forward: ForwardPass) -> Iterator[KernelCall]:
        if isinstance(block, Recurrent):
            yield from self._recurrence(block, forward)
        elif isinstance(block, Attention):
            yield from self._attention(block, forward)

    def _activation(self, name: str, mlp: Mlp, rows: int) -> KernelCall:
        return self._moving(name, rows * mlp.hidden * (2 + mlp.gated))

    def _linear(self, matrix: Matrix, tokens: int) -> Iterator[KernelCall]:
        """The experts that the tokens reach are read once each, by one grouped GEMM."""
        precision, n, k = self.precision, matrix.outputs, matrix.inputs
        unit, size = precision.unit(matrix), precision.element_bytes
        rows, copies = self._reached(matrix, tokens)
        if self.backend == "triton" and (bits := precision.integer_bits(matrix)):
            *padding, step = quantized_linear_cost(rows, n, k, unit, bits, self.capability).kernels
            yield from (*padding, replace(step, name=matrix.name))
            if matrix.bias:
                yield self._moving("bias", 2 * rows * n)
            return
        if scaled := unit != precision.dtype:
            distinct = tokens if matrix.name == "expert MLP up" else rows  # one input for them all
            yield replace(conversion_call(distinct, k, unit), name=f"to {unit} for {matrix.name}")
        stored_bytes, unit_bytes = precision.matrix_bytes(matrix), DTYPES[unit].bytes
        traffic_bytes = stored_bytes * copies + rows * (k * unit_bytes + n * size)
        share = min(1.0, stored_bytes / (n * k * unit_bytes))
        batch = round(copies)
        gemm = Gemm(ceil_div(rows, batch), n, k, unit, batch=batch, stored_share=share, vllm=scaled)
        yield KernelCall(matrix.name, 2 * rows * n * k, traffic_bytes, unit, kernel=gemm)

    def _attention(self, block: Attention, forward: ForwardPass) -> Iterator[KernelCall]:
        size, cached = self.precision.element_bytes, block.cache_elements_per_token
        key_bytes = cached_bytes = cached * DTYPE_BYTES[self.precision.cache]
        if isinstance(block, GroupedAttention):
            query = result = rotated = block.head_dim
        elif forward.decoding:  # the up-projection is folded into the queries and the results
            query, result, rotated = cached, block.kv_rank, block.rotary_dim
        else:
            query, result = block.content_dim + block.rotary_dim, block.value_dim
            rotated, key_bytes = block.rotary_dim, block.heads * (query + result) * size
        own_bytes = forward.tokens * block.heads * (query + result) * size
        step = KernelCall(
            f"attention, window {block.window:,}" if block.window else "attention",
            forward.pairs(block.window) * block.flops_per_pair(decoding=forward.decoding),
            forward.keys_read(block.window) * key_bytes + own_bytes,
            self.precision.dtype,
        )
        if self.backend == "torch":
            assert isinstance(block, GroupedAttention), "SDPA has no latent attention"
            yield from self._sdpa(step, block, forward)
            return
        token_bytes = (2 * block.heads * rotated + cached) * size + cached_bytes
        yield self._streaming("rotate and store", forward.tokens * token_bytes)
        yield from self._fused_attention(step, block, forward)
        if not forward.decoding:
            yield self._moving("concatenate heads", 2 * forward.tokens * block.heads * result)

    def _prompt_backend(self, block: Attention) -> str:
        """Our kernel stands for an engine's only on Hopper, and has no latent form."""
        grouped = isinstance(block, GroupedAttention)
        if self.backend == "triton" or (grouped and self.capability == _HOPPER):
            return "cuda"
        head_dim = block.head_dim if isinstance(block, GroupedAttention) else block.value_dim
        return sdpa_backend(self.capability, self.precision.dtype, head_dim).replace(
            "math", "efficient"
        )

    def _fused_attention(
        self, step: KernelCall, block: Attention, forward: ForwardPass
    ) -> Iterator[KernelCall]:
        batch, context = forward.batch, forward.context
        kv_heads = block.kv_heads if isinstance(block, GroupedAttention) else 1
        head_dim = block.flops_per_pair(decoding=forward.decoding) // (4 * block.heads)
        if not forward.decoding:
            backend = self._prompt_backend(block)
            share = forward.pairs(block.window) / (batch * context * (context + 1) // 2)
            sizes = (batch * block.heads, block.heads // kv_heads, context, head_dim)
            yield replace(step, kernel=FusedAttention(backend, False, *sizes, True, share))
            return
        queries, keys = block.heads * forward.query_len, forward.keys_read(block.window) // batch
        splits = (
            decode_splits(batch, queries, kv_heads, keys, self.sm_count) if self.sm_count else 1
        )
        programs = batch * kv_heads * ceil_div(queries // kv_heads, QUERY_BLOCK)
        kernel = DecodeAttention("triton", programs, keys, head_dim, splits)
        yield replace(step, kernel=kernel)
        shape = DecodeShape(batch, queries, kv_heads, keys, head_dim, step.unit)
        for merge in decode_attention_cost(shape, kernel, splits).kernels[1:]:
            yield replace(merge, name=f"merge {step.name}")

    def _sdpa(
        self, step: KernelCall, block: GroupedAttention, forward: ForwardPass
    ) -> Iterator[KernelCall]:
        """Keys and values are copied first: into the cache, or once for each query head."""
        batch, context, head_dim = forward.batch, forward.context, block.head_dim
        kv_elements = forward.tokens * block.kv_heads * head_dim
        kernel: DecodeAttention | FusedAttention
        if forward.decoding:
            yield from [self._moving("append to the cache", 2 * kv_elements)] * 2
            programs = batch * block.kv_heads
            splits = flash_splits(programs, context, head_dim, self.sm_count)
            kernel = DecodeAttention("flash", programs, context, head_dim, splits)
        else:
            if (group := block.heads // block.kv_heads) > 1:
                yield from [self._moving("repeat K and V", (1 + group) * kv_elements)] * 2
            moved_bytes = 4 * group * kv_elements * self.precision.element_bytes
            step = replace(step, traffic_bytes=moved_bytes)
            kernel = FusedAttention("flash", False, batch * block.heads, 1, context, head_dim, True)
        yield replace(step, kernel=kernel if self.has_flash else None)

    def _recurrence(self, block: Recurrent, forward: ForwardPass) -> Iterator[KernelCall]:
        """A pass reads and writes each sequence's state once. A new prompt has none to read."""
        tokens, size = forward.tokens, self.precision.element_bytes
        touches = forward.batch * (1 + (forward.query_len < forward.context))
        channels, values = block.conv_channels, block.heads * block.value_dim
        conv_flops = 2 * channels * block.conv_taps
        conv_elements = 2 * tokens * channels + touches * block.conv_state_elements
        yield KernelCall("convolution", tokens * conv_flops, conv_elements * size)
        state_bytes = touches * block.state_elements * DTYPE_BYTES[block.state_dtype]
        traffic_bytes = state_bytes + tokens * (channels + values) * size
        yield KernelCall("recurrence", tokens * (block.flops_per_token - conv_flops), traffic_bytes)
        yield self._moving("gated norm", 3 * tokens * values)
