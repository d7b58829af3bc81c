"""A user's function that returns a model and its inputs. Its arguments are the parameters."""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from perfcore.errors import quoted
from perfcore.experiments.spec import Param
from perfcore.modules.setup import Setup, batch_name
from perfcore.plugins import loading
from perfcore.plugins.api import Function, ParamNote
from perfcore.plugins.declaration import as_param, help_text
from perfcore.plugins.outline import REQUIRED, LiteralParam, Outline
from perfcore.plugins.snapshot import MAIN, PluginError, Snapshot, place
from perfcore.results.types import Params


@dataclass(frozen=True)
class ModelFunction:
    outline: Outline
    function: Function
    spellings: Mapping[str, str]  # each parameter as the function spells it
    meanings: Mapping[str, Mapping[str, Any]]  # the value behind each choice

    def __call__(self, params: Params, setup: Setup, device: torch.device) -> Any:
        given = {
            name: self.meanings[name].get(params[name], params[name]) for name in self.spellings
        }
        if "larger_batch" in setup.changes:
            if (batch := batch_name(given)) is None:
                raise PluginError(
                    f"{self.outline.place}: larger_batch needs an argument named batch"
                )
            given[batch] *= 2
        keywords = {self.spellings[name]: value for name, value in given.items()}
        if "device" in inspect.signature(self.function).parameters:
            keywords["device"] = device
        return self.function(**keywords)


def _param(spelling: str, default: Any) -> tuple[Param, dict[str, Any]] | None:
    """None for an argument that no text can give, which keeps its default."""
    note = default if isinstance(default, ParamNote) else ParamNote(default)
    with suppress(ValueError):
        return as_param(spelling, note)
    value = REQUIRED if note.default is inspect.Parameter.empty else note.default
    if isinstance(value, int | float | str | None):
        return LiteralParam(spelling.lower(), spelling, value, help_text(note.help)), {}
    return None


def find(snapshot: Snapshot, name: str, limit_s: float = 120.0) -> ModelFunction:
    loading.activate(snapshot, limit_s)
    found, file = vars(sys.modules[MAIN]), snapshot.path.name
    if not inspect.isfunction(code := inspect.unwrap(function := found.get(name))):  # type: ignore[arg-type]
        own = [n for n, f in found.items() if inspect.isfunction(f) and f.__module__ == MAIN]
        others = ", ".join(each for each in own if not each.startswith("_")) or "none"
        raise PluginError(f"{file} has no function {quoted(name)}; it has {others}")
    assert function is not None
    params, spellings, meanings = [], {}, {}
    for spelling, argument in inspect.signature(function).parameters.items():
        is_named = argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        if is_named and spelling != "device" and (made := _param(spelling, argument.default)):
            params.append(param := made[0])
            spellings[param.name], meanings[param.name] = spelling, made[1]
    where = place(code.__code__.co_filename, code.__code__.co_firstlineno)
    outline = Outline(name, help_text(function.__doc__), (*params,), (), where)
    return ModelFunction(outline, function, spellings, meanings)
