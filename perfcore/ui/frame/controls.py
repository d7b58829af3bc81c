"""Sidebar controls, declared as `Param`s and kept in the URL.

Streamlit's own URL binding drops a bad value without a word, and cannot tie a slider to a box.
"""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import streamlit as st

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import Param
from perfcore.hardware.device import Device
from perfcore.results.types import Params
from perfcore.ui.frame import address, widgets
from perfcore.ui.frame.messages import DRAWN_PARAMS, labelled, literal
from perfcore.ui.frame.source_picker import source_setting

OWN_CHOICE = "own"  # a carried setting's value that means something on one page only
UNFOLD = "unfold"  # the key of the switch that opens every section
_MOST_SEGMENTS = 5
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+")  # as the pages write 17,980


def _parsed(param: Param, text: str) -> Any:
    """The value of a box's text, or the error that says why there is none."""
    try:
        return param.parse(text.replace(",", "") if _GROUPED.fullmatch(text.strip()) else text)
    except InputError as error:
        return error


class Controls:
    """Holds only what the viewer has set, so the defaults follow the source."""

    def __init__(self, page: str, device: Device) -> None:
        self._page, self.device, self._carried = page, device, ""
        self._chosen: Params = st.session_state.setdefault(f"{page}.chosen", {})
        # What was typed and is not a value stays in its box, above the reason.
        self._mistyped: dict[str, str] = st.session_state.setdefault(f"{page}.mistyped", {})
        link = address.link()
        self._by_menu = link is None and address.has_just_arrived()
        address.mark_as_read()
        self._linked = set(link or ()) - {"source"}
        if link is not None:
            self._set_all({name: link[name] for name in self._linked})
        self.values: Params = {}  # of the controls drawn so far
        self._changed: dict[str, str] = {}
        self._drawn: list[Param] = []
        st.session_state[DRAWN_PARAMS] = self._drawn

    def _set_all(self, settings: Mapping[str, Any]) -> None:
        self._chosen.clear()
        self._mistyped.clear()
        self._chosen.update(settings)
        st.session_state.pop(f"{self._page}.by view", None)

    def _reject(self, name: str, error: object) -> None:
        st.warning(f"{literal(str(error))}. That setting is ignored.")
        del self._chosen[name]

    def _value(self, param: Param) -> Any:
        if param.name in self._mistyped:  # another setting may have widened its range
            self._take_typed(param, self._mistyped[param.name])
        value = default = param.default_for(self.values, self.device)
        if param.name in self._chosen:
            try:
                value = param.parse(self._chosen[param.name])
            except InputError as error:
                self._reject(param.name, error)
        if value != default:
            self._changed[param.name] = str(value).lower()
        self.values[param.name] = value
        self._drawn.append(param)
        return value

    def _bound(self, name: str, value: Any) -> dict[str, Any]:
        return widgets.bound(f"{self._page}.{name}", value, partial(self.put, name))

    def number(self, param: Param, stops: Iterable[int]) -> int:
        """A slider over the usual values, beside a box that takes any."""
        value: int = self._value(param)
        key, usual = f"{self._page}.{param.name}.slider", set(stops)
        # A typed value stays a stop after the slider has left it, so the track holds still.
        last_usual, typed = st.session_state.get(f"{key}.typed", (None, ()))
        typed = (value,) if value not in usual else typed if usual == last_usual else ()
        st.session_state[f"{key}.typed"] = (usual, typed)
        options = sorted({*usual, *typed})
        with st.sidebar.container(gap=None):
            slider, box = st.columns([3, 2], vertical_alignment="center")
            slider.select_slider(
                param.label,
                options if len(options) > 1 else [value, value + 1],
                value,
                param.shown,
                help=param.help,
                disabled=len(options) == 1,
                **widgets.bound(key, value, partial(self.put, param.name), options),
            )
            self._box(param, box, f"{param.label}, exact value", label_visibility="collapsed")
            self._show_mistakes([param])
        return value

    def _take_typed(self, param: Param, text: str) -> None:
        if isinstance(value := _parsed(param, text), InputError):
            self._mistyped[param.name] = text
        else:
            self.put(param.name, value)
        st.session_state[f"{self._page}.{param.name}.text"] = text

    def _box(self, param: Param, where: Any, label: str, **arguments: Any) -> None:
        """Text, so that 64 Mi can be typed. What means the same value is left as it was typed."""
        key, value = f"{self._page}.{param.name}", self.values[param.name]
        text = st.session_state.get(f"{key}.text", "")
        if param.name not in self._mistyped and _parsed(param, text) != value:
            text = param.shown(value)
        arguments |= widgets.bound(key, text, partial(self._take_typed, param))
        where.text_input(label, text, autocomplete="off", **arguments)

    def _show_mistakes(self, params: Iterable[Param]) -> None:
        for param in params:
            text = self._mistyped.get(param.name)
            if text is not None and isinstance(error := _parsed(param, text), InputError):
                kept = param.shown(self.values[param.name])
                st.error(f"{labelled(error)}. The page still shows {kept}.")

    def numbers(self, *params: Param) -> list[Any]:
        """Boxes side by side."""
        values = [self._value(param) for param in params]
        with st.sidebar.container(gap="xsmall"):
            for param, column in zip(params, st.columns(len(params), gap="xsmall"), strict=True):
                self._box(param, column, param.label, help=param.help or None)
            self._show_mistakes(params)
        return values

    def _choice(self, where: Any, param: Param, labels: Mapping[str, str], **arguments: Any) -> str:
        value: str = self._value(param)
        shown = {choice: labels.get(choice, choice) for choice in param.choices}
        key, put = f"{self._page}.{param.name}", partial(self.put, param.name)
        widgets.choice(where, param.label, shown, key, value, put, **arguments)
        return value

    def choice(
        self, param: Param, labels: Mapping[str, str] | None = None, *, menu: bool = False
    ) -> str:
        """A few choices stand side by side, unless `menu` says that their names are too long."""
        menu = menu or len(param.choices) > _MOST_SEGMENTS
        size = {} if menu else {"size": "small"}
        return self._choice(st.sidebar, param, labels or {}, menu=menu, help=param.help, **size)

    def tabs(self, name: str, labels: Mapping[str, str]) -> str:
        """A choice across the page, between views that share the other settings."""
        param = Param(name, "View", next(iter(labels)), "", choices=(*labels,))
        return self._choice(st, param, labels, menu=False, label_visibility="collapsed")

    def flag(self, param: Param) -> bool:
        value: bool = self._value(param)
        st.sidebar.toggle(param.label, value, help=param.help, **self._bound(param.name, value))
        return value

    def keep_in_link(self, name: str, value: str, default: str) -> None:
        """A setting that the page had to read before it could make these controls."""
        self.values[name] = value
        if value != default:
            self._changed[name] = value

    def text(self, param: Param) -> str:
        value: str = self._value(param)
        st.sidebar.text_input(param.label, value, help=param.help, **self._bound(param.name, value))
        return value

    def presets(self, presets: Mapping[str, Params]) -> None:
        """Buttons that replace every setting but the carried ones that they do not name."""

        key = f"{self._page}.preset"

        def apply(name: str) -> None:
            self._set_all(self._carried_settings() | presets[name])
            st.session_state[key] = (name, dict(self._chosen), presets[name])

        # A preset's sizes can depend on the source. One that is still in force follows it.
        last, chosen, settings = st.session_state.get(key, (None, None, None))
        if chosen == self._chosen and presets.get(last, settings) != settings:
            apply(last)
        with st.sidebar.container(horizontal=True, gap="xsmall"):
            for name in presets:
                st.button(name, size="small", on_click=apply, args=(name,))

    def carry(self, prefix: str) -> None:
        """Share the settings whose names start with `prefix` with every page that carries them.

        Call it before their controls. A link still decides every setting.
        """
        self._carried = prefix
        if self._by_menu:
            for name in self._carried_settings():
                del self._chosen[name]
            self._chosen.update(st.session_state.get(f"{prefix}.carried", {}))

    def put(self, name: str, value: object) -> None:
        """Change a setting from a button's callback."""
        self._chosen[name] = value
        self._mistyped.pop(name, None)

    def unset(self, name: str, value: str) -> None:
        """Drop a setting if it has a value that only another view of this page offers."""
        if self._chosen.get(name) == value:
            del self._chosen[name]
            self._chosen.update(st.session_state.get(f"{self._carried}.carried", {}))

    def keep_apart(self, name: str, view: str) -> None:
        """Each view has its own value of this setting. A link or a preset sets that of its view."""
        key = f"{self._page}.by view"
        last, values = st.session_state.get(key, (view, {}))
        if view != last:
            values[last] = self._chosen.pop(name, None)
            if values.get(view) is not None:
                self._chosen[name] = values[view]
        st.session_state[key] = (view, values)

    def _carried_settings(self) -> Params:
        prefix = self._carried
        return {k: v for k, v in self._chosen.items() if prefix and k.startswith(prefix)}

    def finish(self) -> None:
        """Write the URL, and name what a link set in vain. Call it after the last control."""
        for name in sorted(self._linked & self._chosen.keys() - self.values.keys()):
            self._reject(name, f"this view has no setting {quoted(name)}")
        self._write_url(self._changed)
        st.sidebar.toggle("Open every section", key=UNFOLD, persist_state="session")

    def stop(self) -> NoReturn:
        """End the page before its last control. The settings of the rest stay in the URL."""
        undrawn = {k: str(self._chosen[k]) for k in self._linked & self._chosen.keys()}
        self._write_url({k: v for k, v in undrawn.items() if k not in self.values} | self._changed)
        st.stop()

    def _write_url(self, settings: Mapping[str, str]) -> None:
        if self._carried and OWN_CHOICE not in (carried := self._carried_settings()).values():
            st.session_state[f"{self._carried}.carried"] = carried
        address.write({**settings, **source_setting()})
