"""sort, topk and scans, as the passes that PyTorch's and CUB's kernels make over each row."""

from collections.abc import Callable
from dataclasses import replace
from math import prod

from perfcore.costmodel.aten.call import Call, Tensor, Work, aten, launch, looped
from perfcore.costmodel.aten.elementwise import made_contiguous, one_pass
from perfcore.costmodel.counts.matmul import ceil_div, round_up
from perfcore.costmodel.kernels import KernelCall

_INDEX_BYTES = 8
_WIDEST_IN_BLOCK = 4096  # a longer row goes to CUB's radix sort, through DRAM
_SORTED_ALONE = 1_000_000  # from this width, each row has kernels of its own
# topk spreads each row over several blocks: from this many rows, at this width.
_SPREAD_FROM = {4001: 400, 800: 800, 200: 3000, 81: 5000, 41: 8000, 21: 10_000, 0: 20_000}


def _rows(x: Tensor, axis: list[int]) -> tuple[int, int]:
    """How many there are, and their width."""
    width = max(x.sizes[(axis or [-1])[0] % len(x.sizes)], 1) if x.sizes else 1
    return x.elements // width, width


def _sorted(rows: int, width: int, key_bytes: int, *, stable: bool = False) -> list[KernelCall]:
    elements = rows * width
    moved_bytes = 2 * elements * (key_bytes + _INDEX_BYTES)
    if width <= _WIDEST_IN_BLOCK:  # a bitonic sort, or from 33 on 4 bits at a time
        lanes = next(size for size in (32, 128, 1024, 2048, 4096)[stable:] if size >= width)
        kind = "sorting: " + {32: "bitonic", 128: "short rows"}.get(lanes, "rows")
        steps = rows * lanes * key_bytes * (lanes > 32)
        return [launch(kind, rows * lanes, moved_bytes, steps=steps)]
    if rows >= 128 and width < _SORTED_ALONE:  # a block for each row, 6 bits at a time
        each = launch("sorting: segments", elements, moved_bytes, blocks=rows)
        return [each] * ceil_div(8 * key_bytes, 6)
    # 8 bits at a time. A few rows are sorted as one, and then by their row numbers.
    parts, passes = (rows, key_bytes) if width >= _SORTED_ALONE else (1, key_bytes + 2 * (rows > 1))
    each = launch("sorting: radix pass", elements / parts, moved_bytes / parts)
    counting = launch("sorting: histogram", elements / parts, elements * key_bytes / parts)
    return [counting, *[each] * passes] * parts


def _work(x: Tensor, kept: int) -> Work:
    work = one_pass("reduction", [x], x.resized([kept]))
    return replace(work, traffic_bytes=work.traffic_bytes + kept * _INDEX_BYTES)


def sort(call: Call) -> Work:
    x = call.tensor(0)
    rows, width = _rows(x, call.numbers(len(call.arguments) - 2))
    stable = len(call.arguments) > 3 and any(call.numbers(1))
    work = _work(x, x.elements).run_as(*_sorted(rows, width, x.element_bytes, stable=stable))
    if width <= _WIDEST_IN_BLOCK:  # it numbers the elements of a copy, and sorts that in place
        numbering = launch("strided: wide", x.elements, x.elements * _INDEX_BYTES)
        copying = launch("copy", x.elements, 2 * x.dense_bytes)
        return work.with_helpers(*[numbering, copying] * call.followed)
    spare_bytes = x.dense_bytes + 2 * x.elements * _INDEX_BYTES  # the numbers, and CUB's buffers
    return work.with_helpers(workspace_bytes=spare_bytes)


def topk(call: Call) -> Work:
    """A radix select finds the kth value, and a last pass collects those above it."""
    x, (k, *_) = call.tensor(0), call.numbers(1) or [1]
    rows, width = _rows(x, call.numbers(2))
    work = _work(x, rows * (k := max(k, 0)))
    if width >= next(least for count, least in _SPREAD_FROM.items() if rows >= count):
        counting = launch("sorting: count digits", x.elements, x.dense_bytes, steps=1024 * rows)
        summing = looped("sorting: sum counts", 1, min(width / 1024, 1024), 0)
        kernels = [counting, summing] * x.element_bytes
        kernels += [launch("sorting: collect", x.elements, work.traffic_bytes)]
    else:
        steps = rows * round_up(width, 32)
        kernels = [
            looped("sorting: select", rows, ceil_div(width, 1024), work.traffic_bytes, steps)
        ]
    if k > 1 and call.numbers(4) != [0]:
        kernels += _sorted(rows, k, x.element_bytes)
    return work.run_as(*kernels, *made_contiguous(call, x))


def scan(call: Call) -> Work:
    """CUB scans a vector, 16 to 512 threads each row, and one thread each column."""
    x, (axis, *_) = call.tensor(0), call.numbers(1) or [-1]
    work = one_pass("pointwise", [x], call.results[0] if call.results else x.resized(x.sizes))
    length, *inner = x.sizes[axis % len(x.sizes) :] if x.sizes else (1,)
    if length == x.elements or not x.elements:
        return work.run_as(launch("scan: vector", x.elements, work.traffic_bytes))
    rows, columns = x.elements // length, prod(inner)
    if inner:
        blocks = rows // columns * ceil_div(columns, 512)
        return work.run_as(looped("scan: columns", blocks, length, work.traffic_bytes, x.elements))
    # The threads of a row, as a power of two. Under very many short rows, torch's unsigned
    # arithmetic wraps round, and gives each row a whole block.
    power = (9 + (length - 1).bit_length() - (rows - 1).bit_length()) // 2
    power = 9 if power < 0 else min(max(power, 4), 9)
    blocks, turns = ceil_div(rows, 512 >> power), ceil_div(length, 2 << power) * (power + 1)
    return work.run_as(looped("scan: rows", blocks, turns, work.traffic_bytes))


FORMULAS: dict[str, Callable[[Call], Work]] = {
    "aten::sort": sort,
    "aten::topk": topk,
    **dict.fromkeys(aten("cumsum cumprod", in_place=True), scan),
}
