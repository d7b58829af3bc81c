"""Chains of pointwise and row-wise operators, one kernel each or fused into one."""

from typing import NamedTuple

from perfcore.costmodel.kernels import Cost, Elementwise, KernelCall
from perfcore.dtypes import DTYPE_BYTES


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


# The operators that cost more than a copy. Broadcasting ones cannot use wide loads.
_KINDS = {"tanh": "tanh", "sin": "sin", "cos": "sin", "exp": "exp", "row max": "row max"}
_KINDS |= dict.fromkeys(("row sum", "row mean"), "row sum")
_KINDS |= dict.fromkeys(("subtract", "divide", "scale", "· weight"), "broadcast")
_OTHER_IN_FP32 = ("builtin rmsnorm", "triton softmax", "triton sincos")  # they time differently


def elementwise_call(
    name: str, elements: int, passes: int, dtype: str, count: int = 1
) -> KernelCall:
    """One FLOP per element, over `passes` tensors read or written."""
    traffic_bytes = passes * elements * DTYPE_BYTES[dtype]
    return KernelCall(name, elements, traffic_bytes, "fp32", count, Elementwise("copy", elements))


def builtin_softmax(elements: int, width: int) -> Elementwise:
    """PyTorch has a kernel for short rows, one that keeps a row in registers, and one for long."""
    size = " narrow" if width <= 2048 else " wide" if width > 9216 else ""
    return Elementwise(f"builtin softmax{size}", elements, width)


def whole_rows(elements: int, width: int) -> tuple[int, int]:
    """Rows and width of the largest matrix of at most `elements` with rows of at most `width`."""
    width = min(width, elements)
    return elements // width, width


def _fused_kernel(op: str, maker: str, elements: int, width: int, dtype: str) -> Elementwise:
    if (maker, op) == ("builtin", "softmax"):
        return builtin_softmax(elements, width)
    kind = "copy" if maker == "copy" else f"{maker} {op}"
    kind += " fp32" if dtype == "fp32" and kind in _OTHER_IN_FP32 else ""
    return Elementwise(kind, elements, width)


def fusion_cost(
    op: str, elements: int, dtype: str, *, fused: bool, maker: str = "triton", width: int = 0
) -> Cost:
    """`maker` names whose fused kernel it is. `width` is a row's, for row-wise operations."""
    chain = _CHAINS[op]
    tensor_bytes = elements * DTYPE_BYTES[dtype]
    flops = sum(elements for _, passes in chain.passes if passes)
    if fused:
        kernel = _fused_kernel(op, maker, elements, width, dtype)
        call = KernelCall(f"fused {op}", flops, 2 * tensor_bytes, kernel=kernel)
        return Cost(flops, "fp32", (call,), tensor_bytes, tensor_bytes)
    calls: list[KernelCall] = []
    for name, passes in chain.passes:
        count, kind = elements if passes else 0, _KINDS.get(name, "copy")
        kind = "copy" if kind == "broadcast" and width == elements else kind
        kernel = Elementwise(kind, count, width if passes == 1 else 0, tensor_bytes if calls else 0)
        calls.append(KernelCall(name, count, passes * tensor_bytes, kernel=kernel))
    return Cost(flops, "fp32", (*calls,), tensor_bytes, chain.live_tensors * tensor_bytes)
