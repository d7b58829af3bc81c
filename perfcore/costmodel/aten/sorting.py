"""sort and topk, as the passes that PyTorch's kernels make over each row.

Neither was timed. A pass over an element is priced as the index arithmetic of `flip`.
"""

from collections.abc import Callable
from dataclasses import replace

from perfcore.costmodel.aten.call import Call, Tensor, Work, launch, padded
from perfcore.costmodel.aten.elementwise import made_contiguous, one_pass
from perfcore.costmodel.kernels import KernelCall

_PASS = "indexing: flip"
_INDEX_BYTES = 8
_WIDEST_IN_BLOCK = 4096  # a longer row goes to CUB's radix sort, through DRAM
_SELECT_PASSES = 10  # eight of two bits to find the kth value, and two to collect the rest
# topk spreads each row over several blocks: from this many rows, at this width.
_SPREAD_FROM = {4001: 400, 800: 800, 200: 3000, 81: 5000, 41: 8000, 21: 10_000, 0: 20_000}


def _rows(x: Tensor, axis: list[int]) -> tuple[int, int]:
    """How many there are, and their width."""
    width = max(x.sizes[(axis or [-1])[0] % len(x.sizes)], 1) if x.sizes else 1
    return x.elements // width, width


def _sorted(rows: int, width: int, key_bytes: int) -> list[KernelCall]:
    elements = rows * width
    pair_bytes = elements * (key_bytes + _INDEX_BYTES)
    if width <= _WIDEST_IN_BLOCK:  # a bitonic or merge sort, or from 129 on 4 bits at a time
        lanes = next(size for size in (32, 128, 1024, 2048, 4096) if size >= width)
        passes = lanes.bit_length() - 1 if lanes <= 128 else 2 * key_bytes
        return [launch(_PASS, rows * lanes * passes, 2 * pair_bytes, blocks=rows)]
    # 8 bits at a time. Under 128 rows are sorted as one, and then by their row numbers.
    passes = key_bytes + (1 < rows < 128)
    each = launch(_PASS, elements, 2 * pair_bytes, blocks=-(-elements // _WIDEST_IN_BLOCK))
    return [*[each] * passes, launch(_PASS, elements, elements * key_bytes)]  # and a histogram


def _work(x: Tensor, kept: int) -> Work:
    work = one_pass("reduction", [x], x.resized([kept]))
    return replace(work, traffic_bytes=work.traffic_bytes + kept * _INDEX_BYTES)


def sort(call: Call) -> Work:
    x = call.tensor(0)
    rows, width = _rows(x, call.numbers(len(call.arguments) - 2))
    work = _work(x, x.elements)
    numbering = launch("strided: fill", x.elements, x.elements * _INDEX_BYTES)
    work = work.run_as(*_sorted(rows, width, x.element_bytes), numbering)
    if width <= _WIDEST_IN_BLOCK:  # it sorts a copy in place
        return work.with_helpers(*[launch("copy", x.elements, 2 * x.dense_bytes)] * call.followed)
    spare_bytes = x.dense_bytes + 2 * x.elements * _INDEX_BYTES  # the numbers, and CUB's buffers
    return work.with_helpers(workspace_bytes=spare_bytes)


def topk(call: Call) -> Work:
    x, (k, *_) = call.tensor(0), call.numbers(1) or [1]
    rows, width = _rows(x, call.numbers(2))
    work = _work(x, rows * k)
    if width >= next(least for count, least in _SPREAD_FROM.items() if rows >= count):
        kernels = [launch(_PASS, x.elements, x.dense_bytes)] * (x.element_bytes + 1)
    else:
        elements = rows * padded(width, 32) * _SELECT_PASSES
        kernels = [launch(_PASS, elements, work.traffic_bytes, blocks=rows)]
    if k > 1 and call.numbers(4) != [0]:
        kernels += _sorted(rows, k, x.element_bytes)
    return work.run_as(*kernels, *made_contiguous(call, x))


FORMULAS: dict[str, Callable[[Call], Work]] = {"aten::sort": sort, "aten::topk": topk}
