"""Refit the kernel traits of the calibrated model: `python scripts/fit_traits.py RUN.json ...`.

The files come from `perfcore accuracy --out` or `perfcore run --out`, on one Hopper card. It
rewrites perfcore/costmodel/timing/fitted.py. Calibrate again afterwards, and judge the result on
cases with another seed.
"""

import gzip
import json
import math
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from perfcore.calibration.fitting import Sample, family_of, log_errors, minimise
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import DecodeAttention, FusedAttention, Gemm
from perfcore.costmodel.timing import fitted
from perfcore.costmodel.timing.gemm import path
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware.device import Device

# A key is (the field of Traits, the entry, its field), or ("card", the constant, "").
Key = tuple[str, Any, str]

_HEADER = '''"""Written by scripts/fit_traits.py, from {count:,} timings on the {name}.

CONSTANTS are that card's, and are where every calibration starts from.
"""

from perfcore.costmodel.timing.traits import Attending, Decoding, Path, Streaming, Traits

'''
# These only trade against a trait, so they stay at what the ceilings and NVML show.
_HELD = (
    "clock_hz",
    "eager_launch_s",
    "sustained_share",
    "dram_bytes_per_s",
    "dram_read_bytes_per_s",
)
_ANCHORS = [("paths", "flexible", name) for name in ("load_share", "store_share")]
_ANCHORS += [
    ("paths", p, name) for p in ("load4", "load2") for name in ("load_share", "math_share")
]


def _read(file: str) -> Any:
    data = Path(file).read_bytes()
    return json.loads(gzip.decompress(data) if file.endswith(".gz") else data)


def _values(card: Card) -> dict[Key, float]:
    """Every number that may move. A trait of zero is one that the kernel does not have."""
    values: dict[Key, Any] = {("card", name, ""): v for name, v in card.constants.items()}
    for field, table in vars(card.traits).items():
        for entry, value in table.items() if isinstance(table, dict) else [(None, table)]:
            named = value._asdict() if isinstance(value, tuple) else {"": value}  # type: ignore[attr-defined]
            values |= {(field, entry, name): number for name, number in named.items()}
    return {
        key: value
        for key, value in values.items()
        if value and key[0] != "spreads" and key[2] not in ("family", "block")
        if key[1] not in _HELD and key not in _ANCHORS
    }


def _with(card: Card, values: dict[Key, float]) -> Card:
    fields: dict[str, Any] = vars(card.traits) | {"card": card.constants}
    for (field, entry, name), value in values.items():
        if entry is None:
            fields[field] = value
        else:
            new = fields[field][entry]._replace(**{name: value}) if name else value
            fields[field] = {**fields[field], entry: new}
    constants = fields.pop("card")
    return replace(card, constants=constants, traits=replace(card.traits, **fields))


def _limits(key: Key) -> tuple[float, float]:
    """What is physically possible. A fit outside it would not carry over to another card."""
    name = key[2] or (key[1] if key[0] == "card" else key[0])
    if name in ("bandwidth_share", "tail_share", "hit_saving", "warm_saving"):
        return 1e-3, 1
    if name.endswith("overlap") or name.startswith("slower"):
        return 1, 30
    return (1e-3, 1.15) if name.endswith(("math_share", "ward_share")) else (1e-300, 1e300)


def _stage(sample: Sample, card: Card) -> tuple[int, str]:
    """Kernels that are timed alone come first, so that a chain has only its own left to fit."""
    kernel, alone = sample.cost.kernels[0].kernel, len(sample.cost.kernels) == 1
    if isinstance(kernel, Gemm):
        name = path(kernel, card)
        return (1 if name == "flexible" else 2, name) if alone else (3, "chains")
    if isinstance(kernel, FusedAttention):
        return 2, f"{kernel.backend} {kernel.backward}"
    if isinstance(kernel, DecodeAttention):
        return 2, kernel.backend
    return (
        (0, "streams" if alone else "streams in chains")
        if sample.cost.unit == "fp32"
        else (2, "quantised")
    )


def _fit(card: Card, samples: list[Sample], left: dict[Key, float]) -> Card:
    """Fit the numbers that these samples depend on, and take them out of `left`."""
    before = log_errors(samples, card)
    free = {
        key: left.pop(key)
        for key in list(left)
        if log_errors(samples, _with(card, {key: 1.1 * left[key]})) != before
    }
    best = minimise(lambda values: log_errors(samples, _with(card, values)), free, 0.04, _limits)
    return _with(card, {key: float(f"{value:.3g}") for key, value in best.items()})


def _spreads(samples: list[Sample], card: Card) -> dict[str, float]:
    """The 93rd percentile of these errors, which is about the 90th of unseen cases'."""
    errors = defaultdict(list)
    for sample, error in zip(samples, log_errors(samples, card), strict=True):
        errors[family_of(sample.cost, card)].append(abs(error))
    errors.pop("unmodelled", None)
    return dict(card.traits.spreads) | {
        family: round(math.exp(statistics.quantiles(sizes, n=14)[-1]), 2)
        for family, sizes in errors.items()
    }


def main() -> None:
    samples, stages = [], defaultdict(list)
    for document in map(_read, sys.argv[1:]):
        device = Device(**document["device"] | {"capability": (*document["device"]["capability"],)})
        for row in document["rows"]:
            if row["time_s"] and not row["throttle"] and not row["contended"]:
                experiment = registry.find(row.get("experiment") or document["experiment"])
                cost = experiment.cost(Case(row["params"], row["variant"], device))
                samples.append(Sample(cost, row["time_s"]))
    card = Card(device, l2_bytes=device.l2_bytes, constants=fitted.CONSTANTS)
    for sample in samples:
        stages[_stage(sample, card)].append(sample)
    left = _values(card)
    for stage in sorted(stages):
        card = _fit(card, stages[stage], left)
    traits = replace(card.traits, spreads=_spreads(samples, card))
    Path(fitted.__file__).write_text(
        _HEADER.format(count=len(samples), name=device.name)
        + f"SM_COUNT = {device.sm_count}\nCONSTANTS = {card.constants}\nTRAITS = {traits}\n"
    )
    subprocess.run([sys.executable, "-m", "ruff", "format", fitted.__file__], check=True)


if __name__ == "__main__":
    main()
