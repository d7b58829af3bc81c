"""The GPU's time for an NCCL collective inside one server.

    time = start + hops · hop + sent bytes / (efficiency · bus bandwidth)

NCCL has three protocols and takes the one that it expects to be fastest. LL sends a flag with
every 4 bytes, so it starts soonest and wastes most. LL128 flags each 128 bytes. Simple waits at
memory fences, and fills the link. `scripts/fit_collectives.py` fits them for each kind of server.
"""

import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import msgspec

from perfcore import units
from perfcore.costmodel.counts.collectives import Collective, Exchange
from perfcore.costmodel.fits import FOLDER
from perfcore.hardware.datasheet import Datasheet

FITS = FOLDER / "links" / "nccl.toml"
FITTED_RANKS = (2, 4, 8)
ANY_PCIE = "pcie"  # the fit to every PCIe server together
# By major compute capability: the timed card with the same NVLink and NVSwitch.
_SAME_NVLINK = {8: "a100-sxm-80gb", 9: "h100-sxm", 10: "b200"}
# Added to a fit's range, as log ratios. Two servers with the same links differ by 4 to 6% on
# average. The other is a guess, for links and numbers of ranks that no timing covers.
_SIBLING_SPREAD, _UNTIMED_SPREAD = 0.1, 0.5


class Protocol(NamedTuple):
    start_s: float
    hop_s: float
    efficiency: float  # of the bus bandwidth


@dataclass(frozen=True)
class LinkFit:
    ring: Mapping[str, Protocol]
    all_to_all: Mapping[str, Protocol]
    # Bus bandwidth over the link's rate, at `FITTED_RANKS`. Over PCIe it falls as more cards
    # share the host's bridges. An all-reduce's can pass 1, where the NVSwitch does the adding.
    bus_shares: Mapping[str, tuple[float, float, float]]
    spread: float  # the ratio that nine held-out timings in ten stay within


class LinkTime(NamedTuple):
    protocol: str
    latency_s: float
    sending_s: float

    @property
    def time_s(self) -> float:
        return self.latency_s + self.sending_s


@cache
def fits() -> Mapping[str, LinkFit]:
    return msgspec.convert(tomllib.loads(FITS.read_text("utf-8")), dict[str, LinkFit])


@dataclass(frozen=True, eq=False)
class Link:
    fit: LinkFit
    rated_bytes_per_s: float  # one way, by the datasheet
    basis: str = "public"  # or sibling or datasheet, as `card.BASES` has them
    # A user's own figures, in place of the fit's.
    own_bytes_per_s: float | None = None
    own_hop_s: float | None = None

    @property
    def origin(self) -> str:
        servers = {"public": "this model of card", "sibling": "a card with the same NVLink"}
        return f"public NCCL timings of {servers.get(self.basis, 'other cards')}"

    @property
    def hop_s(self) -> float:
        """The latency that each hop adds to a small message."""
        return self.fit.ring["LL"].hop_s if self.own_hop_s is None else self.own_hop_s

    def bus_bytes_per_s(self, collective: str, ranks: int) -> float:
        """For a large message. Between the fitted numbers of ranks it is interpolated."""
        shares = self.fit.bus_shares.get(collective, self.fit.bus_shares["ring"])
        place = min(max(math.log2(ranks / FITTED_RANKS[0]), 0), len(shares) - 1)
        share = math.prod(each ** max(1 - abs(place - at), 0) for at, each in enumerate(shares))
        return self.own_bytes_per_s or share * self.rated_bytes_per_s

    def timing(self, call: Collective) -> LinkTime:
        protocols = self.fit.all_to_all if call.name == "all_to_all" else self.fit.ring
        sending_s = call.sent_bytes / self.bus_bytes_per_s(call.name, call.ranks)
        more_s = self.hop_s - self.fit.ring["LL"].hop_s
        timings = (
            LinkTime(name, start_s + call.hops * max(hop_s + more_s, 0), sending_s / efficiency)
            for name, (start_s, hop_s, efficiency) in protocols.items()
        )
        return min(timings, key=lambda timing: timing.time_s)

    def time_s(self, exchange: Exchange) -> float:
        return sum(count * self.timing(call).time_s for call, count in exchange.calls)

    def formula(self, call: Collective) -> str:
        protocol, latency_s, sending_s = timing = self.timing(call)
        return (
            f"{call.name} ({protocol}) = {units.duration(latency_s)} of latency + "
            f"{units.size(call.sent_bytes)} / {units.bandwidth(call.sent_bytes / sending_s)} = "
            f"{units.duration(timing.time_s)}"
        )

    def spread(self, ranks: int) -> float:
        """The ratio that bounds the 90% range, above and below."""
        more = {"public": 0, "sibling": _SIBLING_SPREAD}.get(self.basis, _UNTIMED_SPREAD)
        beyond = _UNTIMED_SPREAD * (ranks > FITTED_RANKS[-1])
        return math.exp(math.hypot(math.log(self.fit.spread), more, beyond))


@cache  # the same object each time, so that what was priced on it is found again
def usual_link(sheet: Datasheet | None) -> Link:
    """That of the server which this card is usually in."""
    if sheet and sheet.key in fits().keys() - {ANY_PCIE}:
        return Link(fits()[sheet.key], sheet.link_bytes_per_s)
    if not (sheet and sheet.has_nvlink):
        return Link(fits()[ANY_PCIE], (sheet or Datasheet).link_bytes_per_s, "datasheet")
    major = sheet.capability[0]
    nearest = min(_SAME_NVLINK, key=lambda timed: abs(timed - major))
    basis = "sibling" if nearest == major else "datasheet"
    return Link(fits()[_SAME_NVLINK[nearest]], sheet.link_bytes_per_s, basis)
