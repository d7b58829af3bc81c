"""What app.py hands to `st.App`: the middleware, and what happens at start and stop."""

import asyncio
import gc
import importlib
import logging
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import streamlit as st
from starlette.middleware import Middleware

from perfcore import sources
from perfcore.experiments import registry
from perfcore.hardware import local
from perfcore.plugins import files
from perfcore.server.guard import Guard, Policy
from perfcore.server.pacing import Pacing
from perfcore.server.public_url import SubPath
from perfcore.ui import streamlit_compat

_EVERY_INTERFACE = ("", "0.0.0.0", "::")
_TIDY_S = 30.0
_MOST_CASES = 5000  # of each experiment that pages reuse; each takes 3 kB, and time in a redraw


def _address() -> str:
    return str(st.get_option("server.address") or "")


@cache
def _policy() -> Policy:
    return Policy.for_address(_address())


def middleware(pages_folder: Path) -> list[Middleware]:
    def pages() -> set[str]:
        with_files = {path.stem for path in pages_folder.glob("*.py")}
        return with_files | {title.lower().replace(" ", "_") for title in registry.pages()}

    return [
        Middleware(SubPath, public_url=lambda: _policy().public_url, pages=pages),
        Middleware(Guard, policy=_policy),
        Middleware(Pacing),
    ]


def _greeting() -> str:
    address, policy = _address(), _policy()
    host = "localhost" if address in (*_EVERY_INTERFACE, "127.0.0.1") else address
    url = f"http://{f'[{host}]' if ':' in host else host}:{st.get_option('server.port')}/"
    if policy.public_url:
        url = str(policy.public_url)
    if policy.generated:
        url += f"?token={policy.token}"
    elif policy.token:
        url += " (it will ask for your token)"
    return f"GPU Performance Explorer: {url}"


def _preload() -> None:
    """Do the first page's slow imports and driver queries before a browser asks for it."""
    local.versions(local.find())
    importlib.import_module("perfcore.ui.frame.experiment_page")


async def _tidy() -> None:
    """Free what viewers have left behind: their uploads, results and trace processes."""
    while True:
        await asyncio.sleep(min(_TIDY_S, max(st.get_option("server.disconnectedSessionTTL"), 1)))
        streamlit_compat.drop_expired_sessions()
        gc.collect()


@asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    try:
        print(_greeting(), flush=True)
    except OSError as error:  # a full log or a closed pipe need not stop the server
        logging.getLogger(__name__).warning("%s (standard output: %s)", _greeting(), error.strerror)
    sources.results().most_cases = _MOST_CASES
    # The queue's thread waits this long for a redraw at each of a point's system calls.
    sys.setswitchinterval(1e-3)
    threading.Thread(target=_preload, daemon=True).start()
    # A collection after every redraw takes as long as the redraw, so `_tidy` does it instead.
    streamlit_compat.set_server_option("runner.postScriptGC", False)
    tidying = asyncio.create_task(_tidy())
    try:
        yield
    finally:
        tidying.cancel()
        sources.shut_down()
        files.close()
