"""Operators that only move or write bytes: copies, fills, lookups and scatters."""

from collections.abc import Sequence

from perfcore.costmodel.aten.call import Call, NoModelError, Tensor, Work, aten, stored_bytes

FILLS = aten("fill_ zero_ normal_ uniform_ bernoulli_")
FACTORIES = aten(
    "zeros ones full arange eye rand randn randint scalar_tensor zeros_like ones_like full_like "
    "rand_like randn_like new_zeros new_ones new_full"
)
COPIES = aten(
    "copy clone _to_copy stack flip roll repeat constant_pad_nd slice_backward select_backward"
)
GATHERS = aten("embedding index index_select gather take")
SCATTERS = aten("index_put_ index_copy_ scatter_")


def _work(read: Sequence[Tensor], output: Tensor, more_bytes: int = 0) -> Work:
    elements = max(tensor.elements for tensor in (*read, output))
    traffic_bytes = stored_bytes(read) + output.dense_bytes + more_bytes
    return Work("pointwise", elements, traffic_bytes, output=output, only_moves=True)


def fill(call: Call) -> Work:
    return _work([], call.tensor(0))


def factory(call: Call) -> Work:
    return _work([], call.outputs()[0])


def copy_into(call: Call) -> Work:
    return _work([call.tensor(1)], call.tensor(0))


def copy(call: Call) -> Work:
    return _work(call.inputs(), call.outputs()[0])


def gather(call: Call) -> Work:
    """Only the rows that are looked up are read."""
    output, (table, *indices) = call.outputs()[0], call.inputs()
    return _work(indices, output, min(table.stored_bytes, output.dense_bytes))


def scatter(call: Call) -> Work:
    """Only the rows that are named are written."""
    target, values = call.outputs()[0], call.tensors()[-1]
    return _work(call.inputs()[1:], Tensor(values.sizes, target.dtype, None, target.storage))


def concatenation(call: Call) -> Work:
    """A trace does not record a list's dtype, but the kernel's name holds its size."""
    if call.results:
        return copy(call)
    parts = call.at(0)
    if not isinstance(parts, list) or not parts or call.element_bytes is None:
        raise NoModelError("the shapes of a list of tensors are not recorded")
    elements = sum(part.elements for part in parts)
    return Work("pointwise", elements, 2 * elements * call.element_bytes, only_moves=True)
