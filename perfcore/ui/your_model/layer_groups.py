"""A module tree as a few bars: repeated layers merged, and the heavy ones opened."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from perfcore.modules.results import Part

OUTSIDE = "outside any layer"  # the model's own operators, its loss and the optimizer
OWN = "own operators"
WHOLE = "the model"  # where it has no layers inside it

_OPENED_SHARE = 0.15  # a group with more of the whole is shown as its children
_SUMMED = (
    "parameters",
    "calls",
    "flops",
    "traffic_bytes",
    "roofline_s",
    "predicted_s",
    "predicted_backward_s",
    "activation_bytes",
    "time_s",
)


def summed(name: str, type: str, parts: Sequence[Part], less: Sequence[Part] = ()) -> Part:
    """A figure that none of the `parts` has stays unknown."""
    figures = {}
    for field in _SUMMED:
        added, taken = (
            [value for part in each if (value := getattr(part, field)) is not None]
            for each in (parts, less)
        )
        figures[field] = max(sum(added) - sum(taken), 0) if added else None
    return replace(Part(name, type), **figures)  # type: ignore[arg-type]


def _step(part: Part) -> str:
    return part.name.rpartition(".")[2]


def lacks_layers(layers: Sequence[Part]) -> bool:
    """Whether there is a profile that tells no layer from another, as that of a compiled step."""
    return bool(layers[1:] and layers[0].time_s) and not any(each.time_s for each in layers[1:])


def layer_groups(layers: Sequence[Part], quantity: str) -> list[Part]:
    """Groups in the model's order, which add up to the whole. `quantity` is a field of `Part`.

    Numbered siblings of one class become one group, such as `blocks.*.attention`.
    """
    if len(layers) < 2:
        return [replace(each, name=WHOLE) for each in layers]
    if lacks_layers(layers):
        layers = [replace(layers[0], time_s=None), *layers[1:]]
    children = defaultdict(list)
    for layer in layers[1:]:
        children[layer.name.rpartition(".")[0]].append(layer)
    heavy = _OPENED_SHARE * getattr(layers[0], quantity)

    def opened(path: str, members: Sequence[Part]) -> Iterator[Part]:
        whole = summed(path or OUTSIDE, members[0].type, members)
        inner = [child for member in members for child in children[member.name]]
        if not inner or (path and getattr(whole, quantity) <= heavy):
            yield whole
            return
        alike = defaultdict(list)
        for child in inner:
            alike["*" if _step(child).isdecimal() else _step(child), child.type].append(child)
        for same in alike.values():
            step = _step(same[0]) if len({*map(_step, same)}) == 1 else "*"
            yield from opened(f"{path}.{step}" if path else step, same)
        own = summed(whole.name, OWN if path else "", members, less=inner)
        if own.calls:
            yield own

    return list(opened("", layers[:1]))


def label(part: Part) -> str:
    """A group's path, with its class."""
    return f"{part.name} ({part.type})" if part.type else part.name
