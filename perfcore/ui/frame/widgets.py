"""Widgets that show a value which the server holds, without ever overwriting an entry."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import streamlit as st

_T = TypeVar("_T")


def bound(
    name: str, value: Any, on_change: Callable[[Any], object], options: object = None
) -> dict[str, Any]:
    """The `key` and `on_change` of a widget, which must be given `value` as its default.

    A widget that holds something else, or had other `options`, is replaced rather than set. A
    request that left the browser a moment earlier would set it back, as if the viewer had.
    """
    state = st.session_state
    count, last_options = state.get(f"{name} widget", (0, options))
    key = f"{name}#{count}" if count else name
    if key in state and (state[key] != value or options != last_options):
        count += 1
        key = f"{name}#{count}"
    state[f"{name} widget"] = (count, options)

    def report() -> None:
        # A browser that lags still sends a replaced widget's value. Streamlit has forgotten
        # that value by then, and takes it for a change.
        entry, is_replaced = state[key], state[f"{name} widget"][0] != count
        if entry != value or not is_replaced:
            on_change(entry)

    return {"key": key, "on_change": report}


def choice(
    where: Any,
    label: str,
    labels: dict[str, str],
    name: str,
    value: str,
    on_change: Callable[[str], object],
    *,
    menu: bool,
    **arguments: Any,
) -> None:
    """One of `labels`, from a menu or side by side."""
    options = list(labels)
    arguments |= bound(name, value, on_change) | {"format_func": labels.__getitem__}
    if menu:
        where.selectbox(label, options, options.index(value), **arguments)
    else:
        where.segmented_control(label, options, default=value, required=True, **arguments)


def pick(label: str, options: Sequence[_T], key: str, **arguments: Any) -> _T:
    """A choice inside a picture or above a table, which is no setting of the page."""
    arguments.setdefault("label_visibility", "collapsed")
    chosen: _T = st.segmented_control(
        label, options, default=options[0], required=True, key=key, **arguments
    )
    return chosen
