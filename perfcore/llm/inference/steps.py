"""One forward pass as kernels, each with its FLOPs and bytes.

The kernels are those of a serving engine: a norm is fused with the residual sum, the rotary
embedding with the write to the cache, and attention keeps its scores on chip. FLOPs count products
only, so the other kernels have traffic and a launch.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from perfcore.costmodel.counts.decode import DecodeShape, decode_attention_cost
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import DecodeAttention, Elementwise, FusedAttention, Gemm
from perfcore.costmodel.roofline import DTYPE_BYTES, Step
from perfcore.kernels.splits import QUERY_BLOCK, decode_splits
from perfcore.llm.blocks import Attention, Experts, GroupedAttention, Matrix, Mlp, Recurrent
from perfcore.llm.inference.precision import HALF_BYTES, Precision
from perfcore.llm.model import Model, copies_read, reach

Block = Attention | Recurrent | Mlp | Experts


@dataclass(frozen=True)
class Feed:
    """`batch` sequences each feed `fed` tokens, the last of which is number `context`."""

    batch: int
    fed: int
    context: int
    decoding: bool

    @property
    def tokens(self) -> int:
        return self.batch * self.fed

    @property
    def scored_tokens(self) -> int:
        """A prompt needs logits only at its end."""
        return self.tokens if self.decoding else self.batch

    def pairs(self, window: int | None) -> int:
        """Query and key pairs under a causal mask, a token with itself included."""

        def up_to(tokens: int) -> int:
            seen = reach(window, tokens)
            return seen * (seen + 1) // 2 + (tokens - seen) * seen

        return self.batch * (up_to(self.context) - up_to(self.context - self.fed))

    def keys_read(self, window: int | None) -> int:
        return self.batch * (reach(window, self.context - self.fed + 1) + self.fed - 1)


def prefill(batch: int, context: int) -> Feed:
    return Feed(batch, context, context, decoding=False)


def decode(batch: int, context: int, drafted: int = 0) -> Feed:
    """The last of `context` tokens, and any `drafted` tokens after it that are to be checked."""
    return Feed(batch, 1 + drafted, context + drafted, decoding=True)


def _streaming(name: str, traffic_bytes: float) -> Step:
    """Its input, about half of its traffic, is what the kernel before it has just written."""
    half_bytes = round(traffic_bytes / 2)
    kernel = Elementwise("copy", half_bytes // HALF_BYTES, 0, half_bytes, cold=True)
    return Step(name, 0, traffic_bytes, kernel=kernel)


def _moving(name: str, elements: float) -> Step:
    return _streaming(name, elements * HALF_BYTES)


def _linear(matrix: Matrix, tokens: int, precision: Precision) -> Iterator[Step]:
    """The experts that the tokens reach are read once each, by one grouped kernel."""
    unit, rows = precision.unit(matrix), tokens * matrix.used
    input_bytes = rows * matrix.inputs * DTYPE_BYTES[unit]
    if unit == "fp8":
        distinct = tokens if matrix.name == "expert MLP up" else rows  # experts share that input
        yield _streaming(f"to fp8 for {matrix.name}", distinct * matrix.inputs * (HALF_BYTES + 1))
    stored_bytes, copies = precision.matrix_bytes(matrix), copies_read(matrix, tokens)
    traffic_bytes = stored_bytes * copies + input_bytes + rows * matrix.outputs * HALF_BYTES
    reached = round(copies)
    product = Gemm(ceil_div(rows, reached), matrix.outputs, matrix.inputs, unit, batch=reached)
    if (share := stored_bytes / (matrix.inputs * matrix.outputs * DTYPE_BYTES[unit])) < 1:
        product = product._replace(stored_share=share)
    yield Step(matrix.name, tokens * matrix.flops_per_token, traffic_bytes, unit, kernel=product)


def _attending(step: Step, block: Attention, feed: Feed, sm_count: int) -> Iterator[Step]:
    """`step` as this project's own kernels would run it."""
    kv_heads = block.kv_heads if isinstance(block, GroupedAttention) else 1
    head_dim = block.flops_per_pair(decoding=feed.decoding) // (4 * block.heads)
    if not feed.decoding:
        share = feed.pairs(block.window) / prefill(feed.batch, feed.context).pairs(None)
        sizes = (feed.batch * block.heads, block.heads // kv_heads, feed.context, head_dim)
        yield replace(step, kernel=FusedAttention("triton", False, *sizes, True, share))
        return
    queries, keys = block.heads * feed.fed, feed.keys_read(block.window) // feed.batch
    splits = decode_splits(feed.batch, queries, kv_heads, keys, sm_count) if sm_count else 1
    programs = feed.batch * kv_heads * ceil_div(queries // kv_heads, QUERY_BLOCK)
    kernel = DecodeAttention("triton", programs, keys, head_dim, splits)
    yield replace(step, kernel=kernel)
    shape = DecodeShape(feed.batch, queries, kv_heads, keys, head_dim, step.unit)
    for merge in decode_attention_cost(shape, kernel, splits).steps[1:]:
        yield replace(merge, name=f"merge {step.name}")


def _attention(block: Attention, feed: Feed, precision: Precision, sm_count: int) -> Iterator[Step]:
    cached = block.cache_elements_per_token
    key_bytes = cached_bytes = cached * DTYPE_BYTES[precision.cache]
    if isinstance(block, GroupedAttention):
        query = result = rotated = block.head_dim
    elif feed.decoding:  # the up-projection is folded into the queries and the results
        query, result, rotated = cached, block.kv_rank, block.rotary_dim
    else:
        query, result = block.content_dim + block.rotary_dim, block.value_dim
        rotated, key_bytes = block.rotary_dim, block.heads * (query + result) * HALF_BYTES
    token_bytes = (2 * block.heads * rotated + cached) * HALF_BYTES + cached_bytes
    yield _streaming("rotate and store", feed.tokens * token_bytes)
    own_bytes = feed.tokens * block.heads * (query + result) * HALF_BYTES
    step = Step(
        f"attention, window {block.window:,}" if block.window else "attention",
        feed.pairs(block.window) * block.flops_per_pair(decoding=feed.decoding),
        feed.keys_read(block.window) * key_bytes + own_bytes,
        precision.half,
    )
    yield from _attending(step, block, feed, sm_count)


def _recurrence(block: Recurrent, feed: Feed) -> Iterator[Step]:
    """A pass reads and writes each sequence's state once. A new prompt has none to read."""
    touches = feed.batch * (1 + (feed.fed < feed.context))
    channels, values = block.conv_channels, block.heads * block.value_dim
    conv_flops = 2 * channels * block.conv_taps
    conv_elements = 2 * feed.tokens * channels + touches * block.conv_state_elements
    yield Step("convolution", feed.tokens * conv_flops, conv_elements * HALF_BYTES)
    state_bytes = touches * block.state_elements * DTYPE_BYTES[block.state_dtype]
    traffic_bytes = state_bytes + feed.tokens * (channels + values) * HALF_BYTES
    yield Step("recurrence", feed.tokens * (block.flops_per_token - conv_flops), traffic_bytes)
    yield _moving("gated norm", 3 * feed.tokens * values)


def _activation(name: str, mlp: Mlp, rows: int) -> Step:
    return _moving(name, rows * mlp.hidden * (2 + mlp.gated))


def _block(block: Block, feed: Feed, precision: Precision, sm_count: int) -> Iterator[Step]:
    for matrix in block.matrices:
        yield from _linear(matrix, feed.tokens, precision)
    if isinstance(block, Mlp):
        yield _activation("activation", block, feed.tokens)
    elif isinstance(block, Experts):
        routed = feed.tokens * block.per_token
        yield _moving("pick experts", feed.tokens * block.count + 2 * routed)
        yield _activation("expert activation", block.expert, routed)
        yield _moving("sum experts", (routed + feed.tokens) * block.expert.width)
        if block.shared:
            yield _activation("shared activation", block.shared, feed.tokens)
    elif isinstance(block, Recurrent):
        yield from _recurrence(block, feed)
    else:
        yield from _attention(block, feed, precision, sm_count)


@dataclass(frozen=True)
class Kernels:
    """The kernels of a model, or of one card's part of it. Like layers are costed once."""

    model: Model
    precision: Precision
    sm_count: int = 0  # where it is known, decode attention is split to occupy them

    @cached_property
    def blocks(self) -> Counter[Block]:
        layers = self.model.layers
        return Counter(block for layer in layers for block in (layer.mixer, layer.mlp) if block)

    @cached_property
    def _norms(self) -> int:
        return 1 + sum(layer.norms for layer in self.model.layers)

    def weight_bytes_read(self, feed: Feed) -> float:
        """Of the linear layers: the logits' matrix, and only the experts that the tokens reach."""
        stored_bytes = self.precision.matrix_bytes
        return stored_bytes(self.model.head) + sum(
            layers * stored_bytes(matrix) * copies_read(matrix, feed.tokens)
            for block, layers in self.blocks.items()
            for matrix in block.matrices
        )

    def attention_flops(self, feed: Feed) -> int:
        return sum(
            feed.pairs(block.window) * block.flops_per_pair(decoding=feed.decoding)
            for block in self.model.attentions
        )

    def steps(self, feed: Feed) -> tuple[Step, ...]:
        model, stream = self.model, feed.tokens * self.model.width
        # Of a table, only the rows looked up are read.
        counts = Counter([_moving("embedding", stream * (2 + bool(model.learned_positions)))])
        norm_bytes = (4 * stream + model.width) * HALF_BYTES
        norm = Elementwise(
            "triton rmsnorm", stream, model.width, 2 * stream * HALF_BYTES, cold=True
        )
        counts[Step("residual and norm", 0, norm_bytes, kernel=norm)] = self._norms
        for block, layers in self.blocks.items():
            for step in _block(block, feed, self.precision, self.sm_count):
                counts[step] += layers
        counts.update(_linear(model.head, feed.scored_tokens, self.precision))
        logits = Elementwise("row max", feed.scored_tokens * model.vocabulary, model.vocabulary)
        counts[Step("pick the token", 0, logits.elements * HALF_BYTES, kernel=logits)] = 1
        return tuple(replace(step, count=count) for step, count in counts.items())
