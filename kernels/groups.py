"""Sizes that the quantised linear layer is built around.

Free of torch and Triton: the cost model reads the same ones that the kernels do.
"""

GROUP = 128  # weights that share a scale
MOST_SINGLE_TOKENS = 4  # up to here, the one-token kernel run for each is the faster


def token_block(tokens: int, element_bytes: int) -> int:
    """For more tokens: how many one program multiplies, and by as many rows of the weights."""
    return 16 if tokens <= 32 or element_bytes == 4 else 64
