"""A linear layer with int8 or int4 weights, as this project's Triton kernels run it."""

from perfcore.costmodel.counts.decode import linear_cost, quantized_weight_bytes
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import Cost, Elementwise
from perfcore.dtypes import DTYPE_BYTES
from perfcore.kernels.groups import GROUP, MOST_SINGLE_TOKENS, token_block


def quantized_linear_cost(tokens: int, n: int, k: int, dtype: str, bits: int) -> Cost:
    kernel = Elementwise(f"int{bits}", tokens * n * k)
    if tokens > MOST_SINGLE_TOKENS:  # each block of tokens unpacks all of the weights again
        block = token_block(tokens, DTYPE_BYTES[dtype])
        kernel = Elementwise(f"unpack {block}", ceil_div(tokens, block) * n * k, k * block)
    weight_bytes = quantized_weight_bytes(n, k, bits, GROUP, dtype)
    return linear_cost(tokens, n, k, dtype, weight_bytes, kernel)
