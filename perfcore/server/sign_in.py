"""Swapping the token, from a link or from the form, for a cookie."""

import hashlib
import hmac
from urllib.parse import parse_qs, quote, urlencode

from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

_FORM_TYPE = "application/x-www-form-urlencoded"
_FORM_MAX_BYTES = 16_384
_WRONG_TOKEN = """<p role="alert" style="color: light-dark(#b3261e, #ff8a80)">That token is wrong.
A server that makes its own token makes a new one each time it starts.</p>"""
# With no action, the form posts to the link that was opened, settings and all.
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8">
<title>GPU Performance Explorer</title>
<meta name="color-scheme" content="light dark">
<meta name="viewport" content="width=device-width">
<form method="post" style="font-family: sans-serif; max-width: 30em; margin: 15vh auto">
<h2>GPU Performance Explorer</h2>
<p>This server needs its token. It is in the link that the server printed when it started, or in
<code>PERFCORE_TOKEN</code>.</p>
<input type="password" name="token" aria-label="Token" required autofocus> <button>Open</button>
{complaint}</form>
<script>
const address = new URL(location);
address.searchParams.delete("token");
history.replaceState(null, "", address);
</script>"""


def _digest(token: str) -> str:
    return hashlib.sha256(f"perfcore cookie {token.strip()}".encode(errors="replace")).hexdigest()


async def _posted_token(request: HTTPConnection) -> str | None:
    """None for a request that is not a form, whose body is then left for the app to read."""
    is_form = request.headers.get("content-type", "").startswith(_FORM_TYPE)
    if not (is_form and isinstance(request, Request)):
        return None
    body = b""
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > _FORM_MAX_BYTES:
                return ""
    except ClientDisconnect:
        return ""
    return parse_qs(body.decode(errors="replace")).get("token", [""])[0]


def _address(path: str, query: list[tuple[str, str]]) -> str:
    return "/" + quote(path.strip("/\\")) + (f"?{urlencode(query)}" if query else "")


async def challenge(request: HTTPConnection, token: str, *, secure: bool) -> Response | None:
    """The form or a redirect, unless the request has the cookie and offers no token."""
    expected = _digest(token)
    cookie = f"perfcore_{expected[:8]}"  # cookies ignore ports: keep two servers' apart
    signed_in = hmac.compare_digest(request.cookies.get(cookie, "").encode(), expected.encode())
    posted = await _posted_token(request)
    offered = request.query_params.get("token") if posted is None else posted
    if offered is None:
        return None if signed_in else _form(wrong=False)
    if not (signed_in or hmac.compare_digest(_digest(offered), expected)):
        return _form(wrong=True)

    path, query = request.scope["path"], request.query_params.multi_items()
    if path != "/" and path.endswith("/"):  # a cookie set here would cover this page alone
        return RedirectResponse(_address(path, query))
    settings = [(name, value) for name, value in query if name != "token"]
    response = RedirectResponse(_address(path, settings), status_code=303)
    # With no path, the cookie covers the folder that the browser sees. Under JupyterHub, that
    # keeps it from other users' servers, which have the same host name.
    response.set_cookie(cookie, expected, path=None, httponly=True, secure=secure)
    return response


def _form(*, wrong: bool) -> Response:
    return HTMLResponse(_PAGE.format(complaint=_WRONG_TOKEN if wrong else ""), status_code=401)
