"""What it costs when a worker dies during a point: one variant, where that can be told."""

import re
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from perfcore.results.types import Measurement, Point, Profile, now
from perfcore.runner.turns import COUNTING, TIMING

_ONE_VARIANT = re.compile(r"(?:compiling and checking|checking|profiling) (.+)")


def unmeasured(point: Point, variant: str, status: str, reason: str) -> Measurement:
    case = (point.experiment, variant, point.params, point.load)
    return Measurement(*case, status, reason, measured_at=now())


class Attempt:
    """Follows a worker's stages through one point."""

    def __init__(self, lane: str, point: Point, limit_s: float) -> None:
        self._lane, self._point, self._limit_s = lane, point, limit_s
        self._stage, self._variant = "setting up", ""
        self._started_s = self._variant_started_s = time.monotonic()

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self._started_s

    def note(self, stage: str) -> None:
        self._stage = stage
        if stage == "timing":  # the variants take turns
            self._variant = ""
        elif (match := _ONE_VARIANT.fullmatch(stage)) and match[1] in self._point.variants:
            self._variant, self._variant_started_s = match[1], time.monotonic()

    def reason(self, death: object) -> str:
        if self.elapsed_s >= self._limit_s:
            death = f"the worker was stopped at the point's limit of {self._limit_s:.0f} s"
        return f"{death}, while {self._stage}"

    def _culprits(self) -> tuple[str, ...]:
        if len(self._point.variants) <= 1:
            return self._point.variants
        own_s = time.monotonic() - self._variant_started_s
        others_took_the_time = self.elapsed_s >= self._limit_s and own_s < self._limit_s / 2
        return (self._variant,) if self._variant and not others_took_the_time else ()

    def failures(self, reason: str) -> Sequence[Measurement | Profile]:
        point, names = self._point, self._culprits()
        if self._lane != TIMING:
            failed = Profile(point.experiment, "", point.params, reason=reason)
            counters: list[Any] | None = [] if self._lane == COUNTING else None
            return [replace(failed, variant=name, counters=counters) for name in names]
        status = "out_of_memory" if reason.startswith("OutOfMemoryError") else "failed"
        return [unmeasured(point, name, status, reason) for name in names]

    def retries(self) -> list[Point]:
        """The other variants together or, with no culprit, each one alone."""
        culprits = self._culprits()
        rest = tuple(name for name in self._point.variants if name not in culprits)
        groups = [rest] if culprits else [(name,) for name in rest]
        return [replace(self._point, variants=group) for group in groups if group]
