"""The settings in the browser's address bar, and which page last wrote them."""

import time
from typing import NamedTuple

import streamlit as st

_KEY = "url"
_STALE = "url.stale"
_ECHO_S = 1.0
_PAGE_CHANGE_S = 0.4


class _Written(NamedTuple):
    page: str | None
    settings: dict[str, str]
    at_s: float


def _last() -> _Written:
    written: _Written = st.session_state.get(_KEY, _Written(None, {}, 0.0))
    return written


def is_new_page(page: str) -> bool:
    return _last().page != page


def discard() -> None:
    """The settings belong to a view that was just left. Clearing them would add a step to Back."""
    st.session_state[_STALE] = True


def read() -> dict[str, str]:
    return {} if _STALE in st.session_state else st.query_params.to_dict()


def was_navigated() -> bool:
    """Back and Forward change the URL. Just after a write, an older one is only an echo."""
    if _STALE in st.session_state:
        return False
    last = _last()
    return st.query_params.to_dict() != last.settings and time.monotonic() - last.at_s > _ECHO_S


def _rerun_from_the_browser() -> None:
    calls = iter((False,))

    @st.fragment(run_every=_PAGE_CHANGE_S)
    def wait() -> None:
        if next(calls, True):
            st.rerun()

    with st.sidebar:
        wait()


def write(page: str, settings: dict[str, str]) -> None:
    last, shown = _last(), st.query_params.to_dict()
    at_s, same_path = last.at_s, st.session_state.pop(_STALE, False)
    if settings != shown and not shown and not same_path and last.page not in (None, page):
        # The browser changes its path a moment after the page. A write now would put these
        # settings on the last page's path, where Back would find them.
        _rerun_from_the_browser()
        settings = shown
    elif settings != shown:
        st.query_params.from_dict(settings)
        at_s = time.monotonic()
    st.session_state[_KEY] = _Written(page, settings, at_s)
