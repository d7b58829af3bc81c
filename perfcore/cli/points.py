"""From `name=value` words and a points file to the list of parameter sets."""

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from perfcore.cli.points_file import read_points_file
from perfcore.errors import InputError, quoted
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Experiment, Param, named
from perfcore.experiments.whole_model import MODEL, model_text
from perfcore.hardware.device import Device
from perfcore.llm.configs import load
from perfcore.results.types import Params

MAX_POINTS = 20_000
MAX_PLUGIN_POINTS = 500  # each is counted by running the user's code


def _expand(param: Param, text: str) -> Sequence[Any]:
    if param.is_text and param.name == MODEL.name and ("/" in text or text.endswith(".json")):
        return [param.parse(model_text(load.from_path(Path(text))))]
    if ":" not in text or not param.is_number:
        return [param.parse(text)]
    if isinstance(param, Fractional):
        raise InputError(
            f"{param.name} takes a list such as 0.5,1,2 and no range, got {quoted(text)}"
        )
    parts = text.split(":")
    if len(parts) != 3 or not (parts[2].isdecimal() and len(parts[2]) < 20 and int(parts[2]) > 0):
        raise InputError(
            f"a range of {param.name} is start:stop:step with a step above 0, got {quoted(text)}"
        )
    start, stop = param.parse(parts[0]), param.parse(parts[1])
    if stop < start:
        raise InputError(f"the range {quoted(text)} of {param.name} stops before it starts")
    return range(start, stop + 1, int(parts[2]))


def _require_few(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"that is {count:,} points, and the limit is {most:,}")


def _axes(
    owner: str, params: Sequence[Param], words: Sequence[str], most: int
) -> dict[str, list[Any]]:
    axes = {}
    for word in words:
        name, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"expected name=value, got {quoted(word)}")
        param = named(params, name, f"{owner} has no parameter")
        if param.name in axes:
            raise InputError(f"{param.name} is given twice; write a list as {param.name}=a,b")
        pieces = [_expand(param, piece) for piece in text.split(",")]
        _require_few(sum(map(len, pieces)), most)
        axes[param.name] = list(itertools.chain(*pieces))
    return axes


def grid(
    owner: str,
    params: Sequence[Param],
    arguments: argparse.Namespace,
    most: int,
    only_in_file: Sequence[Param] = (),
) -> Iterator[tuple[str, Params]]:
    """The file's rows in order, each with the product of the lists, last name fastest.

    Each comes after a prefix that locates it in a message. A file's values are still text.
    """
    axes = _axes(owner, params, arguments.values, most)
    lines: dict[str, Params] = {"": {}}
    if arguments.points:
        columns, ignore_extra = [*params, *only_in_file], arguments.ignore_extra_columns
        lines = read_points_file(arguments.points, columns, MAX_POINTS, ignore_extra)
    _require_few(len(lines) * math.prod(map(len, axes.values())), most)
    for where, line in lines.items():
        if both := sorted(line.keys() & axes.keys()):
            raise InputError(f"{both[0]} is both in the points file and on the command line")
        for values in itertools.product(*axes.values()):
            yield where, line | dict(zip(axes, values, strict=True))


@contextmanager
def located(where: str) -> Iterator[None]:
    """Bad input inside names the line of the points file that it came from."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}{error}") from None


def parameter_sets(
    experiment: Experiment, arguments: argparse.Namespace, device: Device
) -> list[Params]:
    most = MAX_PLUGIN_POINTS if isinstance(experiment.name, PluginName) else MAX_POINTS
    sets = []
    for where, given in grid(experiment.name, experiment.params, arguments, most):
        with located(where):
            sets.append(experiment.resolve(given, device))
    # In a list of dtypes, a missing one costs its own rows. Alone, it is a mistake.
    lacking = [device.lacks(params["dtype"]) for params in sets if "dtype" in params]
    if lacking and all(lacking):
        raise InputError(lacking[0])
    return sets
