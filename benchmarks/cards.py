"""The error on other cards: `python benchmarks/cards.py FOLDER [--save]`.

FOLDER holds the public timings that docs/development.md describes. Each line is predicted as
`perfcore predict --gpu` predicts it. `--save` keeps the first table for the Accuracy page.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from perfcore import escapes, files, sources, units
from perfcore.analysis import accuracy
from perfcore.calibration import public
from perfcore.calibration.public import PublicTiming
from perfcore.costmodel import fits, scaling
from perfcore.costmodel.card import Card
from perfcore.costmodel.predict import Prediction, predict
from perfcore.results import calibrations

_TARGETS = {"bf16": 0.10, "fp32": 0.10, "fp8": 0.16, "fp4": 0.16}
_L40S_TARGET, _SIBLING_TARGET = 0.12, 0.13
# A card, and the architecture that stands in for its own when that is held out whole.
_STAND_INS = {
    "a100-sxm-80gb": "rtx-blackwell",
    "a100-pcie-40gb": "volta",
    "b200": "hopper",
    "l40s": "ampere",
    "l4": "ampere",
    "rtx-pro-6000-server": "ada",
    "t4": "ada",
    "v100-pcie-32gb": "ampere",
}


def score(gpu: str, kind: str, pairs: Sequence[tuple[Prediction, float]]) -> dict[str, Any]:
    errors = [abs(prediction.time_s / time_s - 1) for prediction, time_s in pairs]
    bases = [prediction.basis for prediction, _ in pairs]
    return {
        "gpu": gpu,
        "timings_of": kind,
        "basis": max(bases, key=bases.count),
        "timings": len(pairs),
        "mean_error": round(fmean(errors), 4),
        "worst_error": round(max(errors), 4),
        "in_range_share": round(fmean(p.low_s <= s <= p.high_s for p, s in pairs), 4),
    }


def scored(rows: Iterable[PublicTiming], cards: dict[str, Card]) -> list[dict[str, Any]]:
    pairs = defaultdict(list)
    for row in rows:
        if card := cards.get(row.gpu):
            prediction = predict(row.cost(card.device).kernels, card)
            assert prediction, "a card has a rate for each dtype that was timed on it"
            pairs[row.gpu, row.kind].append((prediction, row.time_s))
    return [score(*key, each) for key, each in sorted(pairs.items())]


def held_out_rows(rows: Sequence[PublicTiming]) -> list[dict[str, Any]]:
    cards = {row.gpu: sources.predicted(row.gpu).card() for row in rows}
    lines = scored((row for row in rows if row.held_out), cards)
    for line in lines:
        is_l40s = (line["gpu"], line["timings_of"]) == ("l40s", "bf16")
        line["target_error"] = _L40S_TARGET if is_l40s else _TARGETS.get(line["timings_of"])
    return lines


def siblings(rows: Sequence[PublicTiming]) -> list[dict[str, Any]]:
    """The only two cards of one architecture that are timed in the same dtype."""
    lines = []
    for gpu, other in (("h100-sxm", "h200-sxm"), ("h200-sxm", "h100-sxm")):
        source = sources.RecordedSource(gpu).using(calibrations.named(other))
        found = [row for _, row in source.accuracy_rows() if accuracy.is_scored(row)]
        pairs = [(r.prediction, r.time_s) for r in found if r.prediction and r.time_s]
        lines.append(score(gpu, f"our cases, from {other}", pairs))
    card = sources.predicted("h100-sxm").using(calibrations.named("h200-sxm")).card()
    (line,) = scored((row for row in rows if row.kind == "bf16"), {"h100-sxm": card})
    lines.append(line | {"timings_of": "bf16, from h200-sxm"})
    return [line | {"target_error": _SIBLING_TARGET} for line in lines]


def datasheets(rows: Sequence[PublicTiming]) -> list[dict[str, Any]]:
    cards = {}
    for gpu, architecture in _STAND_INS.items():
        bare = replace(sources.predicted(gpu).card(), constants={})
        cards[gpu] = scaling.from_fit(bare, by_ceilings=False, fit=fits.named(architecture))
    return scored((row for row in rows if row.kind in ("bf16", "fp32")), cards)


def _shown(line: dict[str, Any]) -> dict[str, object]:
    shares = {name: units.percent(v) for name, v in line.items() if name.endswith(("or", "share"))}
    return {units.title(name): value for name, value in (line | shares).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--save", action="store_true")
    arguments = parser.parse_args()
    rows = [*public.matmuls(arguments.folder), *public.prefills(arguments.folder)]
    tables = {
        "Rows that the fits have not seen": held_out_rows(rows),
        "Siblings": siblings(rows),
        "From the datasheet and another architecture's fit": datasheets(rows),
    }
    for title, lines in tables.items():
        print(title, escapes.terminal_table(list(map(_shown, lines))), "", sep="\n")
    if arguments.save:
        lines = next(iter(tables.values()))
        files.write(accuracy.PUBLIC_SCORES, "[\n" + ",\n".join(map(json.dumps, lines)) + "\n]\n")


if __name__ == "__main__":
    main()
