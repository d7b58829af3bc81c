"""Chains of pointwise and row-wise operators, one kernel each or fused into one."""

from typing import NamedTuple

from perfcore.analytic.roofline import DTYPE_BYTES, Cost, Step


class _Chain(NamedTuple):
    passes: tuple[tuple[str, int], ...]  # each eager operator, and the tensors it reads and writes
    live_tensors: int  # the most temporaries alive at once, output included


# Every operator counts as one FLOP per element, tanh and sin too. Per-row values, such as softmax's
# sums, are 1/width of a pass and are left out. So are RMSNorm's weights, which are one row.
_CHAINS = {
    "gelu": _Chain(
        (
            ("0.5 · x", 2),
            ("0.044715 · x", 2),
            ("· x", 3),
            ("· x again", 3),
            ("x +", 3),
            ("√(2/π) ·", 2),
            ("tanh", 2),
            ("1 +", 2),
            ("product", 3),
        ),
        live_tensors=3,
    ),
    "sincos": _Chain(
        (("sin", 2), ("sin²", 2), ("cos", 2), ("cos²", 2), ("sum", 3)), live_tensors=3
    ),
    "softmax": _Chain(
        (("row max", 1), ("subtract", 2), ("exp", 2), ("row sum", 1), ("divide", 2)), live_tensors=2
    ),
    "rmsnorm": _Chain(
        (("x²", 2), ("row mean", 1), ("+ ε", 0), ("1/√", 0), ("scale", 2), ("· weight", 2)),
        live_tensors=2,
    ),
}


def pointwise_step(name: str, elements: int, passes: int, dtype: str, count: int = 1) -> Step:
    """One FLOP per element, over `passes` tensors read or written."""
    return Step(name, elements, passes * elements * DTYPE_BYTES[dtype], "fp32", count)


def whole_rows(elements: int, width: int) -> tuple[int, int]:
    """Rows and width of the largest matrix of at most `elements` with rows of at most `width`."""
    width = min(width, elements)
    return elements // width, width


def fusion_cost(op: str, elements: int, dtype: str, *, fused: bool) -> Cost:
    chain = _CHAINS[op]
    tensor_bytes = elements * DTYPE_BYTES[dtype]
    flops = sum(elements for _, passes in chain.passes if passes)
    if fused:
        step = Step(f"fused {op}", flops, 2 * tensor_bytes)
        return Cost(flops, "fp32", (step,), tensor_bytes, tensor_bytes)
    steps = tuple(
        pointwise_step(name, elements if passes else 0, passes, dtype)
        for name, passes in chain.passes
    )
    return Cost(flops, "fp32", steps, tensor_bytes, chain.live_tensors * tensor_bytes)
