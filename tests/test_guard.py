"""The guard, called in this process as the ASGI server would call it."""

import asyncio

import pytest
from starlette.responses import PlainTextResponse

from perfcore.server.guard import Guard, Policy

OPEN, LOCKED = Policy(), Policy("secret")


def ask(policy, path="/", query="", kind="http", bound="127.0.0.1", method="GET", **headers):
    """The status (or a WebSocket's close code) and the response's headers."""
    sent = []

    async def send(message):
        sent.append(message)

    async def app(scope, receive, send):
        await PlainTextResponse("app")(scope | {"type": "http"}, receive, send)

    scope = {
        "type": kind,
        **({"method": method} if kind == "http" else {}),
        "scheme": "http",
        "path": path,
        "query_string": query.encode(),
        "server": (bound, 8501),
        "headers": [(k.encode(), v.encode()) for k, v in ({"host": "localhost"} | headers).items()],
    }
    asyncio.run(Guard(app, lambda: policy)(scope, None, send))
    first = sent[0]
    return first.get("status") or first["code"], dict(first.get("headers", ()))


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
    assert (status, headers[b"location"]) == (303, b"/matmul?size=1793")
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
