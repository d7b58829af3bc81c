"""The settings in the browser's address bar. Each change by the viewer is one step of Back."""

from collections import deque
from dataclasses import dataclass, field
from urllib.parse import quote, urlencode, urlsplit

import streamlit as st

from perfcore.ui import streamlit_compat

Settings = dict[str, str]

_KEY = "address"
# The browser changes its path a moment after the page has begun to draw.
# Both texts are percent-encoded, so neither can end its string.
_COMPLETE = """<script>{{
const wait = setInterval(() => {{
  if (location.pathname.replace(/[/]$/, "") !== "{path}") return;
  clearInterval(wait);
  history.replaceState(history.state, "", location.pathname + "?{query}");
}}, 20);
setTimeout(() => clearInterval(wait), 5000);
}}</script>"""


@dataclass
class _Visit:
    page: str | None = None
    by_click: bool = False  # opened from another page, and not changed since
    written: Settings | None = None
    # A request can leave the browser before a write arrives, and then holds an older address.
    known: deque[Settings] = field(default_factory=lambda: deque(maxlen=20))


def _visit() -> _Visit:
    visit: _Visit = st.session_state.setdefault(_KEY, _Visit())
    return visit


def has_just_arrived() -> bool:
    return _visit().page != streamlit_compat.current_page()


def link() -> Settings | None:
    """The settings of a link, or of Back or Forward. None while the controls decide."""
    url = st.query_params.to_dict()
    if streamlit_compat.is_history_navigation():
        return url
    if has_just_arrived():  # by the menu, a page opens as it was left
        return url if url.keys() - {"source"} else None
    return None if url in _visit().known else url


def mark_as_read() -> None:
    if has_just_arrived():
        by_click = _visit().page is not None and not streamlit_compat.is_history_navigation()
        st.session_state[_KEY] = _Visit(streamlit_compat.current_page(), by_click)
    _remember(st.query_params.to_dict())


def _remember(settings: Settings) -> None:
    if settings not in (known := _visit().known):
        known.append(settings)


def write(settings: Settings) -> None:
    visit = _visit()
    _remember(settings)
    has_changed = visit.written not in (None, settings)
    visit.written = settings
    visit.by_click &= not has_changed
    if not has_changed and settings == st.query_params.to_dict():
        return
    if visit.by_click and st.context.url:
        # Streamlit can only add to the history, and opening this page has added its step.
        path = quote(urlsplit(st.context.url).path, "/%")
        script = _COMPLETE.format(path=path, query=urlencode(settings))
        st.sidebar.html(script, unsafe_allow_javascript=True)
    else:
        st.query_params.from_dict(settings)
