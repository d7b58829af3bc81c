"""The kernel benchmark: each kernel's cases, the library peers it is set against, and its goals."""

import statistics
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

from perfcore.analysis import mixes
from perfcore.analysis.rows import Row
from perfcore.experiments import registry
from perfcore.experiments.linear import TORCH_INT4
from perfcore.experiments.matmul import LADDER
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

# Peers that are no variant: at each case the fastest of a group's libraries, and the datasheet.
FASTEST, ROOFLINE = "fastest library", "roofline"
_LIBRARIES = ("torch", TORCH_INT4, "cudnn", "flash")


class Pairing(NamedTuple):
    """Targets are for the peer's time over ours, on Hopper."""

    ours: str
    peer: str
    target: float | None = None  # the least geometric mean
    lowest_target: float | None = None  # and the least that any one case may have


class Group(NamedTuple):
    experiment: str
    mix: mixes.Mix
    cases: int
    pairings: Sequence[Pairing]

    @property
    def variants(self) -> tuple[str, ...]:
        names = dict.fromkeys(name for pairing in self.pairings for name in pairing[:2])
        return tuple(name for name in names if name not in (FASTEST, ROOFLINE))

    def points(self, device: Device, seed: int) -> list[Point]:
        """Fresh cases. At each, the variants of every pairing take turns."""
        rng, experiment = Random(seed), registry.find(self.experiment)
        load = "sustained" if experiment.outlasts_burst else "burst"
        drawn = (experiment.resolve(self.mix(rng), device) for _ in range(self.cases))
        return [Point(self.experiment, case, self.variants, load) for case in drawn]


def _multiples_of_64(rng: Random) -> Params:
    return {name: mixes.size(rng, 256, 11584, 64) for name in "mnk"}


def _square(rng: Random) -> Params:
    return dict.fromkeys("mnk", rng.randrange(1024, 4097, 64))


def _misaligned(rng: Random) -> Params:
    """N or K is odd, or twice an odd number."""
    return _multiples_of_64(rng) | {
        rng.choice("nk"): mixes.size(rng, 1024, 11584, 4) + rng.randint(1, 3)
    }


def _attention(rng: Random, direction: str) -> Params:
    """Causal, with grouped queries and a ragged length: about 16k tokens at a width of 4096."""
    seq, head_dim = mixes.size(rng, 1024, 16384), rng.choice((64, 128, 256))
    heads = {"heads": 4096 // head_dim, "kv_heads": 4096 // head_dim // rng.choice((2, 4, 8))}
    shape = {"batch": 16384 // seq, "seq": seq, "head_dim": head_dim, **heads}
    return shape | {"causal": True, "direction": direction}


def _matmuls(mix: mixes.Mix, *targets: float) -> Group:
    """The ladder's steps on tensor cores. The last, which `matmul` runs, is held to the targets."""
    _, *steps, last = LADDER
    pairings = [Pairing(last, "torch", *targets), *(Pairing(name, "torch") for name in steps)]
    return Group("matmul", mix, 16, pairings)


def _attentions(direction: str, *targets: float) -> Group:
    pairings = [Pairing("cuda", "cudnn", *targets), Pairing("cuda", "flash")]
    pairings += [Pairing("cuda", FASTEST), Pairing("triton", "cudnn"), Pairing("triton", "flash")]
    return Group("attention", partial(_attention, direction=direction), 8, pairings)


def _streaming(op: str, target: float, *others: Pairing) -> Group:
    def mix(rng: Random) -> Params:
        return {"op": op, "elements": mixes.size(rng, 2**26, 2**28, 4096)}

    pairings = [Pairing("triton", "copy", target), Pairing("triton", "builtin"), *others]
    return Group("fusion", mix, 2, pairings)


def _linear(tokens: int, int4_target: float, int8_target: float | None = None) -> Group:
    """Weights of 32 MB or more in bf16: smaller ones are bound by the launch."""

    def mix(rng: Random) -> Params:
        while (layer := mixes.llm(rng))["n"] * layer["k"] < 2**24:
            pass
        return {"tokens": tokens, "n": layer["n"], "k": layer["k"]}

    pairings = [Pairing("int8", "torch", int8_target), Pairing("int4", "torch", int4_target)]
    pairings += [Pairing("int4", TORCH_INT4, 1.1), Pairing("int4", FASTEST)]
    return Group("linear", mix, 6, pairings)


def _decoder(rng: Random) -> Params:
    """At batch 1 the roofline is the time to read the weights and the cache."""
    return {"model": "llama-3.1-8b", "batch": 1, "context": mixes.size(rng, 512, 8192)}


GROUPS = {
    "llm": _matmuls(mixes.llm, 1.0, 0.85),
    "matmul": _matmuls(_multiples_of_64, 0.98, 0.85),
    "squares": _matmuls(_square, 0.98, 0.9),
    "misaligned": _matmuls(_misaligned, 4.0),
    "forward": _attentions("forward", 1.0, 0.9),
    "backward": _attentions("backward", 0.95),
    "decode": Group(
        "decode",
        mixes.decode,
        8,
        [
            Pairing("triton", "cudnn", 0.95),
            Pairing("triton", "flash"),
            Pairing("triton_paged", "triton", 0.91),  # at most 10% longer
            Pairing("triton", FASTEST),
        ],
    ),
    "gelu": _streaming("gelu", 0.97, Pairing("cuda", "copy", 0.97)),
    "softmax": _streaming("softmax", 0.90),
    "rmsnorm": _streaming("rmsnorm", 0.90),
    "linear": _linear(1, 3.0, 1.6),
    "linear4": _linear(4, 2.8),
    "linear16": _linear(16, 2.5),
    "linear64": _linear(64, 1.3),
    "decoder": Group("generate", _decoder, 2, [Pairing("graph", ROOFLINE, 0.8)]),
}


def _case(rows: Sequence[Row], ours: str, peer: str) -> dict[str, Any]:
    """`rows` are one case's. A library that refuses the case is not among the fastest's rivals."""
    (own,) = (row for row in rows if row.variant == ours)
    peers = [row for row in rows if row.variant in (_LIBRARIES if peer == FASTEST else [peer])]
    peers = [row for row in peers if row.status != "unsupported"] or peers
    missing = [
        f"{row.variant}: {row.reason or row.status}" for row in (own, *peers) if not row.time_s
    ]
    peer_s = min((row.time_s or 0 for row in peers), default=own.roofline_s) or None
    if not (peers or peer_s):
        missing.append(f"{peer}: the catalogue has no datasheet of this card")
    return {
        "params": own.case.params,
        "ours_s": own.time_s,
        "peer_s": peer_s,
        "speedup": peer_s / own.time_s if own.time_s and peer_s else None,
        "contended": any(row.contended for row in (own, *peers)),
        "reason": "; ".join(missing) or None,
    }


def compare(name: str, rows: Sequence[Row]) -> list[dict[str, Any]]:
    """A record for each pairing of a group. One missing case leaves it without a mean."""
    records, count = [], len(GROUPS[name].variants)
    for ours, peer, target, lowest_target in GROUPS[name].pairings:
        cases = [_case(rows[at : at + count], ours, peer) for at in range(0, len(rows), count)]
        speedups = [case["speedup"] for case in cases]
        mean = statistics.geometric_mean(speedups) if all(speedups) else None
        if rows[0].case.device.capability != (9, 0):
            target = lowest_target = None
        contended = any(case["contended"] for case in cases)
        met = None
        if mean and target and not contended:
            met = mean >= target and min(speedups) >= (lowest_target or 0)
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
                "lowest_target": lowest_target,
                "met": met,
                "cases": cases,
            }
        )
    return records
