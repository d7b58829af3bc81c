"""The model's error on random cases that calibration never saw."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from perfcore.analysis import mixes
from perfcore.analysis.rows import Row
from perfcore.experiments import registry
from perfcore.experiments.spec import Case, Param
from perfcore.hardware.device import Device
from perfcore.results import recorded
from perfcore.results.types import Point

CASES = Param("cases", "Cases", 300, "About a minute for 300", 2000)
SEED = Param("seed", "Seed", 1, "The same seed draws the same cases", 10**9, low=0)
PUBLIC_SCORES: Path = recorded.FOLDER.with_name("public_scores.json")  # from benchmarks/cards.py
_LARGEST_SHARE = 0.25  # of the card's memory
_LARGEST_SCORES_BYTES = 4e9  # for naive attention, which is otherwise most of the time
_BACKENDS = ("naive", "flash", "cudnn", "triton", "cuda")


class Family(NamedTuple):
    experiment: str
    mix: mixes.Mix
    variants: tuple[str, ...]
    weight: int  # its cases, of every 300


FAMILIES = {
    "llm": Family("matmul", mixes.llm, ("torch",), 60),
    "aligned": Family("matmul", mixes.aligned, ("torch",), 60),
    "ragged": Family("matmul", mixes.ragged, ("torch",), 30),
    "other": Family("matmul", mixes.other_products, ("torch",), 55),
    "batched": Family("bmm", mixes.batches, ("torch",), 20),
    "pointwise": Family("fusion", mixes.pointwise, ("eager", "builtin", "triton"), 35),
    "forward": Family("attention", partial(mixes.attention, direction="forward"), _BACKENDS, 18),
    "backward": Family("attention", partial(mixes.attention, direction="backward"), _BACKENDS, 8),
    "decode": Family("decode", mixes.decode, ("flash", "cudnn", "triton", "triton_paged"), 14),
}
# The mean error that each line of the report should stay under.
TARGETS = {
    "bf16 matmul": 0.08,
    "llm": 0.05,
    "aligned": 0.07,
    "ragged": 0.15,
    "other": 0.12,
    "pointwise": 0.05,
    **{f"{backend} attention": 0.08 for backend in _BACKENDS},
}
_SCALED_TARGET = 0.12  # for every line, where the model is scaled from another card's
LABELS = {
    "llm": "matmul: llm",
    "aligned": "matmul: aligned",
    "ragged": "matmul: ragged",
    "other": "other matmuls",
    "batched": "batched matmul",
    "decode": "decode attention",
}


class Drawn(NamedTuple):
    family: str
    point: Point


def _is_small(family: Family, case: Case) -> bool:
    footprint_bytes = registry.find(family.experiment).cost(case).footprint_bytes
    most_bytes = _LARGEST_SHARE * case.device.memory_bytes
    return footprint_bytes <= (
        min(most_bytes, _LARGEST_SCORES_BYTES) if case.variant == "naive" else most_bytes
    )


def draw(device: Device, seed: int, cases: int, names: Sequence[str] = (*FAMILIES,)) -> list[Drawn]:
    """About `cases` points, none of them a calibration's probe, and none twice."""
    taken = [(point.experiment, point.params) for point in mixes.probe_points(device)]
    seen = {(name, *params.values()) for name, params in taken}
    weights, drawn = sum(FAMILIES[name].weight for name in names), []
    for name in names:
        family, rng = FAMILIES[name], Random(f"{name} {seed}")
        wanted, mine = max(1, round(cases * family.weight / weights)), 0
        for _ in range(20 * wanted):  # a mix can run out of shapes
            params = registry.find(family.experiment).resolve(family.mix(rng), device)
            variants = tuple(
                v for v in family.variants if _is_small(family, Case(params, v, device))
            )
            if variants and (key := (family.experiment, *params.values())) not in seen:
                seen.add(key)
                drawn.append(Drawn(name, Point(family.experiment, params, variants)))
                mine += 1
            if mine == wanted:
                break
    return drawn


def with_families(drawn: Sequence[Drawn], rows: Sequence[Row]) -> list[tuple[str, Row]]:
    """`rows` are those of `drawn`'s points, in order."""
    families = (each.family for each in drawn for _ in each.point.variants)
    return list(zip(families, rows, strict=True))


def line_of(family: str, row: Row) -> str:
    """Attention is judged by backend, with both directions together."""
    return f"{row.variant} attention" if row.experiment.name == "attention" else family


def is_scored(row: Row) -> bool:
    return row.error is not None and not row.contended


def roofline_error(row: Row) -> float | None:
    return abs(row.roofline_s / row.time_s - 1) if row.roofline_s and row.time_s else None


def in_range(row: Row) -> bool:
    prediction = row.prediction
    return bool(prediction and row.time_s and prediction.low_s <= row.time_s <= prediction.high_s)


def scores(rows: Sequence[tuple[str, Row]], *, scaled: bool = False) -> list[dict[str, Any]]:
    """For each family of (family, row) pairs, and for all of them. A shared card's are left out."""
    lines: dict[str, list[Row]] = {"bf16 matmul": []}
    for family, row in rows:
        if is_scored(row):
            lines.setdefault(line_of(family, row), []).append(row)
            if family in ("llm", "aligned", "ragged"):
                lines["bf16 matmul"].append(row)
    lines["all"] = [row for _, row in rows if is_scored(row)]
    records = []
    for name, scored in lines.items():
        errors = [row.error or 0.0 for row in scored]
        plain = [error for row in scored if (error := roofline_error(row)) is not None]
        if scored:
            records.append(
                {
                    "family": LABELS.get(name, name),
                    "timings": len(scored),
                    "mean_error": fmean(errors),
                    "target_error": _SCALED_TARGET if scaled else TARGETS.get(name),
                    "worst_error": max(errors),
                    "in_range_share": fmean(map(in_range, scored)),
                    "roofline_error": fmean(plain) if plain else None,
                }
            )
    return records


def public_scores() -> list[dict[str, Any]]:
    """The error on each card's held-out public timings, which are not themselves shipped."""
    return list(json.loads(PUBLIC_SCORES.read_text("utf-8")))


def worst(rows: Sequence[tuple[str, Row]], count: int = 10) -> list[dict[str, Any]]:
    ranked = sorted(
        (pair for pair in rows if is_scored(pair[1])), key=lambda pair: -(pair[1].error or 0)
    )
    return [
        {
            "family": LABELS.get(family, line_of(family, row)),
            "variant": row.variant,
            "error": row.error,
            "predicted_s": row.predicted_s,
            "measured_s": row.time_s,
            "case": command(row),
        }
        for family, row in ranked[:count]
    ]


def command(row: Row) -> str:
    """The row's case, as `perfcore run` takes it."""
    settings = (f"{name}={str(value).lower()}" for name, value in row.case.params.items())
    return " ".join([row.experiment.name, *settings])
