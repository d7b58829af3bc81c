"""Who may reach the app: a Host and Origin check, and a token beyond loopback."""

import hashlib
import hmac
import ipaddress
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import psutil
from starlette.requests import HTTPConnection
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from perfcore import units
from perfcore.hardware import local

_HEALTH_PATH = "/_stcore/health"
_UPLOAD_SHARE = 0.25  # of the free memory: Streamlit holds an upload whole, and a page copies it
_SIGN_IN = """<!doctype html><meta charset="utf-8"><title>GPU Performance Explorer</title>
<meta name="color-scheme" content="light dark">
<form style="font-family: sans-serif; max-width: 30em; margin: 15vh auto">
<h2>GPU Performance Explorer</h2>
<p>This server needs its token. It is in the link that the server printed when it started, or in
<code>PERFCORE_TOKEN</code>.</p>
<input type="password" name="token" aria-label="Token" autofocus> <button>Open</button></form>"""


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Policy:
    token: str | None = None
    generated: bool = False
    hosts: frozenset[str] = frozenset()  # accepted in the Host header besides loopback

    @classmethod
    def for_address(cls, address: str) -> "Policy":
        """From the environment, with a new token if the address needs one and none is given."""
        token = os.environ.get("PERFCORE_TOKEN") or None
        generated = token is None and not is_loopback(address)
        hosts = os.environ.get("PERFCORE_ALLOWED_HOSTS", "").lower().replace(",", " ").split()
        return cls(secrets.token_urlsafe(24) if generated else token, generated, frozenset(hosts))

    def accepts_host(self, host: str) -> bool:
        # The check stops DNS rebinding. A token stops it too, so then any name will do.
        return is_loopback(host) or host in self.hosts or bool(self.token and not self.hosts)


def _digest(token: str) -> str:
    return hashlib.sha256(f"perfcore cookie {token}".encode(errors="replace")).hexdigest()


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_own_origin(origin: str, host_header: str, policy: Policy) -> bool:
    """Another port of this machine may be another user's site, and gets the same cookies."""
    if _hostname(origin) in policy.hosts:
        return True
    if re.search(r":[0-9]+$", host_header):  # a proxy may leave the port out
        return origin.lower().partition("://")[2] == host_header.lower()
    return _hostname(origin) == _hostname("//" + host_header)


def _too_large(request: HTTPConnection) -> Response | None:
    length = request.headers.get("content-length", "")
    if not (length.isascii() and length.isdigit()):
        return None
    room_bytes = _UPLOAD_SHARE * min(psutil.virtual_memory().available, local.cpu().memory_bytes)
    if float(length) <= room_bytes:
        return None
    return PlainTextResponse(f"This server has room for {units.size(room_bytes)} now.", 413)


def _token_response(request: HTTPConnection, token: str) -> Response | None:
    expected = _digest(token)
    cookie = f"perfcore_{expected[:8]}"  # cookies ignore ports: keep two servers' apart
    offered = request.query_params.get("token")
    if offered is not None and hmac.compare_digest(_digest(offered), expected):
        rest = urlencode(
            [item for item in request.query_params.multi_items() if item[0] != "token"]
        )
        path = "/" + request.scope["path"].lstrip("/\\")
        response = RedirectResponse(f"{path}?{rest}" if rest else path, status_code=303)
        response.set_cookie(
            cookie, expected, httponly=True, secure=request.scope["scheme"] == "https"
        )
        return response
    if hmac.compare_digest(request.cookies.get(cookie, "").encode(), expected.encode()):
        return None
    return HTMLResponse(_SIGN_IN, status_code=401)


def _interception(request: HTTPConnection, policy: Policy) -> Response | None:
    """The response that replaces the app's, if the request may not pass."""
    host_header = request.headers.get("host", "")
    if not policy.accepts_host(_hostname("//" + host_header)):
        return PlainTextResponse("Unknown host name: add it to PERFCORE_ALLOWED_HOSTS.", 400)
    origin = request.headers.get("origin")
    if origin is not None and not _is_own_origin(origin, host_header, policy):
        return PlainTextResponse("Requests from other sites are refused.", 403)
    if request.scope["path"] == _HEALTH_PATH and request.scope.get("method") in ("GET", "HEAD"):
        return None
    if policy.token:
        return _token_response(request, policy.token) or _too_large(request)
    if not is_loopback((request.scope.get("server") or ("",))[0]):  # bound by another launcher
        return PlainTextResponse("Beyond loopback this server needs PERFCORE_TOKEN.", 403)
    return _too_large(request)


class Guard:
    """ASGI middleware in front of every route and the WebSocket."""

    def __init__(self, app: ASGIApp, policy: Callable[[], Policy]) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if scope["type"] != "lifespan" and (
            response := _interception(HTTPConnection(scope), self._policy())
        ):
            handler = response if scope["type"] == "http" else WebSocketClose(code=1008)
        await handler(scope, receive, send)
