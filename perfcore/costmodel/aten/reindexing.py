"""Rarer operators that make one pass, in which each thread works out indices of its own."""

from collections.abc import Callable
from math import log2, prod

from perfcore.costmodel.aten.call import Call, Work, aten, launch, looped, stored_bytes

_PADS = " ".join(f"{way}_pad{axes}d" for way in ("reflection", "replication") for axes in "123")


def _padded(call: Call) -> float:
    x, pads = call.tensor(0), call.numbers(1)
    sides = zip(reversed(x.sizes), pads[::2], pads[1::2], strict=False)
    return x.elements * prod(1 + (before + after) / max(side, 1) for side, before, after in sides)


def _unfolded(call: Call) -> float:
    return call.tensor(0).elements * abs(prod(call.numbers(1))) / max(prod(call.numbers(4)), 1)


def _folded(call: Call) -> float:
    return prod(call.tensor(0).sizes[:-1]) * prod(call.numbers(1)) / max(prod(call.numbers(2)), 1)


def _like(index: int, times: float = 1) -> Callable[[Call], float]:
    return lambda call: call.tensor(index).elements * times


# The kind of kernel, and the elements that it writes, which a trace does not record.
_KINDS: dict[str, tuple[str, Callable[[Call], float]]] = {
    name: (f"one pass: {kind}", written)
    for names, kind, written in [
        (_PADS, "padding", _padded),
        (_PADS.replace(" ", "_backward ") + "_backward", "padding backward", _like(1)),
        ("pixel_shuffle pixel_unshuffle channel_shuffle", "padding", _like(0)),
        ("tril triu tril_ triu_", "triangle", _like(0)),
        ("glu", "glu", _like(0, 0.5)),
        ("glu_backward", "glu backward", _like(1)),
        ("_prelu_kernel_backward", "prelu backward", _like(0, 2)),
        ("_weight_norm_interface _weight_norm_interface_backward", "weight norm", _like(0)),
        ("im2col", "unfold", _unfolded),
        ("col2im", "fold", _folded),
        ("unfold_backward", "fold windows", lambda call: prod(call.numbers(1))),
        ("histc", "histogram", _like(0, 0)),
        ("bucketize", "search", _like(0, 2)),
        ("searchsorted", "search", _like(1, 2)),
    ]
    for name in aten(names)
}


def reindexed(call: Call) -> Work:
    (kind, written), x = _KINDS[call.name], call.tensor(0)
    elements = max(written(call), x.elements)
    read = [x] if "_pad" in call.name else call.tensors()  # their gradients take a shape alone
    moved_bytes = stored_bytes(read) + round(written(call)) * x.element_bytes
    kernels = [launch(kind, elements, moved_bytes)]
    if kind.endswith("weight norm"):
        kernels = [launch(kind, elements, moved_bytes, blocks=prod(x.sizes[:1]))]
    elif kind.endswith("search"):  # by halving
        edges = call.tensor(int(call.name == "aten::bucketize")).sizes[-1:]
        kernels = [launch(kind, written(call) * log2(max(prod(edges), 2)), moved_bytes)]
    elif kind.endswith("unfold") and len(x.sizes) == 4 and x.elements:  # an image at a time
        kernels = [launch(kind, elements / x.sizes[0], moved_bytes / x.sizes[0])] * x.sizes[0]
    output = call.results[0] if call.results else None
    return Work("pointwise", elements, moved_bytes, output=output).run_as(*kernels)


def suppression(call: Call) -> Work:
    """NMS compares every pair of boxes, and then one block walks down the list."""
    boxes = call.tensor(0, range(2, 3)).sizes[0]
    walk = looped("one pass: suppression", 1, boxes, mask_bytes := boxes**2 // 8)
    return Work("pointwise", boxes**2, mask_bytes).run_as(walk)


FORMULAS = {**dict.fromkeys(_KINDS, reindexed), "torchvision::nms": suppression}
