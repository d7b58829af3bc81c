"""Operators that only move or write bytes: copies, fills, lookups and scatters."""

from collections.abc import Sequence
from dataclasses import replace

from perfcore.costmodel.aten.call import (
    Call,
    NoModelError,
    Tensor,
    Work,
    aten,
    launch,
    looped,
    stored_bytes,
)
from perfcore.costmodel.aten.elementwise import filled, iterated
from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.costmodel.kernels import KernelCall

_WHOLE_ROW = 8  # elements under one index, from which they are copied with wide loads
_UNSORTED_ROWS = 3072  # up to here, an embedding's gradient is summed without a sort

FILLS = aten("fill_ zero_ normal_ uniform_ bernoulli_ exponential_ random_")
FACTORIES = aten(
    "zeros ones full arange eye rand randn randint scalar_tensor zeros_like ones_like full_like "
    "rand_like randn_like randint_like new_zeros new_ones new_full linspace logspace normal "
    "bernoulli triu_indices tril_indices"
)
COPIES = aten("copy clone _to_copy repeat constant_pad_nd slice_backward select_backward")
SHIFTS = aten("flip roll")
GATHERS = aten("embedding index index_select gather take")
SCATTERS = aten("index_copy scatter scatter_add scatter_reduce index_add", in_place=True)
INDEX_PUTS = aten("index_put _index_put_impl", in_place=True)


def _work(read: Sequence[Tensor], output: Tensor, more_bytes: int = 0) -> Work:
    elements = max(tensor.elements for tensor in (*read, output))
    traffic_bytes = stored_bytes(read) + output.dense_bytes + more_bytes
    return Work("pointwise", elements, traffic_bytes, output=output, only_moves=True)


def _written(call: Call, output: Tensor) -> Work:
    random = launch("activation: random", output.elements, output.dense_bytes)
    is_random = any(word in call.name for word in ("rand", "normal", "uniform", "bern", "exp"))
    return _work([], output).run_as(random if is_random else filled(output))


def fill(call: Call) -> Work:
    return _written(call, call.tensor(0))


def factory(call: Call) -> Work:
    return _written(call, call.outputs()[0])


def copy_into(call: Call) -> Work:
    target, source = call.tensor(0), call.tensor(1)
    return _work([source], target).run_as(iterated("", [source], target))


def copy(call: Call) -> Work:
    output, source = call.outputs()[0], call.tensor(int(call.name == "aten::copy"))
    work = _work(call.inputs(), output)
    if call.name == "aten::repeat":
        moved = launch(
            "strided: narrow", output.elements, work.traffic_bytes, steps=2 * output.elements
        )
        return work.run_as(moved)
    if source.sizes == output.sizes:
        return work.run_as(iterated("", [source], output))
    # A larger result is filled first, and then a part of it is copied into.
    same_axes = len(source.sizes) == len(output.sizes)
    part = replace(output, sizes=source.sizes, strides=output.strides if same_axes else None)
    return work.run_as(iterated("", [source], part), filled(output))


def shift(call: Call) -> Work:
    """`roll` makes a pass for each dimension. A trace lists the last as the call itself."""
    x, name = call.tensor(0), call.name.removeprefix("aten::")
    work = _work([x], x.resized(x.sizes))
    passes = len(call.numbers(2)) if name == "roll" and call.followed else 1
    return work.run_as(
        *[launch(f"indexing: {name}", x.elements, work.traffic_bytes)] * max(passes, 1)
    )


def _gathered(call: Call) -> tuple[Tensor, list[Tensor], Tensor]:
    """The table, the indices and the result, which a trace leaves to be worked out."""
    table, *indices = call.inputs() or [call.tensor(0)]
    if call.results or call.name not in aten("gather index_select") or not indices:
        return table, indices, call.outputs()[0]
    sizes = list(indices[0].sizes if call.name == "aten::gather" else table.sizes)
    if call.name == "aten::index_select" and sizes:
        sizes[(call.numbers(1) or [0])[0] % len(sizes)] = indices[0].elements
    return table, indices[:1], table.resized(sizes)


def gather(call: Call) -> Work:
    """Only the rows that are looked up are read."""
    table, indices, output = _gathered(call)
    work = _work(indices, output, min(table.stored_bytes, output.dense_bytes))
    rows = max((index.stored_bytes // index.element_bytes for index in indices), default=0)
    along_rows = call.name == "aten::gather" and any(s for t in indices for s in t.all_strides[-1:])
    along_rows |= call.name == "aten::index_select" and call.numbers(1) in (
        [-1],
        [len(table.sizes) - 1],
    )
    if along_rows or rows * _WHOLE_ROW > output.elements:  # each element has an index of its own
        return work.run_as(launch("indexing: elements", output.elements, work.traffic_bytes))
    return work.run_as(
        launch("indexing: rows", output.elements, work.traffic_bytes, steps=32 * rows)
    )


def bags(call: Call) -> Work:
    """Each index's row is read, and only each bag's sum is written."""
    table, indices, count = call.tensor(0, range(2, 3)), call.tensor(1), call.tensor(2).elements
    rows, output = (table.resized((n, table.sizes[1])) for n in (indices.elements, count))
    work = _work([indices], output, min(table.stored_bytes, rows.dense_bytes))
    blocks, turns = ceil_div(output.elements, 256), indices.elements / max(count, 1)
    return work.run_as(looped("indexing: bags", blocks, turns, work.traffic_bytes, output.elements))


def bags_backward(call: Call) -> Work:
    """As an embedding's gradient, in which each index has its bag's row."""
    gradient, indices = call.tensor(0, range(2, 3)), call.tensor(1)
    count = (call.numbers(5 if "dense" in call.name else 6) or [0])[0]
    rows, table = (gradient.resized((n, gradient.sizes[1])) for n in (indices.elements, count))
    work, steps = _work([gradient, indices], table), 32 * indices.elements
    summing = launch("indexing: bag sums", rows.elements, work.traffic_bytes, steps=steps)
    sorting = [launch("indexing: sort", indices.elements, steps)] * (
        indices.elements > _UNSORTED_ROWS
    )
    return work.run_as(summing, *sorting, *[filled(table)] * call.followed)


def scatter(call: Call) -> Work:
    """Only the rows that are named are written, by atomic adds where they may repeat."""
    target, values = call.tensor(0), call.tensors()[-1]
    work = _work(call.inputs()[1:], target.resized(values.sizes))
    kind = "indexing: atomic" + (" fp32" if target.element_bytes > 2 else "")
    if "reduce" in call.name:
        kind = "indexing: compare and swap"
    elif "add" not in call.name:
        kind = "indexing: scatter"
    kernels = [launch(kind, values.elements, work.traffic_bytes)]
    if call.name in INDEX_PUTS and any(call.numbers(3)):
        rows = values.elements // max(values.sizes[-1], 1) if values.sizes else 1
        kernels = _sorted_sum(values, rows, target.sizes[0] if target.sizes else 1, "put")
    if not call.name.endswith("_"):
        kernels.append(iterated("", [target], target.resized(target.sizes)))
    return work.run_as(*kernels)


def _sorted_sum(values: Tensor, rows: int, table_rows: int, name: str) -> list[KernelCall]:
    """Rows with equal indices are sorted together and added up, so that no atomics are needed."""
    distinct = min(rows, table_rows) * values.elements / max(rows, 1)
    moved_bytes = values.dense_bytes + distinct * values.element_bytes
    if name == "put":  # a block adds up all the rows of one index; its latency includes the sort
        blocks = min(rows, table_rows)
        return [launch("indexing: put sum", values.elements, moved_bytes, blocks=blocks)]
    if rows <= _UNSORTED_ROWS:
        return [launch("indexing: few rows", rows * 32, moved_bytes, blocks=1)]
    summing = launch("indexing: embedding sum", values.elements, moved_bytes, steps=distinct)
    return [summing, launch("indexing: sort", rows, 32 * rows)]


def embedding_backward(call: Call) -> Work:
    gradient, indices, (rows, *_) = (
        call.tensor(0, range(1, 17)),
        call.tensor(1),
        call.numbers(2) or [0],
    )
    if rows < 1:
        raise NoModelError("the size of its table is not recorded")
    table = gradient.resized((rows, gradient.sizes[-1]))
    touched = gradient.resized((min(rows, indices.elements), gradient.sizes[-1]))
    work = _work([gradient, indices], table if call.followed else touched)
    work = work.run_as(*_sorted_sum(gradient, indices.elements, rows, "embedding"))
    return work.with_helpers(filled(table)) if call.followed else work


def concatenation(call: Call) -> Work:
    """A trace does not record a list's dtype, but the kernel's name holds its size."""
    parts = call.at(0)
    if not isinstance(parts, list) or not parts or not (call.results or call.element_bytes):
        raise NoModelError("the shapes of a list of tensors are not recorded")
    elements = sum(part.elements for part in parts)
    work = Work("pointwise", elements, 2 * elements * (call.element_bytes or 0), only_moves=True)
    if call.results:
        work = _work(parts, call.results[0])
    parts = [part for part in parts if part.elements]
    kind = "indexing: cat"
    if not all(part.is_contiguous for part in parts):
        kind += " channels last" if all(part.is_channels_last for part in parts) else " strided"
    # Every part gets as many blocks as the largest needs.
    idle = len(parts) * max((part.elements for part in parts), default=0) - elements
    return work.run_as(launch(kind, elements, work.traffic_bytes, steps=idle))
