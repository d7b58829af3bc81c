"""Controls for an experiment: its parameters by name, its variants, and the point they select."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import streamlit as st

from perfcore import units
from perfcore.dtypes import DTYPE_BYTES
from perfcore.errors import InputError
from perfcore.experiments.registry import PluginName
from perfcore.experiments.sms import SMS, partition_sizes
from perfcore.experiments.spec import Experiment, Param
from perfcore.experiments.sweeps import powers_around
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.messages import as_text, one_line_errors

_SEGMENTS_LETTERS = 24  # what fits across the sidebar


def prose(experiment: Experiment, text: str) -> str:
    """Help from a declaration. Only a built-in experiment's may hold Markdown."""
    return as_text(text) if isinstance(experiment.name, PluginName) else text


@dataclass(frozen=True)
class Elements(Param):
    """A tensor's length, which may be typed as its size: 128 MB of bf16 is 64 M."""

    element_bytes: int = 1

    def parse(self, value: object) -> Any:
        size_bytes = units.parse_exact(str(value), in_bytes=True)
        if size_bytes and units.parse_exact(str(value)) is None:
            value = math.ceil(size_bytes / self.element_bytes)
        return super().parse(value)


class ExperimentControls(Controls):
    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment.name, device)
        self._experiment = experiment

    def _sized(self, param: Param) -> Param:
        """A count of elements can also be typed as a size, in the type that is chosen."""
        experiment = self._experiment
        if param.name != "elements":
            return param
        dtype = "fp32" if experiment.page else ""  # without a choice, only ours is known
        with suppress(InputError):  # the choice's own control names a bad one
            choice = experiment.param("dtype")
            dtype = choice.default_for(self.values, self.device)
            dtype = choice.parse(self._chosen.get("dtype", dtype))
        if dtype not in DTYPE_BYTES:
            return param
        param = replace(param, help=f"{param.help.removesuffix('.')}. Type 64 Mi, or 128 MB.")
        return Elements(**vars(param), element_bytes=DTYPE_BYTES[dtype])

    def declared(self) -> None:
        """A control for each parameter, from the declaration alone. Text keeps its default."""
        for param in self._experiment.params:
            param = replace(param, help=prose(self._experiment, param.help))
            default = param.default_for(self.values, self.device)
            offered = self._experiment.stops.get(param.name)
            stops = offered(self.values) if callable(offered) else offered
            if stops is not None and not stops:
                continue
            if param.is_number:
                self.number(self._sized(param), stops or powers_around(param, default, 1024, 64))
            elif param.is_flag:
                self.flag(param)
            elif param.choices:
                self.named_choice(replace(param, choices=(*(stops or param.choices),)))
            else:
                self.values[param.name] = default

    def sms(self) -> int:
        """A slider over the sizes that a green context can have."""
        every = self.device.sm_count
        about = "Run on only some of the card's SMs, in a CUDA green context"
        param = Param(SMS.name, SMS.label, every, about, every)
        return self.number(param, [*partition_sizes(self.device), every])

    def named_choice(self, param: Param) -> str:
        """Side by side if the names fit, and otherwise in a menu."""
        names = (param.choice_labels or {}).values() or param.choices
        return self.choice(param, param.choice_labels, menu=len("".join(names)) > _SEGMENTS_LETTERS)

    def variants(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        every = self._experiment.variants
        offered = tuple(v.name for v in every if v.default or v.offered or v.on_hopper)
        given = self._chosen.get("variants", usual)
        try:
            wanted = self._experiment.choose_variants(
                given.split(",") if isinstance(given, str) else given
            )
            if unshown := set(wanted) - set(offered):
                raise InputError(f"this view has no variant {unshown.pop()}")
        except InputError as error:
            self._reject("variants", error)
            wanted = usual
        chosen = tuple(name for name in offered if name in wanted) or usual
        if chosen != usual:
            self._changed["variants"] = ",".join(chosen)
        helps = (prose(self._experiment, self._experiment.variant(name).help) for name in offered)
        meanings = "\n".join(f"- **{n}**: {text}" for n, text in zip(offered, helps, strict=True))
        arguments = self._bound("variants", list(chosen))
        arguments["default"] = chosen
        st.sidebar.pills(
            "Variants", offered, selection_mode="multi", size="small", help=meanings, **arguments
        )
        self.values["variants"] = chosen
        return chosen

    @one_line_errors()
    def params(self, **overrides: int) -> Params:
        """The experiment's parameters as the controls set them. Call it after the last control."""
        self.finish()
        names = [param.name for param in self._experiment.params]
        given = {name: self.values[name] for name in names if name in self.values}
        params = self._experiment.resolve(given | overrides, self.device)
        if "dtype" in params and (reason := self.device.lacks(params["dtype"])):
            raise InputError(reason)
        return params
