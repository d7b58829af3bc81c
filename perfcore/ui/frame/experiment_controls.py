"""Controls for an experiment: its parameters by name, its variants, and the point they select."""

from dataclasses import replace

import streamlit as st

from perfcore.dtypes import STORAGE_DTYPES
from perfcore.errors import InputError
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Experiment, Param
from perfcore.experiments.sweeps import doublings, powers_around
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.frame.controls import Controls
from perfcore.ui.frame.messages import as_text, one_line_errors

_SEGMENTS_LETTERS = 24  # what fits across the sidebar


def prose(experiment: Experiment, text: str) -> str:
    """Help from a declaration. Only a built-in experiment's may hold Markdown."""
    return as_text(text) if isinstance(experiment.name, PluginName) else text


class ExperimentControls(Controls):
    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment.name, device)
        self._experiment = experiment

    def _param(self, param: Param | str) -> Param:
        if not isinstance(param, str):
            return param
        declared = self._experiment.param(param)
        return replace(declared, help=prose(self._experiment, declared.help))

    def declared(self) -> None:
        """A control for each parameter, from the declaration alone. Text keeps its default."""
        for param in self._experiment.params:
            default = param.default_for(self.values, self.device)
            offered = self._experiment.stops.get(param.name)
            stops = offered(self.values) if callable(offered) else offered
            if stops is not None and not stops:
                continue
            if param.is_number:
                self.number(param.name, stops or powers_around(param, default, 1024, 64))
            elif param.is_flag:
                self.flag(param.name)
            elif param.choices:
                choice = replace(self._param(param.name), choices=(*(stops or param.choices),))
                names = (param.choice_labels or {}).values() or choice.choices
                self.choice(
                    choice, param.choice_labels, menu=len("".join(names)) > _SEGMENTS_LETTERS
                )
            else:
                self.values[param.name] = default

    def storage_dtype(self) -> str:
        """The dtype, without the two that only a matmul takes."""
        return self.choice(replace(self._param("dtype"), choices=STORAGE_DTYPES))

    def heads(self) -> None:
        """Query heads, then KV heads with only their divisors on the slider."""
        heads = self.number("heads", doublings(1, 64))
        self.number("kv_heads", [count for count in range(1, heads + 1) if heads % count == 0])

    def variants(self) -> tuple[str, ...]:
        usual = self._experiment.choose_variants()
        given = self._chosen.get("variants", usual)
        try:
            wanted = self._experiment.choose_variants(
                given.split(",") if isinstance(given, str) else given
            )
            if unshown := set(wanted) - set(usual):
                raise InputError(f"this view has no variant {unshown.pop()}")
        except InputError as error:
            self._reject("variants", error)
            wanted = usual
        chosen = tuple(name for name in usual if name in wanted) or usual
        if chosen != usual:
            self._changed["variants"] = ",".join(chosen)
        helps = (prose(self._experiment, self._experiment.variant(name).help) for name in usual)
        meanings = "\n".join(f"- **{n}**: {text}" for n, text in zip(usual, helps, strict=True))
        arguments = self._bound("variants", list(chosen))
        arguments["default"] = chosen
        st.sidebar.pills(
            "Variants", usual, selection_mode="multi", size="small", help=meanings, **arguments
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
