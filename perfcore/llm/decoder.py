"""A small transformer decoder: its KV cache, and one new token with and without that cache."""

from dataclasses import dataclass

from perfcore.costmodel.counts.attention_workspace import flash_forward_bytes, flash_splits
from perfcore.costmodel.counts.fusion import pointwise_step
from perfcore.costmodel.counts.matmul import matmul_step
from perfcore.costmodel.kernels import DecodeAttention, FusedAttention
from perfcore.costmodel.roofline import DTYPE_BYTES, Cost, Step

VOCABULARY = 4096
MLP_RATIO = 4


@dataclass(frozen=True)
class DecoderShape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def weight_bytes(self) -> int:
        """Per layer Q, K, V, the output projection and the MLP; then the embedding and the head."""
        layer = self.width * (2 * self.width + 2 * self.kv_width + 2 * MLP_RATIO * self.width)
        return (self.layers * layer + 2 * VOCABULARY * self.width) * DTYPE_BYTES[self.dtype]

    def cache_bytes(self, context: int, batch: int = 1) -> int:
        """A key and a value per layer, KV head and token. Query heads do not count."""
        return 2 * self.layers * self.kv_width * DTYPE_BYTES[self.dtype] * context * batch


def _steps(shape: DecoderShape, batch: int, fed: int, attention: list[Step]) -> tuple[Step, ...]:
    """A pass that feeds `fed` tokens of each sequence and picks the next one."""
    tokens, width, dtype, layers = batch * fed, shape.width, shape.dtype, shape.layers
    hidden = MLP_RATIO * width
    return (
        pointwise_step("embed", tokens * width, 2, dtype),  # only the rows looked up are read
        pointwise_step("norm", tokens * width, 2, dtype, 2 * layers),
        matmul_step("Q, K, V", tokens, width + 2 * shape.kv_width, width, dtype, layers),
        *attention,
        matmul_step("attention output", tokens, width, width, dtype, layers),
        matmul_step("MLP up", tokens, hidden, width, dtype, layers),
        pointwise_step("GeLU", tokens * hidden, 2, dtype, layers),
        matmul_step("MLP down", tokens, width, hidden, dtype, layers),
        pointwise_step("residual", tokens * width, 3, dtype, 2 * layers),
        pointwise_step("final norm", batch * width, 2, dtype),
        matmul_step("logits", batch, VOCABULARY, width, dtype),
        pointwise_step("argmax", batch * VOCABULARY, 1, dtype),
    )


def decode_cost(
    shape: DecoderShape, context: int, batch: int, *, cached: bool, sm_count: int = 0
) -> Cost:
    """One new token for each sequence, attending to `context` tokens (itself included).

    The useful work is the cached step's. Without a cache the whole context is fed again.
    `sm_count` is a GPU's, and sizes the workspace of its flash attention.
    """
    dtype, layers, element_bytes = shape.dtype, shape.layers, DTYPE_BYTES[shape.dtype]
    query_bytes = batch * shape.width * element_bytes
    attend_flops = 4 * batch * context * shape.width
    layer_cache_bytes = shape.cache_bytes(context, batch) // layers
    to_cache = to_all = None  # flash has no fp32, and the backend that does is not modelled
    if sm_count and dtype != "fp32":
        programs = batch * shape.kv_heads
        splits = flash_splits(programs, context, shape.head_dim, sm_count)
        to_cache = DecodeAttention("flash", programs, context, shape.head_dim, splits)
        to_all = FusedAttention(
            "flash", False, batch * shape.heads, 1, context, shape.head_dim, True
        )
    attention = [
        pointwise_step("append to the cache", batch * shape.kv_width, 2, dtype, 2 * layers),
        Step(
            "attention", attend_flops, layer_cache_bytes + 2 * query_bytes, dtype, layers, to_cache
        ),
    ]
    steps = _steps(shape, batch, 1, attention)
    flops = sum(step.flops * step.count for step in steps)
    input_bytes = shape.weight_bytes
    # At the MLP: the hidden layer before and after GeLU, and the residual stream.
    live_bytes = (2 * MLP_RATIO + 1) * query_bytes
    if cached:
        if sm_count and dtype != "fp32":  # at attention: the stream, Q, K, V and the result
            group = shape.heads // shape.kv_heads
            workspace_bytes = flash_forward_bytes(
                batch * shape.kv_heads, group, context, shape.head_dim, sm_count
            )
            live_bytes = max(
                live_bytes, 3 * query_bytes + 2 * query_bytes // group + workspace_bytes
            )
        return Cost(
            flops, dtype, steps, input_bytes + shape.cache_bytes(context, batch), live_bytes
        )

    stream_bytes = query_bytes * context
    attention = [
        Step("attention", attend_flops * context / 2, 4 * stream_bytes, dtype, layers, to_all)
    ]
    if shape.kv_heads < shape.heads:
        copy_bytes = layer_cache_bytes // 2 + stream_bytes
        attention.insert(0, Step("repeat K and V", 0, copy_bytes, count=2 * layers))
    steps = _steps(shape, batch, context, attention)
    return Cost(flops, dtype, steps, input_bytes, live_bytes * context)
