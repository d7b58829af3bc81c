"""Sidebar controls, declared as `Param`s and kept in the URL.

Streamlit's own URL binding drops a bad value without a word, and cannot tie a slider to a box.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import streamlit as st

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import STORAGE_DTYPES, Experiment, Param
from perfcore.experiments.sweeps import doublings
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.shell import default_source, literal, one_line_errors

_MOST_SEGMENTS = 5
_ECHO_S = 1.0


class Controls:
    """Holds only what the viewer has set, so the defaults follow the source."""

    def __init__(self, experiment: Experiment, device: Device) -> None:
        self._experiment, self._device = experiment, device
        self._chosen: Params = st.session_state.setdefault(f"{experiment.name}.chosen", {})
        self._linked: set[str] = set()
        url = st.query_params.to_dict()
        page, written, written_at = st.session_state.get("url", (None, url, 0.0))
        # Back and Forward change the URL. Just after a write, an older one is only an echo.
        navigated = url != written and time.monotonic() - written_at > _ECHO_S
        url.pop("source", None)
        if url if page != experiment.name else navigated:
            self._set_all(url)
            self._linked = set(url)
        self.values: Params = {}  # of the controls drawn so far
        self._changed: dict[str, str] = {}

    def _set_all(self, settings: Mapping[str, Any]) -> None:
        self._chosen.clear()
        self._chosen.update(settings)

    def _param(self, param: Param | str) -> Param:
        return self._experiment.param(param) if isinstance(param, str) else param

    def _reject(self, name: str, error: object) -> None:
        st.warning(f"{literal(str(error))} That setting is ignored.")
        del self._chosen[name]

    def _value(self, param: Param) -> Any:
        value = default = param.default_for(self.values, self._device)
        if param.name in self._chosen:
            try:
                value = param.parse(self._chosen[param.name])
            except InputError as error:
                self._reject(param.name, error)
        if value != default:
            self._changed[param.name] = str(value).lower()
        self.values[param.name] = value
        return value

    def _bound(self, name: str, value: Any, suffix: str = "") -> dict[str, Any]:
        """Widget arguments that show `value` and record the viewer's change."""
        key = f"{self._experiment.name}.{name}{suffix}"
        st.session_state[key] = value
        return {"key": key, "on_change": lambda: self._chosen.update({name: st.session_state[key]})}

    def number(self, param: Param | str, stops: Iterable[int]) -> int:
        """A slider over the usual values, beside a box that takes any."""
        param = self._param(param)
        value: int = self._value(param)
        slider, box = st.sidebar.columns([3, 2], vertical_alignment="center")
        options = sorted({value, *stops})
        slider.select_slider(
            param.label,
            options if len(options) > 1 else [value, value + 1],
            help=param.help,
            disabled=len(options) == 1,
            **self._bound(param.name, value, ".slider"),
        )
        self._box(param, box, f"{param.label}, exact value", "collapsed")
        return value

    def _box(self, param: Param, where: Any, label: str, visibility: str = "visible") -> None:
        where.number_input(
            label,
            param.low,
            param.high,
            label_visibility=visibility,
            **self._bound(param.name, self.values[param.name]),
        )

    def numbers(self, *params: Param) -> list[int]:
        """Boxes side by side."""
        values = [self._value(param) for param in params]
        for param, column in zip(
            params, st.sidebar.columns(len(params), gap="xsmall"), strict=True
        ):
            self._box(param, column, param.label)
        return values

    def choice(self, param: Param | str, labels: Mapping[str, str] | None = None) -> str:
        param = self._param(param)
        value: str = self._value(param)
        arguments: dict[str, Any] = self._bound(param.name, value) | {
            "help": param.help,
            "format_func": lambda choice: (labels or {}).get(choice, choice),
        }
        if len(param.choices) > _MOST_SEGMENTS:
            st.sidebar.selectbox(param.label, param.choices, **arguments)
        else:
            st.sidebar.segmented_control(
                param.label, param.choices, required=True, size="small", **arguments
            )
        return value

    def flag(self, param: Param | str) -> bool:
        param = self._param(param)
        value: bool = self._value(param)
        st.sidebar.toggle(param.label, help=param.help, **self._bound(param.name, value))
        return value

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

    def presets(self, presets: Mapping[str, Params]) -> None:
        with st.sidebar.container(horizontal=True, gap="xsmall"):
            for name, settings in presets.items():
                st.button(name, size="small", on_click=self._set_all, args=(settings,))

    @one_line_errors()
    def params(self, **overrides: int) -> Params:
        """The experiment's parameters as the controls set them. Call it after the last control."""
        self._write_url()
        names = [param.name for param in self._experiment.params]
        for name in self._linked & self._chosen.keys() - self.values.keys():
            self._reject(name, f"this view has no setting {quoted(name)}")
        given = {name: self.values[name] for name in names if name in self.values}
        params = self._experiment.resolve(given | overrides, self._device)
        if "dtype" in params and (reason := self._device.lacks(params["dtype"])):
            raise InputError(reason)
        return params

    def _write_url(self) -> None:
        wanted = dict(self._changed)
        if st.session_state["source"] != default_source():
            wanted["source"] = st.session_state["source"]
        written_at = st.session_state.get("url", (None, None, 0.0))[2]
        if wanted != st.query_params.to_dict():
            st.query_params.from_dict(wanted)
            written_at = time.monotonic()
        st.session_state["url"] = (self._experiment.name, wanted, written_at)
