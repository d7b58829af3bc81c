"""Pointwise operators, and what else passes over its tensors once.

Each element counts as one fp32 FLOP.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest
from math import log2, prod

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, launch, stored_bytes
from perfcore.costmodel.kernels import Elementwise, KernelCall

_WARP, _SECTOR_BYTES = 32, 32
_CACHED_ROWS = 512  # of a transposed read, that L1 holds until their neighbours are wanted
_LONGEST_FFT = 2**14  # that one block transforms
_COMPARISONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
# By how many leading arguments can be inputs. A tensor after those is an `out=`.
_INPUTS = {
    1: "abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan tanh erf "
    "erfc erfinv atan asin acos sinh cosh logit log_sigmoid_forward celu isinf isneginf frac "
    "sigmoid relu gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus threshold "
    "floor ceil round trunc sign sgn nan_to_num bitwise_not logical_not isnan",
    2: "add sub rsub mul div pow remainder fmod floor_divide maximum minimum clamp_min clamp_max "
    "bitwise_and bitwise_or bitwise_xor masked_fill threshold_backward gelu_backward "
    "silu_backward tanh_backward sigmoid_backward leaky_relu_backward hardtanh_backward "
    "hardswish_backward hardsigmoid_backward mish_backward softplus_backward "
    "atan2 xlogy _prelu_kernel __and__ __or__ "
    f"native_dropout_backward _masked_scale {_COMPARISONS}",
    3: "where addcmul addcdiv lerp clamp log_sigmoid_backward",
}
POINTWISE = {
    name: inputs for inputs, names in _INPUTS.items() for name in aten(names, in_place=True)
}
# Those whose instructions can outlast their bytes, by the kind of kernel that each is timed as.
_KINDS = {
    name: kind
    for kind, names in {
        "tanh": "tanh",
        "sin": "sin cos tan atan asin acos atan2",
        "exp": "exp",
        "activation: gelu": "gelu erf erfc erfinv",
        "activation: gelu backward": "gelu_backward",
        "activation: sigmoid": "sigmoid silu elu celu log log2 log10 log1p expm1 logit",
        "activation: silu backward": "silu_backward softplus_backward",
        "activation: mish": "mish mish_backward softplus log_sigmoid_forward",
        "activation: division": "div addcdiv reciprocal sqrt remainder fmod floor_divide",
    }.items()
    for name in aten(names, in_place=True)
}
# Those that set the pace of a compiled kernel, however few bytes it moves. The dearest is first.
DEAR = dict.fromkeys(("sin", "cos"), "compiled sincos")
DEAR |= {name: _KINDS[f"aten::{name}"] for name in ("mish", "softplus", "gelu_backward")}
DEAR |= dict.fromkeys(("gelu", "erf", "tanh"), "compiled gelu")
ALSO_PER_ELEMENT = re.compile(
    r"aten::(?!linalg|_?ctc)\w*(_pool|_loss|_norm|softmax|upsample|_pad|glu|logsumexp"
    r"|scatter|index_add|index_put|prelu|grid_sampler|cross_entropy|embedding_bag"
    r"|index_fill|diag|polar|_window|unpool|cummax|cummin)"
)


def _promoted(inputs: Sequence[Tensor]) -> str:
    """Floats beat integers, and a tensor with dimensions beats one without."""

    def rank(tensor: Tensor) -> tuple[bool, bool, int]:
        return tensor.dtype.startswith(("fp", "bf")), bool(tensor.sizes), tensor.element_bytes

    return max(inputs, key=rank).dtype


def one_pass(family: str, inputs: Sequence[Tensor], output: Tensor) -> Work:
    """The least work: each input is read once, and the output written."""
    flops = max(tensor.elements for tensor in (*inputs, output))
    return Work(family, flops, stored_bytes(inputs) + output.dense_bytes, output=output)


def _broadcast(call: Call, inputs: Sequence[Tensor]) -> Tensor:
    columns = zip_longest(*(reversed(tensor.sizes) for tensor in inputs), fillvalue=1)
    sizes = tuple(reversed([max(column) if all(column) else 0 for column in columns]))
    is_test = call.name in aten(f"{_COMPARISONS} isnan isinf isneginf logical_not")
    return Tensor(sizes, "bool" if is_test else _promoted(inputs))


def _loops(output: Tensor, inputs: Sequence[Tensor]) -> list[tuple[int, list[int]]]:
    """TensorIterator's loops, innermost first: each one's size, and every operand's stride.

    Neighbouring dimensions merge where every operand runs on from one into the next.
    """
    axes = [-axis for axis in range(1, len(output.sizes) + 1) if output.sizes[-axis] > 1]
    operands = [(t.sizes, t.all_strides) for t in (output, *inputs)]
    by_axis = [
        ([own[a] if -a <= len(sizes) and sizes[a] > 1 else 0 for sizes, own in operands], a)
        for a in axes
    ]
    loops: list[tuple[int, list[int]]] = []
    for strides, axis in sorted(by_axis):
        if loops and strides == [loops[-1][0] * stride for stride in loops[-1][1]]:
            loops[-1] = loops[-1][0] * output.sizes[axis], loops[-1][1]
        else:
            loops.append((output.sizes[axis], strides))
    return loops


def iterated(name: str, inputs: Sequence[Tensor], output: Tensor) -> KernelCall:
    """The kernel that TensorIterator picks. Wide loads need operands of one layout and dtype."""
    # A Python number is recorded as a tensor without dimensions, but is no operand.
    inputs = [t for t in inputs if t.sizes or t.dtype not in ("fp64", "int64")]
    elements, traffic_bytes = output.elements, stored_bytes(inputs) + output.dense_bytes
    loops = _loops(output, inputs)
    casts = len({t.dtype for t in (output, *inputs) if t.sizes} - {"bool"}) > 1
    if len(loops) <= 1 and all(stride == 1 for _, strides in loops for stride in strides):
        kind = _KINDS.get(name, "copy")
        if casts and len(inputs) > 1:
            kind = "strided: mixed dtypes"
        elif casts and inputs[0].element_bytes < output.element_bytes:
            kind = "strided: widening"
        if ":" in kind:
            return launch(kind, elements, traffic_bytes)
        return KernelCall(kind, 0, traffic_bytes, kernel=Elementwise(kind, elements))
    size, strides = loops[0]
    # A warp's loads along a strided dimension each fetch a sector of their own.
    apart = [s * t.element_bytes for s, t in zip(strides[1:], inputs, strict=True) if s > 1]
    if apart:
        sectors = sum(min(size, _WARP) * min(gap / _SECTOR_BYTES, 1) for gap in apart) / _WARP
        # Neighbouring warps find them in L1, the less often the longer the loop is.
        sectors *= min(size / _CACHED_ROWS, 1) ** 0.5
        kind = "strided: transposed" + (" far" if size > _CACHED_ROWS else "")
        return launch(kind, elements, traffic_bytes, steps=elements * sectors)
    kind = "strided: casting" if casts else f"strided: {_size_name(output)}"
    return launch(kind, elements, traffic_bytes, steps=elements * len(loops))


def _size_name(tensor: Tensor) -> str:
    return "wide" if tensor.element_bytes > 2 else "narrow"


def made_contiguous(call: Call, *tensors: Tensor) -> list[KernelCall]:
    """The copies that an operator makes first, where its kernel takes only contiguous tensors."""
    loose = [tensor for tensor in tensors if call.followed and not tensor.is_contiguous]
    return [iterated("", [tensor], tensor.resized(tensor.sizes)) for tensor in loose]


def filled(tensor: Tensor) -> KernelCall:
    return launch("strided: fill", tensor.elements, tensor.dense_bytes)


def _laid_out(output: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """A new result's dimensions are in the order of the first input of its size."""
    like = next((t for t in inputs if t.sizes == output.sizes and all(t.all_strides)), output)
    order = sorted(range(len(like.sizes)), key=like.all_strides.__getitem__)
    strides = {axis: prod(like.sizes[a] for a in order[:i]) for i, axis in enumerate(order)}
    return replace(output, strides=tuple(strides[axis] for axis in range(len(order))))


def pointwise(call: Call) -> Work:
    inputs = call.tensors(range(POINTWISE[call.name]))
    output = laid_out = inputs[0] if inputs else call.tensor(0)
    if not call.name.endswith("_") or call.name.endswith("__"):
        output = call.results[0] if call.results else _broadcast(call, inputs)
        laid_out = output if call.results else _laid_out(output, inputs)
    work = one_pass("pointwise", inputs, output).run_as(iterated(call.name, inputs, laid_out))
    if call.name == "aten::masked_fill" and call.followed:  # it fills a clone
        return work.with_helpers(iterated("", inputs[:1], laid_out))
    return work


def dropout(call: Call) -> Work:
    """It draws a random number for each element, and writes a mask of bytes too."""
    x = call.tensor(0)
    work = one_pass("pointwise", [x], x.resized(x.sizes))
    return work.run_as(launch("activation: dropout", x.elements, work.traffic_bytes + x.elements))


def per_element(call: Call) -> Work:
    """Any operator that reads its inputs and writes its results once, where those are known."""
    outputs, inputs = call.outputs(), call.inputs()
    flops = max(tensor.elements for tensor in (*inputs, *outputs))
    return Work("pointwise", flops, stored_bytes(inputs) + stored_bytes(outputs), output=outputs[0])


def fourier(call: Call) -> Work:
    """cuFFT passes over the signal once for each axis. Real signals take half of 5 n log2 n."""
    x, kind = call.tensor(0, range(1, 17)), call.name[-3:]
    sizes, axes = list(x.sizes), [axis % len(x.sizes) for axis in call.numbers(1) or [-1]]
    if kind == "c2r":
        sizes[axes[-1]] = max([*call.numbers(3), 1])
    elements, lengths = prod(sizes), [sizes[axis] for axis in axes]
    moved_bytes = 2 * elements * x.element_bytes // (2 if kind == "c2r" else 1)
    flops = (5 if kind == "c2c" else 2.5) * elements * log2(max(prod(lengths), 1))
    passes = len(axes) + sum(length > _LONGEST_FFT for length in lengths)
    each = launch("fourier: pass", elements, moved_bytes)
    # A further pass scales the result, and one copies the input that an inverse would overwrite.
    more = call.followed * (any(call.numbers(2)) + (kind == "c2r"))
    work = Work("pointwise", flops, moved_bytes, output=call.results[0] if call.results else None)
    return work.run_as(*[each] * passes, *[launch("copy", elements, moved_bytes)] * more)


def compiled(call: Call) -> Work:
    """One of Inductor's kernels, which is passed its inputs and outputs alike.

    Its loads are wide whatever the dtypes and broadcasts. Its name lists the operators in it.
    """
    tensors, outputs = call.inputs() or list(call.results or [call.tensor(0)]), call.results or ()
    elements = max(tensor.elements for tensor in (*tensors, *outputs))
    moved_bytes = stored_bytes(tensors) + stored_bytes(outputs)
    plain = "copy" if "_poi_" in call.name else "compiled rmsnorm"
    kind = next((kind for name, kind in DEAR.items() if f"_{name}_" in f"{call.name}_"), plain)
    work = Work("compiled", elements, moved_bytes, assumed="each argument is moved once")
    return replace(work, kernel=Elementwise(kind, elements))
