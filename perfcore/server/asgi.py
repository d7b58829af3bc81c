"""What app.py hands to `st.App`: the guard, and what happens at start and stop."""

import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache

import streamlit as st
from starlette.middleware import Middleware

from perfcore import sources
from perfcore.server.guard import Guard, Policy
from perfcore.ui.shell import preload

_EVERY_INTERFACE = ("", "0.0.0.0", "::")


def _address() -> str:
    return str(st.get_option("server.address") or "")


@cache
def _policy() -> Policy:
    return Policy.for_address(_address())


MIDDLEWARE = [Middleware(Guard, policy=_policy)]


def _greeting() -> str:
    address, policy = _address(), _policy()
    host = "localhost" if address in (*_EVERY_INTERFACE, "127.0.0.1") else address
    url = f"http://{f'[{host}]' if ':' in host else host}:{st.get_option('server.port')}/"
    if policy.generated:
        url += f"?token={policy.token}"
    elif policy.token:
        url += " (it will ask for your token)"
    return f"GPU Performance Explorer: {url}"


@asynccontextmanager
async def lifespan(app: object) -> AsyncIterator[None]:
    print(_greeting(), flush=True)
    threading.Thread(target=preload, daemon=True).start()
    try:
        yield
    finally:
        sources.shut_down()
