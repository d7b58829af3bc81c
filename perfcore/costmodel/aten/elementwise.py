"""Operators that pass over their tensors once. Each element counts as one fp32 FLOP."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, stored_bytes
from perfcore.costmodel.counts.fusion import builtin_softmax
from perfcore.costmodel.kernels import Elementwise

_COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
# By how many leading arguments can be inputs. A tensor after those is an `out=`.
_INPUTS = {
    1: "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan tanh erf "
    "sigmoid relu gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus threshold "
    "floor ceil round trunc sign sgn nan_to_num bitwise_not logical_not isnan tril triu",
    2: "add sub rsub mul div pow remainder fmod floor_divide maximum minimum clamp_min clamp_max "
    "bitwise_and bitwise_or bitwise_xor masked_fill threshold_backward gelu_backward "
    "silu_backward tanh_backward sigmoid_backward leaky_relu_backward hardtanh_backward "
    "hardswish_backward hardsigmoid_backward mish_backward softplus_backward "
    f"native_dropout_backward _masked_scale {_COMPARISONS}",
    3: "where addcmul addcdiv lerp clamp",
}
POINTWISE = {
    name: inputs for inputs, names in _INPUTS.items() for name in aten(names, in_place=True)
}
# Those that cost more than a copy, and the kind of kernel that each is timed as.
_KINDS = {"aten::tanh": "tanh", "aten::sin": "sin", "aten::cos": "sin", "aten::exp": "exp"}
REDUCTIONS = aten(
    "sum mean amax amin max min argmax argmin all any prod var std var_mean norm linalg_vector_norm"
)
ALSO_PER_ELEMENT = re.compile(
    r"aten::(?!linalg|_?ctc)\w*(_pool|_loss|_norm|softmax|upsample|_pad|glu|logsumexp|cumprod"
    r"|scatter|index_add|index_put|embedding_dense)"
)

# The family, and the arguments that are read whole. One tensor like the first is written.
_ONE_PASS = {
    "softmax": {1: "_softmax _log_softmax", 2: "_softmax_backward_data _log_softmax_backward_data"},
    "norm": {
        1: "native_layer_norm _fused_rms_norm native_group_norm native_batch_norm "
        "cudnn_batch_norm miopen_batch_norm",
        2: "native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward "
        "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward",
    },
    "pointwise": {1: "native_dropout _fused_dropout cumsum"},
}
ONE_PASS = {
    name: (family, inputs)
    for family, groups in _ONE_PASS.items()
    for inputs, names in groups.items()
    for name in aten(names)
}


def _promoted(inputs: Sequence[Tensor]) -> str:
    """Floats beat integers, and a tensor with dimensions beats one without."""

    def rank(tensor: Tensor) -> tuple[bool, bool, int]:
        return tensor.dtype.startswith(("fp", "bf")), bool(tensor.sizes), tensor.element_bytes

    return max(inputs, key=rank).dtype


def _work(family: str, inputs: Sequence[Tensor], output: Tensor) -> Work:
    flops = max(tensor.elements for tensor in (*inputs, output))
    return Work(family, flops, stored_bytes(inputs) + output.dense_bytes, output=output)


def _broadcast(call: Call, inputs: Sequence[Tensor]) -> Tensor:
    columns = zip_longest(*(reversed(tensor.sizes) for tensor in inputs), fillvalue=1)
    sizes = tuple(reversed([max(column) if all(column) else 0 for column in columns]))
    is_test = call.name in aten(f"{_COMPARISONS} isnan logical_not")
    return Tensor(sizes, "bool" if is_test else _promoted(inputs))


def pointwise(call: Call) -> Work:
    inputs = call.tensors(range(POINTWISE[call.name]))
    output = inputs[0] if inputs else call.tensor(0)
    if not call.name.endswith("_"):
        output = call.results[0] if call.results else _broadcast(call, inputs)
    # Wide loads need every operand to be laid out alike, with no gaps.
    shaped = [tensor for tensor in inputs if tensor.sizes]
    alike = all(
        t.sizes == output.sizes and t.is_dense and t.steps == shaped[0].steps for t in shaped
    )
    kind = _KINDS.get(call.name.rstrip("_"), "copy") if alike else "broadcast"
    return replace(_work("pointwise", inputs, output), kernel=Elementwise(kind, output.elements))


def one_pass(call: Call) -> Work:
    (family, inputs), first = ONE_PASS[call.name], call.tensor(0)
    output = call.results[0] if call.results else Tensor(first.sizes, first.dtype)
    work = _work(family, call.tensors(range(inputs)), output)
    if call.name == "aten::_softmax" and first.sizes and first.elements:
        return replace(work, kernel=builtin_softmax(first.elements, first.sizes[-1]))
    return work


def per_element(call: Call) -> Work:
    """Any operator that reads its inputs and writes its results once, where those are known."""
    outputs, inputs = call.outputs(), call.inputs()
    flops = max(tensor.elements for tensor in (*inputs, *outputs))
    return Work("pointwise", flops, stored_bytes(inputs) + stored_bytes(outputs), output=outputs[0])


def reduction(call: Call) -> Work:
    if call.results:
        return replace(per_element(call), family="reduction")
    x = call.tensor(0)
    axes = call.numbers(1) if "norm" not in call.name else call.numbers(2)
    reduced = {axis % max(len(x.sizes), 1) for axis in axes} or range(len(x.sizes))
    sizes = tuple(size for axis, size in enumerate(x.sizes) if axis not in reduced)
    return _work("reduction", [x], Tensor(sizes, x.dtype))


def compiled(call: Call) -> Work:
    """Inductor passes a kernel its inputs and outputs alike."""
    tensors = call.tensors() or [call.tensor(0)]
    flops = max(tensor.elements for tensor in tensors)
    return Work("compiled", flops, stored_bytes(tensors), assumed="each argument is moved once")
