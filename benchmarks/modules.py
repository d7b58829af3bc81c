"""`perfcore module` against steps that were timed on an H100: `python benchmarks/modules.py DIR`.

DIR holds zoo.py with the models, measured.json with their steps, and changes.json with their
training steps after a change. No GPU is needed, and no constant is fitted to these.
"""

import json
import statistics
import sys
import time
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tabulate import tabulate

from perfcore import sources
from perfcore.modules.advice import predict_step
from perfcore.modules.results import ModelRow
from perfcore.modules.setup import Setup
from perfcore.plugins import files
from perfcore.plugins.model_file import ModelFile, open_model

GPU = "h100-sxm"
_GPU_BOUND_SHARE = 0.85  # of a measured step, the kernel time from which the GPU is the limit
_NOTABLE_RATIO = 1.1


@cache
def _model(folder: Path, name: str) -> ModelFile:
    return open_model(f"{folder / 'zoo.py'}:{name}")


def _predicted(folder: Path, name: str, setup: Setup, gpu: str = GPU) -> ModelRow:
    model, card = _model(folder, name), sources.predicted(gpu).card()
    return predict_step(model.follow, model.experiment.resolve({}, card.device), setup, card)


def _summary(what: str, errors: Sequence[float]) -> None:
    sizes = [abs(error) for error in errors]
    print(
        f"{what}: mean error {statistics.mean(sizes):.1%}, worst {max(sizes):.1%}, of {len(sizes)}"
    )


def _speed(folder: Path) -> None:
    for name in ("resnet50", "bert_base"):
        _model(folder, name)
        times_s = []
        for gpu in (GPU, "a100-sxm-80gb"):
            started_s = time.perf_counter()
            _predicted(folder, name, Setup(train=True), gpu).to_json()
            times_s.append(time.perf_counter() - started_s)
        print(f"{name} training: first answer {times_s[0]:.2f} s, another card {times_s[1]:.2f} s")


def _steps(folder: Path, measured: Sequence[dict[str, Any]], changes: Sequence[Any]) -> None:
    steps, changed = [], []
    for name in dict.fromkeys(each["model"] for each in measured):
        for known in (each for each in measured if each["model"] == name):
            row = _predicted(folder, name, Setup(known["mode"] == "training"))
            steps.append(
                {
                    "model": name,
                    "mode": known["mode"],
                    "kernels": row.predicted.kernel_time_s / known["kernel_time_s"] - 1,
                    "step": row.predicted_s / known["time_s"] - 1,
                    "memory": row.predicted_memory_bytes / known["peak_memory_bytes"] - 1,
                    "priced": row.priced_share,
                    "GPU busy": known["kernel_time_s"] / known["time_s"],
                }
            )
        for known in (each for each in changes if each["model"] == name):
            before = _predicted(folder, name, Setup(train=True))
            after = _predicted(folder, name, Setup(train=True, changes=(known["change"],)))
            changed.append(
                {
                    "model": name,
                    "change": known["change"],
                    "time": after.predicted_s / known["time_s"] - 1,
                    "speed-up": known["time_before_s"] / known["time_s"],
                    "predicted": before.predicted_s / after.predicted_s,
                }
            )
        _model(folder, name).rest()
    print(tabulate(steps, "keys", floatfmt="+.1%"))
    print(tabulate(changed, "keys", floatfmt=("", "", "+.1%", ".2f", ".2f")))
    _summary("kernel time", [each["kernels"] for each in steps])
    gpu_bound = [each["step"] for each in steps if each["GPU busy"] >= _GPU_BOUND_SHARE]
    _summary("step time where the GPU is the limit", gpu_bound)
    _summary("step time, all", [each["step"] for each in steps])
    _summary("peak memory", [each["memory"] for each in steps])
    _summary("time after a change", [each["time"] for each in changed])
    notable = [c for c in changed if max(c["speed-up"], 1 / c["speed-up"]) > _NOTABLE_RATIO]
    right = sum((each["speed-up"] > 1) == (each["predicted"] > 1) for each in notable)
    print(f"direction of a change: right for {right} of {len(notable)}")
    shares = [each["priced"] for each in steps]
    print(f"priced by its own model: mean {statistics.mean(shares):.1%}, least {min(shares):.1%}")


def main() -> None:
    folder = Path(sys.argv[1] if sys.argv[1:] else "")
    if not (folder / "measured.json").is_file():
        print("skipped: name a folder with zoo.py, measured.json and changes.json")
        return
    measured, changes = (
        json.loads((folder / name).read_text()) for name in ("measured.json", "changes.json")
    )
    if (theirs := measured["transformers"]) != (ours := version("transformers")):
        print(f"Timed with transformers {theirs}; a model may run other operators in {ours}.")
    try:
        _speed(folder)
        _steps(folder, measured["rows"], changes["rows"])
    finally:
        files.close()


if __name__ == "__main__":
    main()
