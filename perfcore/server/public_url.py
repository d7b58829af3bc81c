"""The address at which a browser reaches the app through a proxy, and serving below its path."""

import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perfcore.errors import InputError, quoted

VARIABLE = "PERFCORE_PUBLIC_URL"

_DEFAULT_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class PublicUrl:
    origin: str  # as a browser writes it: in lower case, and without a default port
    host: str
    path: str  # empty, or such as /proxy/8501; not percent-encoded

    @classmethod
    def parse(cls, text: str) -> "PublicUrl":
        refusal = InputError(
            f"the public URL must look like https://host/path, got {quoted(text, 100)}"
        )
        try:
            parts = urlsplit(text.strip())
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise refusal from None
        extra = parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme not in _DEFAULT_PORTS or not re.fullmatch(r"[\w.:-]+", host) or extra:
            raise refusal
        origin = f"{parts.scheme}://[{host}]" if ":" in host else f"{parts.scheme}://{host}"
        if port not in (None, _DEFAULT_PORTS[parts.scheme]):
            origin += f":{port}"
        return cls(origin, host, unquote(parts.path).rstrip("/"))

    @classmethod
    def from_environment(cls) -> "PublicUrl | None":
        return cls.parse(text) if (text := os.environ.get(VARIABLE)) else None

    def __str__(self) -> str:
        return f"{self.origin}{quote(self.path, safe='/@')}/"


class SubPath:
    """ASGI middleware that lets the app behind it act as if it were at the root.

    Some proxies strip the public path and others keep it, and a request does not say which. So the
    path is removed where it is present, and redirects are made relative, which suits both kinds.
    A public path such as /memory is also one of `pages`, which is what it means by itself.
    """

    def __init__(
        self,
        app: ASGIApp,
        public_url: Callable[[], PublicUrl | None],
        pages: Callable[[], Collection[str]] = tuple,
    ) -> None:
        self._app, self._public_url, self._pages = app, public_url, pages

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        handler, path = self._app, scope["path"]
        prefix = public.path if (public := self._public_url()) else ""
        if prefix and path.startswith(f"{prefix}/"):
            path = path.removeprefix(prefix)
            scope = {**scope, "path": path, "raw_path": quote(path).encode()}
        elif path == prefix and scope["type"] == "http" and path[1:] not in self._pages():
            query = scope["query_string"].decode("latin-1")  # the page's own links are relative
            handler = RedirectResponse(f"{prefix}/?{query}".removesuffix("?"))
        way_to_root = "../" * (path.count("/") - 1) or "./"

        async def send_relative(message: Message) -> None:
            if message["type"] == "http.response.start" and 300 <= message["status"] < 400:
                headers = MutableHeaders(scope=message)
                if (location := headers.get("location", "")).startswith("/"):
                    headers["location"] = way_to_root + location.lstrip("/")
            await send(message)

        await handler(scope, receive, send_relative)
