"""Who may reach the app: a Host and Origin check, and a token beyond loopback."""

import ipaddress
import logging
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from perfcore import units
from perfcore.errors import quoted
from perfcore.hardware.host import available_bytes
from perfcore.server import sign_in
from perfcore.server.public_url import PublicUrl
from perfcore.ui.streamlit_compat import HEALTH_PATH

_UPLOAD_SHARE = 0.25  # of the free memory: Streamlit holds an upload whole, and a page copies it
_PROXY_ADVICE = "If that is your proxy, start the server with --public-url and the address you open"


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
    public_url: PublicUrl | None = None

    @classmethod
    def for_address(cls, address: str) -> "Policy":
        """From the environment, with a new token if others can connect and none is given."""
        token, public = os.environ.get("PERFCORE_TOKEN") or None, PublicUrl.from_environment()
        private = is_loopback(address) and (public is None or is_loopback(public.host))
        if generated := token is None and not private:
            token = secrets.token_urlsafe(24)
        hosts = os.environ.get("PERFCORE_ALLOWED_HOSTS", "").lower().replace(",", " ").split()
        return cls(token, generated, frozenset(hosts), public)

    def is_public_host(self, host: str) -> bool:
        return self.public_url is not None and host == self.public_url.host

    def accepts_host(self, host: str) -> bool:
        # The check stops DNS rebinding. A token stops it too, so then any name will do.
        named = is_loopback(host) or host in self.hosts or self.is_public_host(host)
        return named or bool(self.token and not self.hosts)


def _hostname(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _is_own_origin(origin: str, host_header: str, policy: Policy) -> bool:
    """Another port of this machine may be another user's site, and gets the same cookies."""
    if policy.public_url and origin.lower() == policy.public_url.origin:
        return True
    if _hostname(origin) in policy.hosts:
        return True
    if re.search(r":[0-9]+$", host_header):  # a proxy may leave the port out
        return origin.lower().partition("://")[2] == host_header.lower()
    return _hostname(origin) == _hostname("//" + host_header)


def _too_large(request: HTTPConnection) -> Response | None:
    length = request.headers.get("content-length", "")
    if not (length.isascii() and length.isdigit()):
        return None
    room_bytes = _UPLOAD_SHARE * available_bytes()
    if float(length) <= room_bytes:
        return None
    return PlainTextResponse(f"This server has room for {units.size(room_bytes)} now.", 413)


@lru_cache(maxsize=256)  # a refused page tries again every second
def _log_once(message: str) -> None:
    logging.getLogger(__name__).warning("perfcore: %s", message)


def _refusal(message: str, status: int) -> Response:
    """A browser shows nothing of a refused WebSocket, so the terminal gives the reason too."""
    _log_once(message)
    return PlainTextResponse(message, status)


async def _interception(request: HTTPConnection, policy: Policy) -> Response | None:
    """The response that replaces the app's, if the request may not pass."""
    host_header = request.headers.get("host", "")
    if not policy.accepts_host(host := _hostname("//" + host_header)):
        return _refusal(
            f"Refused a request for the unknown host {quoted(host_header, 100)}. {_PROXY_ADVICE}, "
            "or add the name to PERFCORE_ALLOWED_HOSTS.",
            400,
        )
    origin = request.headers.get("origin")
    if origin is not None and not _is_own_origin(origin, host_header, policy):
        return _refusal(
            f"Refused a request from a page at {quoted(origin, 100)}. {_PROXY_ADVICE}.", 403
        )
    if request.scope["path"] == HEALTH_PATH and request.scope.get("method") in ("GET", "HEAD"):
        return None
    if policy.token:
        secure = request.scope["scheme"] == "https" or (
            policy.is_public_host(host) and str(policy.public_url).startswith("https:")
        )
        return await sign_in.challenge(request, policy.token, secure=secure) or _too_large(request)
    if not is_loopback((request.scope.get("server") or ("",))[0]):  # bound by another launcher
        return _refusal("Beyond loopback this server needs PERFCORE_TOKEN.", 403)
    return _too_large(request)


class Guard:
    """ASGI middleware in front of every route and the WebSocket."""

    def __init__(self, app: ASGIApp, policy: Callable[[], Policy]) -> None:
        self._app, self._policy = app, policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler, is_http = self._app, scope["type"] == "http"
        if scope["type"] != "lifespan":
            request = Request(scope, receive) if is_http else HTTPConnection(scope)
            if response := await _interception(request, self._policy()):
                handler = response if is_http else WebSocketClose(code=1008)
            # The origin is settled. Streamlit would check it again, and where it differs from the
            # Host header, ask an outside service for this machine's address.
            scope = {
                **scope,
                "headers": [pair for pair in scope["headers"] if pair[0] != b"origin"],
            }
        await handler(scope, receive, send)
