"""The Training and Inference pages' errors on the local GPU: `python benchmarks/models.py`.

It runs what their "Check on this GPU" buttons do, on several sizes of model.
"""

from typing import Any

from tabulate import tabulate

from perfcore import sources, units
from perfcore.analysis import checks
from perfcore.cli import jobs
from perfcore.errors import InputError
from perfcore.experiments.generate import GENERATE
from perfcore.experiments.spec import Experiment
from perfcore.experiments.train_step import TRAIN_STEP
from perfcore.hardware import local
from perfcore.results.types import Params

TRAINING: dict[str, list[Params]] = {
    "qwen3-0.6b": [{"batch": 4}],
    "llama-3.2-1b": [{"batch": 1, "seq": 1024}, {"batch": 2}, {"batch": 4}],
    "llama-3.2-3b": [{"batch": 4, "checkpointing": True}],
    "llama-3.1-8b": [{"batch": 2}],
    "gemma-2-9b": [{"batch": 2, "precision": "half"}],
}
LOADS = [{"batch": n, "phase": phase} for n in (1, 8) for phase in ("prefill", "decode")]
INFERENCE = dict.fromkeys(("qwen3-0.6b", "llama-3.2-3b", "llama-2-7b", "llama-3.1-8b"), LOADS)


def _checked(
    source: sources.LiveSource, experiment: Experiment, model: str, settings: list[Params]
) -> list[dict[str, Any]]:
    try:
        given = (each | {"model": model} for each in settings)
        points = [checks.plan_point(experiment, g, source.device, source.predict) for g in given]
    except InputError as error:
        return [{"reason": str(error)}]
    rows = source.rows(points)
    job = source.measure(jobs.VIEWER, rows, again=True)
    jobs.wait(job, f"{experiment.name} {model}", quiet=False)
    jobs.raise_if_stopped(job)
    sources.attach_results(rows, job)
    records = []
    for check in checks.beside_whole(rows, source.predict):
        row, record = check.row, check.record()
        record |= {"error": check.time_s.error, "peak_error": check.memory_bytes.error}  # signed
        if check.phase == "decode" and row.time_s and source.sheet:
            share = row.cost.traffic_bytes / row.time_s / source.sheet.bandwidth_bytes_per_s
            record["datasheet bandwidth"] = units.percent(share)
        known = {name: value for name, value in record.items() if value is not None}
        records.append({name: row.case.params.get(name) for name in ("batch", "seq")} | known)
    return records


def main() -> None:
    source = sources.live(local.find("cuda:0"))
    try:
        jobs.measure_ceilings(source, quiet=False)
        print(source.device.name, dict(source.versions), source.card().label)
        for experiment, cases in ((TRAIN_STEP, TRAINING), (GENERATE, INFERENCE)):
            for model, settings in cases.items():
                table = tabulate(
                    _checked(source, experiment, model, settings), "keys", floatfmt=".4g"
                )
                print(f"\n{experiment.name} {model}\n{table}", flush=True)
    finally:
        sources.shut_down()


if __name__ == "__main__":
    main()
