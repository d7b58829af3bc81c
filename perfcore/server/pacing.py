"""Sharing one Python process between many pages, each of which polls while it measures."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from streamlit.proto.BackMsg_pb2 import BackMsg
from streamlit.proto.ForwardMsg_pb2 import ForwardMsg

_GAP_S = 0.3  # for each other page that polls: about three times what a redraw takes
_FORGOTTEN_S = 10.0  # a page that has not asked for this long is no longer polling
_AT_ONCE = 2
_SLOT_S = 1.0  # a longer redraw is probably waiting for something, and lets the next one start
_SMALL_BYTES = 512  # the message that ends a redraw is shorter


class Pace:
    """Which polls are answered. A lone page's all are, and many pages' about three a second."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._polls: dict[tuple[int, str], tuple[float, float]] = {}  # last asked, last answered

    def answers(self, page: int, fragment: str) -> bool:
        now_s = self._clock()
        self._polls = {k: at for k, at in self._polls.items() if now_s - at[0] < _FORGOTTEN_S}
        others = {other for other, _ in self._polls} - {page}
        last = self._polls.get((page, fragment))
        due = last is None or now_s - last[1] >= _GAP_S * len(others)
        self._polls[page, fragment] = (now_s, last[1] if last and not due else now_s)
        return due


class Slots:
    """A few redraws at a time, in order. Twenty threads would fight the queue's for the GIL."""

    def __init__(self) -> None:
        self._free = asyncio.Semaphore(_AT_ONCE)
        self._held: dict[int, asyncio.TimerHandle] = {}

    async def take(self, page: int) -> None:
        if page not in self._held:
            await self._free.acquire()
            self._held[page] = asyncio.get_running_loop().call_later(_SLOT_S, self.release, page)

    def release(self, page: int) -> None:
        if timer := self._held.pop(page, None):
            timer.cancel()
            self._free.release()


def _redraw_request(message: Message) -> Any:
    try:
        request = BackMsg.FromString(message.get("bytes") or b"")
    except DecodeError:
        return None  # Streamlit answers it
    return request.rerun_script if request.HasField("rerun_script") else None


def _is_poll(request: Any) -> bool:
    return request.is_auto_rerun and not any(w.trigger_value for w in request.widget_states.widgets)


def _ends_a_redraw(message: Message) -> bool:
    if not 0 < len(data := message.get("bytes") or b"") < _SMALL_BYTES:
        return False
    sent = ForwardMsg.FromString(data)
    cut_short = sent.script_finished == ForwardMsg.FINISHED_EARLY_FOR_RERUN
    return sent.HasField("script_finished") and not cut_short


class Pacing:
    """ASGI middleware. It drops only polls, which pages send again anyway."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._pace, self._slots = app, Pace(), Slots()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "websocket":
            await self._app(scope, receive, send)
            return
        page = id(scope)

        async def paced() -> Message:
            while (request := _redraw_request(message := await receive())) is not None:
                if not _is_poll(request) or self._pace.answers(page, request.fragment_id):
                    await self._slots.take(page)
                    break
            return message

        async def watched(message: Message) -> None:
            if _ends_a_redraw(message):
                self._slots.release(page)
            await send(message)

        await self._app(scope, paced, watched)
