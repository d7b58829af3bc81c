"""Matrix products and fused attention."""

import re
from math import prod
from typing import NamedTuple

from perfcore.costmodel.aten.call import Call, NoModelError, Tensor, Work, launch, stored_bytes
from perfcore.costmodel.counts.attention import BACKWARD_RATIO
from perfcore.costmodel.kernels import FusedAttention, Gemm
from perfcore.dtypes import DTYPES

# The position of the left operand. An added term comes before it.
MATMULS = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_scaled_mm"), 0),
    **dict.fromkeys(("aten::addmm", "aten::addmm_", "aten::_addmm_activation"), 1),
    **dict.fromkeys(("aten::baddbmm", "aten::baddbmm_"), 1),
}
VECTOR_PRODUCTS = {"aten::dot": 0, "aten::mv": 0, "aten::addmv": 1}
_MATRIX = range(2, 4)


def operands(call: Call) -> tuple[Tensor, Tensor]:
    first = MATMULS[call.name]
    return call.tensor(first, _MATRIX), call.tensor(first + 1, _MATRIX)


def is_transposed(matrix: Tensor) -> bool:
    strides = matrix.strides or ()
    return len(strides) >= 2 and strides[-2] == 1 and strides[-1] != 1


def matmul(call: Call) -> Work:
    a, b = operands(call)
    *batch, m, k = a.sizes
    n = b.sizes[-1]
    dtype = a.dtype
    if dtype == "complex64":  # each multiplication is four real ones
        dtype, n, k = "fp32", 2 * n, 2 * k
    written = DTYPES[a.dtype].result if a.dtype in DTYPES else a.dtype
    (output,) = call.results or [Tensor((*batch, m, n), written)]
    # With beta = 0 the added term is never read.
    added = call.tensors([0]) if MATMULS[call.name] and call.at(3) not in ("0", "0.") else []
    layout = "nt" if is_transposed(b) or not b.strides else "nn"
    gradient = layout == "nn" and is_transposed(a)  # of a weight
    kernel = Gemm(m, n, k, dtype, "tn" if gradient else layout, prod(batch))
    return Work(
        "matmul",
        2 * prod(batch) * m * n * k,
        stored_bytes([a, b, *added]) + output.dense_bytes,
        dtype,
        output,
        kernel=kernel if a.elements and b.elements else None,
        experiment="matmul",
        params={"m": m, "n": n, "k": k, "dtype": dtype, "layout": layout},
    )


def grouped_matmul(call: Call) -> Work:
    """A mixture of experts' product. One dimension of a 2D operand is split among the groups."""
    a, b = call.tensor(0, _MATRIX), call.tensor(1, _MATRIX)
    counts = [t.sizes[0] for t in (a, b) if len(t.sizes) == 3] or [call.tensor(2).elements]
    groups = max(*counts, 1)
    m, k, n = *a.sizes[-2:], b.sizes[-1]
    layout = "nt" if is_transposed(b) else "nn"
    if len(a.sizes) == len(b.sizes) == 2:  # the weights' gradients
        k, layout = -(-k // groups), "tn"
    elif len(a.sizes) == 2:
        m = -(-m // groups)
    elif len(b.sizes) == 2:
        n = -(-n // groups)
    kernel = Gemm(m, n, k, a.dtype, layout, groups) if a.elements and b.elements else None
    output = call.results[0] if call.results else a.resized((groups, m, n))
    traffic_bytes = stored_bytes([a, b]) + output.dense_bytes
    assumed = "the groups are of equal size"
    work = Work("matmul", 2 * groups * m * n * k, traffic_bytes, a.dtype, output, assumed, kernel)
    # Beyond a batched GEMM: a kernel lists the groups, and each group's last tiles are part empty.
    return work.with_helpers(launch("experts: groups", groups * m * n, 0, steps=groups * n * k))


def vector_product(call: Call) -> Work:
    a, output = call.tensor(VECTOR_PRODUCTS[call.name]), call.outputs()[0]
    traffic_bytes = stored_bytes(call.inputs()) + output.dense_bytes
    return Work("matmul", 2 * a.elements, traffic_bytes, a.dtype, output)


class _Signature(NamedTuple):
    query: int  # then key and value; 1 in a backward pass, after the output's gradient
    causal: int
    dropout: int
    heads_first: bool = True  # (batch, heads, seq, size), not (batch, seq, heads, size)
    window: int | None = None
    bias: int | None = None


ATTENTIONS = {
    "aten::_flash_attention_forward": _Signature(0, 8, 7, False, 11),
    "aten::_flash_attention_backward": _Signature(1, 11, 10, False, 15),
    "aten::_efficient_attention_forward": _Signature(0, 9, 8, False, 13, bias=3),
    "aten::_efficient_attention_backward": _Signature(1, 14, 11, False, 18, bias=4),
    "aten::_cudnn_attention_forward": _Signature(0, 10, 9, bias=3),
    "aten::_cudnn_attention_backward": _Signature(1, 14, 13, bias=8),
    "aten::_scaled_dot_product_flash_attention": _Signature(0, 4, 3),
    "aten::_scaled_dot_product_flash_attention_backward": _Signature(1, 11, 10),
    "aten::_scaled_dot_product_efficient_attention": _Signature(0, 6, 5, bias=3),
    "aten::_scaled_dot_product_efficient_attention_backward": _Signature(1, 11, 9, bias=4),
    "aten::_scaled_dot_product_cudnn_attention": _Signature(0, 6, 5, bias=3),
    "aten::_scaled_dot_product_cudnn_attention_backward": _Signature(1, 14, 13, bias=8),
    "flash_attn::_flash_attn_forward": _Signature(0, 5, 3, False, 6),
    "flash_attn::_flash_attn_backward": _Signature(1, 11, 9, False, 12),
}


def _pairs(call: Call, queries: int, keys: int, causal: bool) -> float:
    """The (query, key) pairs that a head must score."""
    pairs: float = queries * keys
    if causal:
        # FlashAttention puts the mask's diagonal through the last query and key; others the first.
        side, from_the_end = min(queries, keys), "flash" in call.name
        tail = (keys - side) * side if from_the_end else (queries - side) * side
        pairs = side * side / 2 + tail
    window = (call.numbers(ATTENTIONS[call.name].window) or [0])[0]
    return min(pairs, (queries - min(window, queries) / 2) * window) if 0 < window < keys else pairs


def _extras(call: Call, backend: str, head_dim: int, keys: int, *, biased: bool) -> tuple[str, ...]:
    """What a score costs beyond plain attention's."""
    rate = str(call.at(ATTENTIONS[call.name].dropout))
    present = {
        "bias": biased,
        "dropout": re.fullmatch(r"0?\.0*[1-9][0-9]*", rate),
        "misaligned bias": backend == "cudnn" and biased and keys % 8,
        "odd head": backend == "cudnn" and head_dim % 64 and head_dim > 32,
    }
    return tuple(name for name, is_present in present.items() if is_present)


def attention(call: Call) -> Work:
    signature = ATTENTIONS[call.name]
    q, k, v = (call.tensor(signature.query + offset) for offset in range(3))
    packed = call.name.startswith("aten::_efficient") and call.tensors([4 + 2 * signature.query])
    if packed or {len(q.sizes), len(k.sizes), len(v.sizes)} != {4}:
        raise NoModelError("the lengths of packed sequences are not recorded")
    head_axis, seq_axis = (1, 2) if signature.heads_first else (2, 1)
    batch, heads, queries, keys = (
        q.sizes[0],
        q.sizes[head_axis],
        q.sizes[seq_axis],
        k.sizes[seq_axis],
    )
    recorded = call.numbers(signature.causal)
    causal = bool(recorded[0]) if recorded else queries == keys
    flops = 2 * batch * heads * _pairs(call, queries, keys, causal) * (q.sizes[3] + v.sizes[3])
    output = Tensor((*q.sizes[:3], v.sizes[3]), q.dtype)
    output_bytes = q.element_bytes * output.elements
    traffic_bytes, backward = stored_bytes([q, k, v]) + output_bytes, signature.query == 1
    bias = call.at(signature.bias)
    bias_bytes = bias.stored_bytes if isinstance(bias, Tensor) and bias.sizes else 0
    kv_heads, kernel = k.sizes[head_axis], None
    if q.dtype in ("fp16", "bf16", "fp32") and q.elements and k.elements:
        backend = next((name for name in ("cudnn", "efficient") if name in call.name), "flash")
        sizes = batch * heads, max(heads // kv_heads, 1), queries, q.sizes[3]
        extras = _extras(call, backend, q.sizes[3], keys, biased=bias_bytes > 0)
        other_keys = 0 if keys == queries else keys
        kernel = FusedAttention(backend, backward, *sizes, causal, keys=other_keys, extras=extras)
    params = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": queries}
    return Work(
        "attention",
        flops * BACKWARD_RATIO if backward else flops,
        traffic_bytes * (2 if backward else 1) + bias_bytes,  # going back, a gradient for each
        q.dtype,
        output,
        "a causal mask" if causal and not recorded else "",
        kernel,
        experiment="attention" if queries == keys else "",
        params=params
        | {"head_dim": q.sizes[3], "causal": causal}
        | {"direction": "backward" if backward else "forward", "dtype": q.dtype},
        workspace_bytes=4 * q.elements if backward else 0,  # the queries' gradient adds up in fp32
    )
