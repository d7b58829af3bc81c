"""The choice between a page's views, where each has a heading and settings of its own."""

from collections.abc import Mapping
from functools import partial

import streamlit as st

from perfcore.errors import quoted
from perfcore.ui import streamlit_compat
from perfcore.ui.frame import address, widgets
from perfcore.ui.frame.messages import literal


def _key(setting: str) -> str:
    return f"{streamlit_compat.current_page()}.{setting}"


def open_tab(setting: str, name: str) -> None:
    """For a callback on the same page."""
    st.session_state[_key(setting)] = name


class Tabs:
    """`chosen` is known at once: by a click, else by the link, else as the viewer left it.

    The `Page` that is given these tabs draws them, and keeps the choice in the link.
    """

    def __init__(
        self,
        setting: str,
        labels: Mapping[str, str],
        *,
        menu: bool = False,
        complete: bool = True,
    ) -> None:
        """Unless the `labels` are `complete`, the viewer's choice may be `missing` for now."""
        self.setting, self._labels, self._menu = setting, dict(labels), menu
        self.first = next(iter(labels))
        if (link := address.link()) is not None:
            wanted = link.get(setting, self.first).strip()
            found = wanted if wanted in labels else wanted.lower()
            if found not in labels and complete:
                complaint = f"this page has no {setting} {quoted(wanted)}"
                st.warning(f"{literal(complaint)}. Showing the first instead.")
                found = self.first
            open_tab(setting, found)
        name = st.session_state.get(_key(setting), self.first)
        self.chosen: str = name if name in labels else self.first
        self.missing = name not in labels and not complete
        if not self.missing:
            open_tab(setting, self.chosen)

    def draw(self) -> None:
        if len(self._labels) > 1:
            widgets.choice(
                st.sidebar if self._menu else st,
                self.setting.capitalize(),
                self._labels,
                f"tabs.{self.setting}",
                self.chosen,
                partial(open_tab, self.setting),
                menu=self._menu,
                label_visibility="visible" if self._menu else "collapsed",
            )
