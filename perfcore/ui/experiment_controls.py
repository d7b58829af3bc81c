"""Controls for an experiment: its parameters by name, its variants, and the point they select."""

from dataclasses import replace

import streamlit as st

from perfcore.errors import InputError
from perfcore.experiments.spec import STORAGE_DTYPES, Experiment, Param
from perfcore.experiments.sweeps import doublings
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.controls import Controls
from perfcore.ui.shell import one_line_errors


class ExperimentControls(Controls):
    def __init__(self, experiment: Experiment, device: Device) -> None:
        super().__init__(experiment.name, device)
        self._experiment = experiment

    def _param(self, param: Param | str) -> Param:
        return self._experiment.param(param) if isinstance(param, str) else param

    def storage_dtype(self) -> str:
        """The dtype, without the two that only a matmul takes."""
        dtype = self._param("dtype")
        return self.choice(replace(dtype, choices=STORAGE_DTYPES))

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
        meanings = "\n".join(f"- **{n}**: {self._experiment.variant(n).help}" for n in usual)
        arguments = self._bound("variants", list(chosen))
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
        params = self._experiment.resolve(given | overrides, self._device)
        if "dtype" in params and (reason := self._device.lacks(params["dtype"])):
            raise InputError(reason)
        return params
