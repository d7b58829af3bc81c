"""The settings for the link between cards, which start from NCCL's figures on this card."""

from dataclasses import replace
from functools import lru_cache

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.collectives import Exchange
from perfcore.costmodel.timing.collectives import Link, usual_link
from perfcore.experiments.fractional import Fractional
from perfcore.ui.frame.controls import Controls


@lru_cache(maxsize=64)  # like `usual_link`, the same object for the same figures
def _with_own(link: Link, bytes_per_s: float | None, hop_s: float | None) -> Link:
    return replace(link, own_bytes_per_s=bytes_per_s, own_hop_s=hop_s)


def choose(controls: Controls, card: Card, collective: str, ranks: int) -> Link:
    link = usual_link(card.sheet)
    usual_gb_per_s = float(f"{link.bus_bytes_per_s(collective, ranks) / 1e9:.3g}")
    usual_us = float(f"{link.hop_s * 1e6:.3g}")
    meaning = "Bus bandwidth on a large message, as nccl-tests or the Collectives page reports it"
    gb_per_s, hop_us = controls.numbers(
        Fractional("link_gb_per_s", "Link, GB/s", usual_gb_per_s, meaning, 100_000),
        Fractional("hop_us", "Hop, µs", usual_us, "Latency from one card to the next", 1000, low=0),
    )
    return _with_own(
        link,
        None if gb_per_s == usual_gb_per_s else gb_per_s * 1e9,
        None if hop_us == usual_us else hop_us * 1e-6,
    )


def described(link: Link, collective: str, ranks: int) -> str:
    """Completes "predicted only, ..."."""
    figures = (
        f"on a link of {units.bandwidth(link.bus_bytes_per_s(collective, ranks))} and "
        f"{units.number(link.hop_s * 1e6)} µs a hop"
    )
    if link.own_bytes_per_s or link.own_hop_s is not None:
        return f"{figures}, as set in the sidebar"
    return f"{figures}, from {link.origin}; set yours in the sidebar"


def formula(link: Link, exchange: Exchange) -> list[str]:
    lines = [link.formula(call) for call, _ in exchange.calls]
    terms = " + ".join(f"{count:,} · {call.name}" for call, count in exchange.calls)
    return [*lines, f"link = {terms} = {units.duration(link.time_s(exchange))}"]
