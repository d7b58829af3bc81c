"""One variant at one setting, and what a declaration may read of its result."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.terms import Priced
from perfcore.findings import Finding
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Params


class Case(NamedTuple):
    """One variant at one set of parameters on one device."""

    params: Params
    variant: str
    device: Device

    def finding(self, cause: str, detail: str = "", /, **figures: Any) -> Finding:
        return Finding(self.variant, cause).with_detail(detail, **figures)


class Result(Protocol):
    """A case with its prediction and its measurement. The analysis's `Row` is one."""

    case: Case
    load: str
    status: str
    cost: Cost
    measurement: Measurement | None

    @property
    def variant(self) -> str: ...
    @property
    def time_s(self) -> float | None: ...
    @property
    def predicted_s(self) -> float | None: ...
    @property
    def peak_memory_bytes(self) -> int | None: ...
    @property
    def priced(self) -> Sequence[Priced]: ...
    @property
    def card(self) -> Card: ...
