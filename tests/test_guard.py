"""The guard, called in this process as the ASGI server would call it."""

import asyncio
from urllib.parse import urljoin

import pytest
from starlette.responses import PlainTextResponse

from perfcore.errors import InputError
from perfcore.server.guard import Guard, Policy
from perfcore.server.public_url import PublicUrl, SubPath

OPEN, LOCKED = Policy(), Policy("secret")
FORM = {"method": "POST", "content-type": "application/x-www-form-urlencoded"}
PUBLIC = PublicUrl.parse("https://Hub.example:443/user/a%20b/")


def ask(
    policy, path="/", query="", kind="http", bound="127.0.0.1", method="GET", body=b"", **headers
):
    """The status (or a WebSocket's close code) and the response's headers, with its body.

    The app answers with the path and the origin that it was given.
    """
    sent = []

    async def send(message):
        sent.append(message)

    async def receive():
        return {"type": "http.request", "body": body}

    async def app(scope, receive, send):
        seen = {
            "path": scope["path"],
            "origin": dict(scope["headers"]).get(b"origin", b"").decode(),
        }
        await PlainTextResponse("app", headers=seen)(scope | {"type": "http"}, receive, send)

    scope = {
        "type": kind,
        **({"method": method} if kind == "http" else {}),
        "scheme": "http",
        "path": path,
        "query_string": query.encode(),
        "server": (bound, 8501),
        "headers": [(k.encode(), v.encode()) for k, v in ({"host": "localhost"} | headers).items()],
    }
    served = SubPath(Guard(app, lambda: policy), lambda: policy.public_url, lambda: ["memory"])
    asyncio.run(served(scope, receive, send))
    first = sent[0]
    return first.get("status") or first["code"], dict(
        first.get("headers", ()), body=sent[-1].get("body")
    )


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8501", 200),
        ("127.0.0.1:9000", 200),
        ("[::1]:8501", 200),
        ("rebound.example", 400),
        ("localhost.example", 400),
        ("[", 400),
        ("", 400),
    ],
)
def test_only_loopback_names_are_served_by_default(host, status):
    assert ask(OPEN, host=host)[0] == status


def test_a_proxys_name_can_be_allowed():
    policy = Policy("secret", hosts=frozenset({"gpu.example"}))
    assert [ask(policy, host=host)[0] for host in ("gpu.example", "other.example")] == [401, 400]


def test_another_site_cannot_open_the_websocket():
    assert ask(OPEN, kind="websocket", origin="http://other.example")[0] == 1008
    assert ask(OPEN, kind="websocket", origin="http://localhost:8501")[0] == 200


@pytest.mark.parametrize("path", ["/", "/matmul", "/media/x.csv", "/_stcore/host-config"])
def test_nothing_is_reachable_without_the_token(path):
    assert ask(LOCKED, path)[0] == ask(LOCKED, path, "token=wr%C3%B6ng")[0] == 401
    assert ask(LOCKED, path, kind="websocket")[0] == 1008


def test_the_health_check_needs_no_token():
    assert ask(LOCKED, "/_stcore/health")[0] == 200
    assert ask(LOCKED, "/_stcore/health", method="PUT")[0] == 401
    assert ask(LOCKED, "/_stcore/health", kind="websocket")[0] == 1008


@pytest.mark.parametrize(
    ("origin", "status"),
    [("http://localhost:8501", 200), ("http://localhost:8502", 1008), ("null", 1008)],
)
def test_a_site_on_another_port_of_this_machine_is_another_site(origin, status):
    assert ask(OPEN, kind="websocket", host="localhost:8501", origin=origin)[0] == status


def test_a_proxy_may_rewrite_the_host():
    policy = Policy(hosts=frozenset({"gpu.example"}))
    assert ask(policy, host="127.0.0.1:8501", origin="https://gpu.example")[0] == 200


@pytest.mark.parametrize(("length", "status"), [("1000", 200), ("9" * 15, 413), ("9" * 5000, 413)])
def test_an_upload_that_memory_cannot_hold_is_refused_unread(length, status):
    assert ask(OPEN, method="PUT", **{"content-length": length})[0] == status


def test_the_token_becomes_a_cookie_and_leaves_the_url():
    status, headers = ask(LOCKED, "/matmul", "size=1793&token=secret")
    assert (status, headers[b"location"]) == (303, b"./matmul?size=1793")
    cookie = headers[b"set-cookie"].decode()
    assert "HttpOnly" in cookie and "secret" not in cookie
    assert ask(LOCKED, kind="websocket", cookie=cookie.split(";")[0])[0] == 200
    assert ask(Policy("another"), cookie=cookie.split(";")[0])[0] == 401


@pytest.mark.parametrize(
    ("address", "needed"), [("127.0.0.1", 0), ("::1", 0), ("0.0.0.0", 1), ("", 1)]
)
def test_a_token_is_generated_beyond_loopback(monkeypatch, address, needed):
    monkeypatch.delenv("PERFCORE_TOKEN", raising=False)
    policy = Policy.for_address(address)
    assert bool(policy.token) == policy.generated == needed


def test_a_server_bound_wide_by_another_launcher_stays_shut():
    assert ask(OPEN, bound="192.0.2.1")[0] == 403


def test_the_form_keeps_the_links_settings():
    status, headers = ask(LOCKED, "/matmul", "m=1&m=2&token=old", body=b"token=secret+", **FORM)
    assert (status, headers[b"location"]) == (303, b"./matmul?m=1&m=2")
    assert b"set-cookie" in headers


@pytest.mark.parametrize(
    ("request_", "alerts"),
    [
        ({}, 0),
        ({"query": "token=wrong"}, 1),
        ({"body": b"token=wrong", **FORM}, 1),
        ({"body": b"\xff", **FORM}, 1),
        ({"body": b"token=secret&" + b"x" * 20_000, **FORM}, 1),
    ],
)
def test_only_a_wrong_token_is_called_wrong(request_, alerts):
    status, headers = ask(LOCKED, **request_)
    assert (status, headers["body"].count(b'role="alert"')) == (401, alerts)


def test_a_stale_token_leaves_the_address_of_a_viewer_who_is_signed_in():
    cookie = ask(LOCKED, query="token=secret")[1][b"set-cookie"].decode().split(";")[0]
    status, headers = ask(LOCKED, "/matmul", "token=stale&m=1", cookie=cookie)
    assert (status, headers[b"location"]) == (303, b"./matmul?m=1")


@pytest.mark.parametrize("strips", [True, False])
@pytest.mark.parametrize(
    ("page", "target"),
    [("", "?m=1"), ("matmul", "matmul?m=1"), ("matmul/", "matmul?m=1&token=secret")],
)
def test_a_redirect_stays_below_the_public_path(strips, page, target):
    path = f"/{page}" if strips else f"/user/a b/{page}"
    location = ask(Policy("secret", public_url=PUBLIC), path, "m=1&token=secret")[1][b"location"]
    assert (
        urljoin(f"{PUBLIC}{page}", location.decode()) == f"https://hub.example/user/a%20b/{target}"
    )


@pytest.mark.parametrize(
    ("path", "seen"), [("/user/a b/x", b"/x"), ("/x", b"/x"), ("/user/a bc", b"/user/a bc")]
)
def test_the_app_sees_neither_the_public_path_nor_the_origin(path, seen):
    """Given an origin that is not the host, Streamlit looks up the machine's public address."""
    headers = ask(Policy(public_url=PUBLIC), path, origin="https://hub.example")[1]
    assert (headers[b"path"], headers[b"origin"]) == (seen, b"")


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:8501", "https://hub.example", 200),
        ("hub.example", "https://hub.example", 200),
        ("localhost:8501", "http://localhost:8501", 200),
        ("127.0.0.1:8501", "https://hub.example:8443", 403),
        ("127.0.0.1:8501", "http://hub.example", 403),
        ("other.example", "https://hub.example", 400),
    ],
)
def test_the_public_url_admits_its_own_host_and_origin_only(host, origin, status):
    assert ask(Policy(public_url=PUBLIC), host=host, origin=origin)[0] == status


def test_a_public_path_that_is_a_pages_name_leaves_that_page_in_reach():
    policy = Policy(public_url=PublicUrl.parse("https://hub.example/memory"))
    seen = [ask(policy, path)[1][b"path"] for path in ("/memory", "/memory/memory", "/memory/")]
    assert seen == [b"/memory", b"/memory", b"/"]
    assert ask(Policy(public_url=PublicUrl.parse("https://hub.example/gpu")), "/gpu")[0] == 307


def test_the_cookie_of_a_public_https_address_is_secure():
    policy = Policy("secret", public_url=PUBLIC)
    for host, secure in (("hub.example", True), ("localhost", False)):
        cookie = ask(policy, query="token=secret", host=host)[1][b"set-cookie"]
        assert (b"Secure" in cookie) == secure


@pytest.mark.parametrize(("url", "needed"), [("https://gpu.example", 1), ("http://localhost:9", 0)])
def test_a_public_address_needs_a_token(monkeypatch, url, needed):
    monkeypatch.delenv("PERFCORE_TOKEN", raising=False)
    monkeypatch.setenv("PERFCORE_PUBLIC_URL", url)
    assert Policy.for_address("127.0.0.1").generated == needed


@pytest.mark.parametrize(
    "url",
    ["gpu.example", "/proxy", "ftp://a", "http://", "http://a:b", "http://a/?x", "http://u@a"],
)
def test_a_public_url_that_is_none_is_refused(url):
    with pytest.raises(InputError):
        PublicUrl.parse(url)


def test_each_refused_name_is_explained_once_in_the_terminal(caplog):
    for _ in range(3):
        ask(OPEN, host="first.example")
        ask(OPEN, kind="websocket", origin="https://second.example")
    first, second = caplog.messages
    assert "first.example" in first and "https://second.example" in second
