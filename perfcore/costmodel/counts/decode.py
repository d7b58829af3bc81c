"""The two products of a decode step that only stream bytes: the cache's, and the weights'."""

from dataclasses import dataclass

from perfcore.costmodel.counts.matmul import ceil_div, round_up
from perfcore.costmodel.kernels import Cost, DecodeAttention, Elementwise, Kernel, KernelCall
from perfcore.dtypes import DTYPE_BYTES


@dataclass(frozen=True)
class DecodeShape:
    batch: int
    heads: int
    kv_heads: int
    context: int
    head_dim: int
    dtype: str

    @property
    def query_bytes(self) -> int:
        return self.batch * self.heads * self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def cache_bytes(self) -> int:
        """Keys and values."""
        return 2 * self.query_bytes // self.heads * self.kv_heads * self.context

    @property
    def flops(self) -> int:
        return 4 * self.batch * self.heads * self.context * self.head_dim

    def partial_bytes(self, splits: int) -> int:
        """Each split's result and log-sum, in fp32. One split writes the output itself."""
        return 4 * self.batch * self.heads * splits * (self.head_dim + 1) if splits > 1 else 0


def decode_attention_cost(
    shape: DecodeShape, kernel: DecodeAttention, splits: int = 1, page_size: int = 0
) -> Cost:
    """One read of the cache, and a merge of the splits. With `page_size`, a table's too."""
    table_bytes = 4 * shape.batch * ceil_div(shape.context, page_size) if page_size else 0
    read_bytes = shape.query_bytes + shape.cache_bytes + table_bytes
    partial_bytes = shape.partial_bytes(splits)
    written_bytes = partial_bytes or shape.query_bytes
    calls = [
        KernelCall("attend", shape.flops, read_bytes + written_bytes, shape.dtype, kernel=kernel)
    ]
    if splits > 1:
        calls.append(
            KernelCall(
                "merge",
                0,
                partial_bytes + shape.query_bytes,
                kernel=Elementwise("copy", 0, 0, partial_bytes),
            )
        )
    unused = round_up(shape.context, page_size or 1) - shape.context
    input_bytes = read_bytes + shape.cache_bytes // shape.context * unused
    return Cost(shape.flops, shape.dtype, (*calls,), input_bytes, shape.query_bytes + partial_bytes)


def quantized_weight_bytes(n: int, k: int, bits: int, group: int, dtype: str) -> int:
    """Whole groups of integers, each with one scale."""
    return n * ceil_div(k, group) * (group * bits // 8 + DTYPE_BYTES[dtype])


def linear_cost(tokens: int, n: int, k: int, dtype: str, weight_bytes: int, kernel: Kernel) -> Cost:
    """x @ Wᵀ, however W is stored. The arithmetic is in x's dtype."""
    input_bytes = weight_bytes + tokens * k * DTYPE_BYTES[dtype]
    output_bytes = tokens * n * DTYPE_BYTES[dtype]
    call = KernelCall(
        "linear", 2 * tokens * n * k, input_bytes + output_bytes, dtype, kernel=kernel
    )
    return Cost(call.flops, dtype, (call,), input_bytes, output_bytes)
