"""A shape from a trace, as a command or a page that measures it."""

from collections.abc import Mapping
from typing import Any

from perfcore.errors import InputError
from perfcore.experiments import registry
from perfcore.results.types import Params

_STEP = 8
_STEPS_AROUND = 5


def _checked(link: Mapping[str, Any] | None) -> Params | None:
    """None where the experiment does not take that size or dtype."""
    if link is None:
        return None
    experiment = registry.find(link["name"])
    try:
        return {name: experiment.param(name).parse(v) for name, v in link["params"].items()}
    except InputError:
        return None


def command(link: Mapping[str, Any] | None) -> str | None:
    if not (link and (params := _checked(link))):
        return None
    words = (f"{name}={str(value).lower()}" for name, value in params.items())
    return f"perfcore run {link['name']} {' '.join(words)}"


def page_settings(link: Mapping[str, Any] | None) -> Params | None:
    """A matmul opens on a sweep around its misaligned size, so that the cliff shows."""
    params = _checked(link)
    if not (link and params and link["name"] == "matmul"):
        return params
    axis = "k" if params["k"] % _STEP and not params["n"] % _STEP else "n"
    middle, reach = params[axis] // _STEP * _STEP, _STEP * _STEPS_AROUND
    largest = registry.find("matmul").param(axis).high
    sweep = {
        "start": max(_STEP, middle - reach),
        "stop": min(largest, middle + reach),
        "step": _STEP,
    }
    return params | {"axis": axis} | sweep
