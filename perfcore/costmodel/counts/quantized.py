"""A linear layer with int8 or int4 weights, as this project's kernels run it,
and one in fp8 or fp4, as vLLM runs it.
"""

from dataclasses import replace

from perfcore.costmodel.counts.decode import linear_cost, quantized_weight_bytes
from perfcore.costmodel.counts.matmul import ceil_div, gemm_call, operand_bytes, round_up
from perfcore.costmodel.kernels import Cost, Elementwise, Gemm, Int4Linear, KernelCall
from perfcore.dtypes import DTYPE_BYTES
from perfcore.kernels.groups import GROUP, MOST_SINGLE_TOKENS, token_block
from perfcore.kernels.int4_plans import why_simple


def quantized_linear_cost(
    tokens: int, n: int, k: int, dtype: str, bits: int, capability: tuple[int, int]
) -> Cost:
    if why_simple(bits, dtype, capability):
        return simple_linear_cost(tokens, n, k, dtype, bits)
    weight_bytes = quantized_weight_bytes(n, k, bits, GROUP, dtype)
    cost = linear_cost(tokens, n, k, dtype, weight_bytes, Int4Linear(tokens, n, k))
    if k % 8 == 0:
        return cost
    x_bytes = 2 * tokens * round_up(k, 8)  # a copy with aligned rows, for TMA
    copy = Elementwise("copy", tokens * k)
    clearing = KernelCall("clear the padded input", 0, x_bytes, kernel=copy)
    calls = (clearing, KernelCall("pad the input", 0, 2 * x_bytes, kernel=copy), *cost.kernels)
    return replace(cost, kernels=calls, memory_bytes=cost.memory_bytes + x_bytes)


def simple_linear_cost(tokens: int, n: int, k: int, dtype: str, bits: int) -> Cost:
    kernel = Elementwise(f"int{bits}", tokens * n * k)
    if tokens > MOST_SINGLE_TOKENS:  # each block of tokens unpacks all of the weights again
        block = token_block(tokens, DTYPE_BYTES[dtype])
        kernel = Elementwise(f"unpack {block}", ceil_div(tokens, block) * n * k, k * block)
    weight_bytes = quantized_weight_bytes(n, k, bits, GROUP, dtype)
    return linear_cost(tokens, n, k, dtype, weight_bytes, kernel)


def torch_int4_cost(tokens: int, n: int, k: int, weight_bytes: int) -> Cost:
    """Its blocks of eight rows each read every token, besides unpacking each weight."""
    kernel = Elementwise("int4 of torch", tokens * k * n // 8, steps=n * k)
    return linear_cost(tokens, n, k, "bf16", weight_bytes, kernel)


def conversion_call(tokens: int, k: int, dtype: str) -> KernelCall:
    """A layer's 2-byte input, scaled and rounded to fp8 or fp4. A thread block takes each token."""
    traffic_bytes = 2 * tokens * k + operand_bytes(tokens * k, dtype)
    kernel = Elementwise(f"to {dtype}", tokens * k, k, reused_bytes=2 * tokens * k)
    return KernelCall(f"input to {dtype}", 0, traffic_bytes, kernel=kernel)


def scaled_linear_cost(tokens: int, n: int, k: int, dtype: str) -> Cost:
    """The input is converted at each call, and then multiplied in the weights' own dtype."""
    product = gemm_call("linear", Gemm(tokens, n, k, dtype, vllm=True))
    calls = (conversion_call(tokens, k, dtype), product)
    input_bytes = operand_bytes(n * k, dtype) + 2 * tokens * k
    memory_bytes = operand_bytes(tokens * k, dtype) + 2 * tokens * n
    return Cost(product.flops, dtype, calls, input_bytes, memory_bytes)
