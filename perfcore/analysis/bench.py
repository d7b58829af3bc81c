"""The kernel benchmark: each kernel's cases, the library peers it is set against, and its goals."""

import statistics
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from perfcore.analysis.rows import Row
from perfcore.experiments import registry
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point


class Pairing(NamedTuple):
    ours: str
    peer: str
    target: float | None = None  # the least geometric mean of peer's time over ours, on Hopper


class Group(NamedTuple):
    experiment: str
    cases: Sequence[Params]
    pairings: Sequence[Pairing]

    def points(self, device: Device) -> list[Point]:
        """At each case, the variants of every pairing take turns."""
        variants = tuple(dict.fromkeys(name for pairing in self.pairings for name in pairing[:2]))
        resolve = registry.find(self.experiment).resolve
        return [Point(self.experiment, resolve(case, device), variants) for case in self.cases]


def _named(names: str, *cases: tuple[object, ...]) -> list[Params]:
    return [dict(zip(names.split(), case, strict=True)) for case in cases]


def _cubes(*sizes: int) -> list[tuple[int, ...]]:
    return [(size,) * 3 for size in sizes]


def _attention(direction: str) -> list[Params]:
    """16k tokens a batch, at a model width of 2048."""
    return [
        {
            "batch": 16384 // seq,
            "heads": 2048 // head_dim,
            "seq": seq,
            "head_dim": head_dim,
            "causal": causal,
            "direction": direction,
        }
        for head_dim, causal, seq in product((64, 128), (False, True), (1024, 4096, 16384))
    ]


def _streaming(op: str, target: float, *others: Pairing) -> Group:
    pairings = [Pairing("triton", "copy", target), Pairing("triton", "builtin"), *others]
    return Group("fusion", [{"op": op, "elements": 2**28}], pairings)


GROUPS = {
    "matmul": Group(
        "matmul",
        _named("m n k", *_cubes(2048, 4096, 8192), (4096, 14336, 4096), (8192, 50304, 768)),
        [Pairing("triton", "torch", 0.97), Pairing("triton_pointers", "torch")],
    ),
    "misaligned": Group(
        "matmul",
        _named("m n k", *_cubes(1793, 2049, 2050), (8192, 50257, 768)),
        [Pairing("triton", "torch", 2.0), Pairing("triton_pointers", "torch")],
    ),
    "forward": Group(
        "attention",
        _attention("forward"),
        [
            Pairing("triton", "cudnn", 0.90),
            Pairing("triton", "flash", 1.4),
            Pairing("triton_pointers", "flash"),
        ],
    ),
    "backward": Group(
        "attention",
        _attention("backward"),
        [
            Pairing("triton", "flash", 1.15),
            Pairing("triton", "cudnn"),
            Pairing("triton_pointers", "flash"),
        ],
    ),
    "decode": Group(
        "decode",
        _named("batch context", (1, 4096), (1, 32768), (16, 4096), (64, 8192)),
        [
            Pairing("triton", "cudnn", 0.95),
            Pairing("triton", "flash"),
            Pairing("triton_paged", "triton", 0.91),  # at most 10% longer
        ],
    ),
    "gelu": _streaming("gelu", 0.97, Pairing("cuda", "copy", 0.97)),
    "softmax": _streaming("softmax", 0.90),
    "rmsnorm": _streaming("rmsnorm", 0.90),
    "linear": Group(
        "linear",
        _named("n k", (14336, 4096), (4096, 14336)),
        [Pairing("int8", "torch", 1.6), Pairing("int4", "torch", 2.3)],
    ),
}


def _case(ours: Row, peer: Row) -> dict[str, Any]:
    missing = [
        f"{row.variant}: {row.reason or row.status}" for row in (ours, peer) if not row.time_s
    ]
    return {
        "params": ours.case.params,
        "ours_s": ours.time_s,
        "peer_s": peer.time_s,
        "speedup": peer.time_s / ours.time_s if ours.time_s and peer.time_s else None,
        "contended": ours.contended or peer.contended,
        "reason": "; ".join(missing) or None,
    }


def compare(name: str, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """A record for each pairing of a group. One missing case leaves it without a mean."""
    records = []
    for ours, peer, target in GROUPS[name].pairings:
        sides = ([row for row in rows if row.variant == variant] for variant in (ours, peer))
        cases = [_case(*pair) for pair in zip(*sides, strict=True)]
        speedups = [case["speedup"] for case in cases]
        mean = statistics.geometric_mean(speedups) if all(speedups) else None
        target = target if rows[0].case.device.capability == (9, 0) else None
        contended = any(case["contended"] for case in cases)
        records.append(
            {
                "group": name,
                "experiment": GROUPS[name].experiment,
                "ours": ours,
                "peer": peer,
                "speedup": mean,
                "lowest": mean and min(speedups),
                "highest": mean and max(speedups),
                "target": target,
                "met": mean >= target if mean and target and not contended else None,
                "cases": cases,
            }
        )
    return records
