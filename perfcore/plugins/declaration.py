"""From the API's notes to a checked declaration."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from perfcore import units
from perfcore.dtypes import DTYPES, STORAGE_DTYPES
from perfcore.errors import quoted
from perfcore.experiments.spec import DTYPE, Param, Variant
from perfcore.plugins.api import ExperimentNote, Function, Line, ParamNote, VariantNote
from perfcore.plugins.outline import Outline
from perfcore.plugins.snapshot import PluginError, place
from perfcore.results.types import Measurement, Params

DTYPE_NAMES = {getattr(torch, DTYPES[name].torch_name): name for name in STORAGE_DTYPES}
_MOST_VARIANTS = 8
_LARGEST = 2**40
_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_CHOICE = re.compile(r"[a-z0-9][a-z0-9_+-]{0,31}|[0-9.e-]{1,16}")
# A parameter is a column of every export and a setting in every link, beside these.
_TAKEN = {field.name for field in fields(Measurement)} | {
    *("flops", "traffic_bytes", "predicted_memory_bytes", "flops_origin", "traffic_origin"),
    *("launches", "source", "versions", "predictions", "settings", "variants", "sweep", "token"),
}
_UNIT_ENDINGS = ("_s", "share", "error")


@dataclass(frozen=True)
class Declared:
    outline: Outline
    note: ExperimentNote
    variants: Mapping[str, VariantNote]  # the reference first
    spellings: Mapping[str, str]  # each parameter as its function spells it
    meanings: Mapping[str, Mapping[str, Any]]  # the value behind each choice

    @property
    def reference(self) -> str:
        return next(iter(self.variants))

    def keywords(
        self, function: Function, params: Params, device: torch.device, *, all_kinds: bool = True
    ) -> dict[str, Any]:
        """The parameters that `function` names. A variant gets only its keyword-only ones."""
        values = {
            self.spellings[name]: self.meanings[name].get(value, value)
            for name, value in params.items()
        } | {"device": device}
        try:
            wanted = inspect.signature(function).parameters.values()
        except ValueError:  # one of torch's own functions
            return {}
        if all_kinds and any(each.kind == each.VAR_KEYWORD for each in wanted):
            return values
        names = {each.name for each in wanted if all_kinds or each.kind == each.KEYWORD_ONLY}
        return {name: value for name, value in values.items() if name in names}


@contextmanager
def _at(line: Line) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except (ValueError, TypeError) as error:
        raise PluginError(f"{place(*line)}: {error}") from None


def _name(given: object, kind: str) -> str:
    if not _NAME.fullmatch(name := str(given).lower()):
        raise ValueError(
            f"{quoted(given)} cannot name {kind}: use a letter, then up to 31 letters, digits or _"
        )
    return name


def help_text(text: object) -> str:
    return units.clipped(" ".join(str(text or "").strip().split("\n\n")[0].split()), 200)


def _choice(value: object) -> str:
    text = DTYPE_NAMES.get(value, str(value)) if isinstance(value, torch.dtype) else str(value)
    return text.lower().removeprefix("torch.")


def as_param(spelling: str, note: ParamNote) -> tuple[Param, dict[str, Any]]:
    name, default, cpu_default = _name(spelling, "a parameter"), note.default, note.cpu_default
    choices = note.choices
    if choices is None and isinstance(default, torch.dtype):
        choices = list(dict.fromkeys([*DTYPE_NAMES, default]))
    if name in _TAKEN or name.endswith((*_UNIT_ENDINGS, *(["_bytes"] if choices else []))):
        raise ValueError(f"the name {name} means something else in results or links; rename it")
    meanings = {_choice(value): value for value in choices or ()}
    param = Param(name, spelling, default, help_text(note.help), cpu_default=cpu_default)
    if meanings:
        param = replace(param, default=_choice(default), choices=(*meanings,))
        param = replace(param, cpu_default=None if cpu_default is None else _choice(cpu_default))
        if odd := [c for c in meanings if not _CHOICE.fullmatch(c) or param.parse(c) != c]:
            raise ValueError(f"the choice {quoted(odd[0])} must be one short word or number")
    elif type(default) is int:
        low = min(1, default) if note.low is None else note.low
        high = min(max(2**20, 1024 * default), _LARGEST) if note.high is None else note.high
        if not (type(low) is type(high) is int and 0 <= low <= high <= _LARGEST):
            raise ValueError(f"{spelling} needs whole numbers with 0 <= low <= high <= 2**40")
        param = replace(param, low=low, high=high)
    elif not param.is_flag:
        raise ValueError(
            f"{spelling} needs a default that is a whole number, True, False or a torch dtype, "
            "or perfcore.param(default, choices=[...])"
        )
    if name == "dtype":
        if not meanings or not meanings.keys() <= {*STORAGE_DTYPES}:
            raise ValueError(
                "dtype takes torch's float32, float16 and bfloat16; rename it for more"
            )
        on_cpu = param.cpu_default or ("fp32" if "fp32" in meanings else None)
        param = replace(param, label=DTYPE.label, help=param.help or DTYPE.help, cpu_default=on_cpu)
    on_cpu = None if param.cpu_default is None else param.parse(param.cpu_default)
    return replace(param, default=param.parse(param.default), cpu_default=on_cpu), meanings


def _variant(note: VariantNote) -> Variant:
    if not callable(function := note.function):
        raise TypeError(f"a variant is a function, got {quoted(function)}; a name goes in name=")
    if note.timing not in ("graph", "eager", "host"):
        raise ValueError(f"timing is graph, eager or host, got {quoted(note.timing)}")
    own_name = getattr(function, "__name__", type(function).__name__)
    if note.name is None and own_name == "<lambda>":
        raise ValueError("give the lambda a name=")
    name = _name(note.name or own_name, "a variant")
    if hasattr(function, "_torchdynamo_orig_callable"):
        meaning = f"{own_name} under torch.compile"
        return Variant(name, meaning, note.timing, compiles=True, setup_s=2.0)
    meaning = help_text(inspect.isfunction(function) and function.__doc__)
    return Variant(name, meaning or f"Declared at {place(*note.line)}", note.timing)


def _declared(note: ExperimentNote) -> Declared:
    if not inspect.isfunction(note.inputs):
        raise TypeError("perfcore.experiment goes above the function that builds the inputs")
    name = _name(note.inputs.__name__, "an experiment")
    if not (isinstance(note.tolerance_factor, int | float) and note.tolerance_factor > 0):
        raise ValueError("tolerance_factor must be a number above 0")
    params, spellings, meanings = [], {}, {}
    for spelling, argument in inspect.signature(note.inputs).parameters.items():
        if spelling != "device":
            given = argument.default
            param, behind = as_param(
                spelling, given if isinstance(given, ParamNote) else ParamNote(given)
            )
            if param.name in spellings:
                raise ValueError(f"two parameters are named {param.name}, whatever their case")
            params.append(param)
            spellings[param.name], meanings[param.name] = spelling, behind
    if (references := sum(each.is_reference for each in note.variants)) != 1:
        marker = f"@{note.inputs.__name__}.reference"
        raise ValueError(f"{name} needs one function marked {marker}, and has {references}")
    if len(note.variants) > _MOST_VARIANTS:
        raise ValueError(f"{name} has {len(note.variants)} variants; the limit is {_MOST_VARIANTS}")
    variants, notes = [], {}
    for each in sorted(note.variants, key=lambda each: not each.is_reference):
        with _at(each.line):
            variants.append(variant := _variant(each))
            if variant.name in notes:
                raise ValueError(f"{name} already has a variant {variant.name}; give it a name=")
        notes[variant.name] = each
    summary = help_text(note.inputs.__doc__) or f"Declared at {place(*note.line)}"
    outline = Outline(name, summary, (*params,), (*variants,), place(*note.line))
    return Declared(outline, note, notes, spellings, meanings)


def declare(notes: Sequence[ExperimentNote]) -> dict[str, Declared]:
    experiments: dict[str, Declared] = {}
    for note in notes:
        with _at(note.line):
            declared = _declared(note)
            if experiments.setdefault(declared.outline.name, declared) is not declared:
                raise ValueError(f"a second experiment is named {declared.outline.name}")
    return experiments
