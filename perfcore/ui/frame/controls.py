"""Sidebar controls, declared as `Param`s and kept in the URL.

Streamlit's own URL binding drops a bad value without a word, and cannot tie a slider to a box.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import streamlit as st

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.frame import address
from perfcore.ui.frame.shell import literal, source_setting

OWN_CHOICE = "own"  # a carried setting's value that means something on one page only
_MOST_SEGMENTS = 5


@dataclass(frozen=True)
class Fractional(Param):
    """A number from `low` to `high` that need not be whole."""

    def parse(self, value: object) -> float:
        try:
            if self.low <= (number := float(str(value))) <= self.high:
                return number
        except ValueError:
            pass
        raise InputError(
            f"{self.name} must be a number from {self.low} to {self.high}, got {quoted(value)}"
        )


class Controls:
    """Holds only what the viewer has set, so the defaults follow the source."""

    def __init__(self, page: str, device: Device) -> None:
        self._page, self._device, self._carried = page, device, ""
        self._chosen: Params = st.session_state.setdefault(f"{page}.chosen", {})
        self._linked: set[str] = set()
        url = address.read()
        url.pop("source", None)
        self._arrived = address.is_new_page(page)
        if url if self._arrived else address.was_navigated():
            self._set_all(url)
            self._linked = set(url)
        self.values: Params = {}  # of the controls drawn so far
        self._changed: dict[str, str] = {}

    def _set_all(self, settings: Mapping[str, Any]) -> None:
        self._chosen.clear()
        self._chosen.update(settings)

    def _param(self, param: Param | str) -> Param:
        assert isinstance(param, Param), "only an experiment's parameters go by name"
        return param

    def _reject(self, name: str, error: object) -> None:
        st.warning(f"{literal(str(error))}. That setting is ignored.")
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
        key = f"{self._page}.{name}{suffix}"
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
        kind = float if isinstance(param, Fractional) else int
        where.number_input(
            label,
            kind(param.low),
            kind(param.high),
            step=kind(1),
            format="%g" if kind is float else None,
            label_visibility=visibility,
            **self._bound(param.name, self.values[param.name]),
        )

    def numbers(self, *params: Param) -> list[Any]:
        """Boxes side by side."""
        values = [self._value(param) for param in params]
        for param, column in zip(
            params, st.sidebar.columns(len(params), gap="xsmall"), strict=True
        ):
            self._box(param, column, param.label)
        return values

    def choice(
        self, param: Param | str, labels: Mapping[str, str] | None = None, *, menu: bool = False
    ) -> str:
        """A few choices stand side by side, unless `menu` says that their names are too long."""
        param = self._param(param)
        value: str = self._value(param)
        arguments: dict[str, Any] = self._bound(param.name, value) | {
            "help": param.help,
            "format_func": lambda choice: (labels or {}).get(choice, choice),
        }
        if menu or len(param.choices) > _MOST_SEGMENTS:
            st.sidebar.selectbox(param.label, param.choices, **arguments)
        else:
            st.sidebar.segmented_control(
                param.label, param.choices, required=True, size="small", **arguments
            )
        return value

    def tabs(self, name: str, labels: Mapping[str, str]) -> str:
        """A choice across the top of the page, where all of its options can be seen."""
        choices = (*labels,)
        value: str = self._value(Param(name, "View", choices[0], "", choices=choices))
        st.segmented_control(
            "View",
            choices,
            format_func=labels.__getitem__,
            required=True,
            label_visibility="collapsed",
            **self._bound(name, value),
        )
        return value

    def flag(self, param: Param | str) -> bool:
        param = self._param(param)
        value: bool = self._value(param)
        st.sidebar.toggle(param.label, help=param.help, **self._bound(param.name, value))
        return value

    def keep_in_link(self, name: str, value: str, default: str) -> None:
        """A setting that the page had to read before it could make these controls."""
        self.values[name] = value
        if value != default:
            self._changed[name] = value

    def text(self, param: Param) -> str:
        value: str = self._value(param)
        st.sidebar.text_input(param.label, help=param.help, **self._bound(param.name, value))
        return value

    def presets(self, presets: Mapping[str, Params]) -> None:
        """Buttons that replace every setting but the carried ones that they do not name."""

        def apply(settings: Params) -> None:
            self._set_all(self._carried_settings() | settings)

        with st.sidebar.container(horizontal=True, gap="xsmall"):
            for name, settings in presets.items():
                st.button(name, size="small", on_click=apply, args=(settings,))

    def carry(self, prefix: str) -> None:
        """Share the settings whose names start with `prefix` with every page that carries them.

        Call it before their controls. A link still decides every setting.
        """
        self._carried = prefix
        if self._arrived and not self._linked:
            for name in self._carried_settings():
                del self._chosen[name]
            self._chosen.update(st.session_state.get(f"{prefix}.carried", {}))

    def put(self, name: str, value: object) -> None:
        """Change a setting from a button's callback."""
        self._chosen[name] = value

    def unset(self, name: str, value: str) -> None:
        """Drop a setting if it has a value that only another view of this page offers."""
        if self._chosen.get(name) == value:
            del self._chosen[name]

    def _carried_settings(self) -> Params:
        prefix = self._carried
        return {k: v for k, v in self._chosen.items() if prefix and k.startswith(prefix)}

    def finish(self) -> None:
        """Write the URL, and name what a link set in vain. Call it after the last control."""
        for name in sorted(self._linked & self._chosen.keys() - self.values.keys()):
            self._reject(name, f"this view has no setting {quoted(name)}")
        self._write_url(self._changed)

    def stop(self) -> NoReturn:
        """End the page before its last control. The settings of the rest stay in the URL."""
        undrawn = {k: str(self._chosen[k]) for k in self._linked & self._chosen.keys()}
        self._write_url({k: v for k, v in undrawn.items() if k not in self.values} | self._changed)
        st.stop()

    def _write_url(self, settings: Mapping[str, str]) -> None:
        if self._carried:
            st.session_state[f"{self._carried}.carried"] = {
                name: value
                for name, value in self._carried_settings().items()
                if value != OWN_CHOICE
            }
        address.write(self._page, {**settings, **source_setting()})
