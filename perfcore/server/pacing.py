"""Sharing one Python process between many pages, each of which polls while it measures."""

import asyncio
import time
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perfcore.ui.streamlit_compat import ends_rerun, requested_rerun

_GAP_S = 0.3  # for each other page that polls: about three times what a redraw takes
_FORGOTTEN_S = 10.0  # a page that has not asked for this long is no longer polling
_AT_ONCE = 2
_SLOT_S = 1.0  # a longer redraw is probably waiting for something, and lets the next one start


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
            while rerun := requested_rerun((message := await receive()).get("bytes") or b""):
                if not rerun.is_poll or self._pace.answers(page, rerun.fragment_id):
                    await self._slots.take(page)
                    break
            return message

        async def watched(message: Message) -> None:
            if ends_rerun(message.get("bytes") or b""):
                self._slots.release(page)
            await send(message)

        await self._app(scope, paced, watched)
