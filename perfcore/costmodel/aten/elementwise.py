"""Operators that pass over their tensors once. Each element counts as one fp32 FLOP."""

from collections.abc import Sequence
from itertools import zip_longest
from math import prod

from perfcore.costmodel.aten.call import Call, NoModelError, Tensor, Work, stored_bytes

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
    f"aten::{name}{suffix}": inputs
    for inputs, names in _INPUTS.items()
    for name in names.split()
    for suffix in ("", "_")
}
FILLS = tuple(f"aten::{name}_" for name in ("fill", "zero", "normal", "uniform", "bernoulli"))
_REDUCTIONS = "sum mean amax amin max min argmax argmin all any prod var std var_mean norm"
REDUCTIONS = (*(f"aten::{name}" for name in _REDUCTIONS.split()), "aten::linalg_vector_norm")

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
    f"aten::{name}": (family, inputs)
    for family, groups in _ONE_PASS.items()
    for inputs, names in groups.items()
    for name in names.split()
}


def _promoted(inputs: Sequence[Tensor]) -> str:
    """Floats beat integers, and a tensor with dimensions beats one without."""

    def rank(tensor: Tensor) -> tuple[bool, bool, int]:
        return tensor.dtype.startswith(("fp", "bf")), bool(tensor.sizes), tensor.element_bytes

    return max(inputs, key=rank).dtype


def _work(family: str, inputs: Sequence[Tensor], output: Tensor, assumed: str = "") -> Work:
    flops = max(tensor.elements for tensor in (*inputs, output))
    traffic_bytes = stored_bytes(inputs) + output.dense_bytes
    return Work(family, flops, traffic_bytes, output=output, assumed=assumed)


def pointwise(call: Call) -> Work:
    first, inputs = call.tensor(0), call.tensors(range(POINTWISE[call.name]))
    if call.name.endswith("_"):
        return _work("pointwise", inputs, first)
    columns = zip_longest(*(reversed(tensor.sizes) for tensor in inputs), fillvalue=1)
    sizes = tuple(reversed([max(column) if all(column) else 0 for column in columns]))
    is_test = call.name.removeprefix("aten::") in (*_COMPARISONS.split(), "isnan", "logical_not")
    return _work("pointwise", inputs, Tensor(sizes, "bool" if is_test else _promoted(inputs)))


def one_pass(call: Call) -> Work:
    family, inputs = ONE_PASS[call.name]
    first = call.tensor(0)
    return _work(family, call.tensors(range(inputs)), Tensor(first.sizes, first.dtype))


def fill(call: Call) -> Work:
    return _work("pointwise", [], call.tensor(0))


def copy(call: Call) -> Work:
    return _work("pointwise", [call.tensor(1)], call.tensor(0))


def reduction(call: Call) -> Work:
    x = call.tensor(0)
    axes = call.numbers(1) if "norm" not in call.name else call.numbers(2)
    reduced = {axis % max(len(x.sizes), 1) for axis in axes} or range(len(x.sizes))
    sizes = tuple(size for axis, size in enumerate(x.sizes) if axis not in reduced)
    return _work("reduction", [x], Tensor(sizes, x.dtype))


def concatenation(call: Call, element_bytes: int | None) -> Work:
    """A list's dtype is not recorded, but its kernel's name holds the size."""
    parts = call.at(0)
    if not isinstance(parts, list) or not parts or element_bytes is None:
        raise NoModelError("the shapes of a list of tensors are not recorded")
    elements = sum(map(prod, parts))
    return Work("pointwise", elements, 2 * elements * element_bytes)


def compiled(call: Call) -> Work:
    """Inductor passes a kernel its inputs and outputs alike."""
    tensors = call.tensors() or [call.tensor(0)]
    flops = max(tensor.elements for tensor in tensors)
    return Work("compiled", flops, stored_bytes(tensors), assumed="each argument is moved once")
