"""A card's clock and power over a stretch of steady work, from NVML."""

import statistics
import threading
import time
from typing import Self

import pynvml

from perfcore.hardware.device import Device
from perfcore.hardware.nvml import ask, handles, watts

_POLL_S = 0.005


class Meter:
    """The energy counter moves in steps of up to 100 ms, so power is taken from step to step."""

    def __init__(self, device: Device) -> None:
        self._handles, self._stop = handles(device), threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._clocks_mhz: list[int] = []
        self._powers_w: list[float] = []
        self._steps: list[tuple[float, int]] = []  # seconds and millijoules

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self._stop.set()
        self._thread.join()

    def _poll(self) -> None:
        last_mj = None
        while self._handles and not self._stop.wait(_POLL_S):
            card = self._handles.card
            if (energy_mj := ask("TotalEnergyConsumption", card)) != last_mj and energy_mj:
                self._steps += [] if last_mj is None else [(time.perf_counter(), energy_mj)]
                last_mj = energy_mj
            self._clocks_mhz += filter(None, [ask("ClockInfo", card, pynvml.NVML_CLOCK_SM)])
            self._powers_w += filter(None, [watts("PowerUsage", card)])

    def readings(self, call_s: float) -> dict[str, float]:
        """Whichever of them the card reports. Without a counter, power is the sensor's."""
        found = {}
        if self._clocks_mhz:
            found["clock_hz"] = 1e6 * statistics.median(self._clocks_mhz)
        if len(self._steps) > 1:
            (first_s, first_mj), (last_s, last_mj) = self._steps[0], self._steps[-1]
            found["power_w"] = (last_mj - first_mj) / 1e3 / (last_s - first_s)
        elif self._powers_w:
            found["power_w"] = statistics.median(self._powers_w)
        if "power_w" in found:
            found["energy_j"] = found["power_w"] * call_s
        if self._handles and (limit_w := watts("EnforcedPowerLimit", self._handles.card)):
            found["power_limit_w"] = limit_w
        return found
