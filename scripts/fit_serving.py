"""Make perfcore/llm/serving/engines.toml again: `python scripts/fit_serving.py FILE`.

FILE holds the serving runs that docs/development.md describes. Every number starts from a round
value, never from an earlier fit, and the held-out deployments are not read.
"""

import json
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np

from perfcore import files
from perfcore.calibration import serving_runs
from perfcore.llm.serving.overheads import FIT

_CREDIT = """\
# Written by scripts/fit_serving.py, from the serving runs in NVIDIA's ai-dynamo/aiconfigurator at
# 095f58a (Apache-2.0). overheads.py says what each number is. A spread is [TTFT, TPOT].
"""
_RANGE_SHARE = 0.92  # over 90%, since a deployment's runs err together and so count as few
_FOLDS = 3


def _fold(run: serving_runs.PublicRun) -> str:
    return str(zlib.crc32("/".join(run.group).encode()) % _FOLDS)


def main(path: str) -> None:
    runs = [run for run in serving_runs.read(Path(path)) if not run.held_out]
    engines = serving_runs.fit(runs)
    timed = "".join(f"    {json.dumps(each)},\n" for each in sorted({r.group[:4] for r in runs}))
    lines = [_CREDIT, f"timed = [\n{timed}]", "", "[spreads]"]
    # The errors on other deployments of a timed model and card, and on other models and cards.
    left_out = [serving_runs.model_of, serving_runs.card_of]
    errors = {
        "timed": [serving_runs.left_out_errors(runs, _fold)],
        "untimed": [serving_runs.left_out_errors(runs, by) for by in left_out],
    }
    for kind in sorted({run.plan.kind for run in runs}):
        own = [run.plan.kind == kind and not run.capped for run in runs]
        ratios = np.ones(2)
        for name, tables in errors.items():
            quantiles = [np.quantile(abs(table[own]), _RANGE_SHARE, axis=0) for table in tables]
            ratios = np.maximum(ratios, np.exp(np.max(quantiles, axis=0)))
            lines.append(f'"{name} {kind}" = [{ratios[0]:.3g}, {ratios[1]:.3g}]')
    for engine, overheads in engines.items():
        lines += ["", f"[engines.{engine}]"]
        lines += [f"{name} = {value:.3g}" for name, value in asdict(overheads).items()]
    files.write(FIT, "\n".join([*lines, ""]))


if __name__ == "__main__":
    main(*sys.argv[1:])
