"""`perfcore accuracy`: the model against fresh measurements, or against recorded ones."""

import argparse
import secrets
from collections.abc import Sequence
from functools import partial

from perfcore import escapes, sources, units
from perfcore.analysis import accuracy as scoring
from perfcore.analysis.rows import Row
from perfcore.cli import jobs, output
from perfcore.errors import InputError
from perfcore.experiments.spec import chosen_names
from perfcore.hardware import catalogue, local
from perfcore.results import calibrations, export, recorded

_Rows = Sequence[tuple[str, Row]]


def _scores(rows: _Rows, source: sources.Source) -> list[dict[str, object]]:
    return scoring.scores(rows, scaled=source.card().kind == "uncalibrated")


def _report(rows: _Rows, source: sources.Source, origin: str) -> str:
    def shown(record: dict[str, object]) -> dict[str, object]:
        cells = {}
        for name, value in record.items():
            as_text = units.duration if name.endswith("_s") else units.percent
            is_ratio = name.endswith(("_s", "error", "share"))
            cells[units.title(name)] = as_text(value) if is_ratio else value  # type: ignore[arg-type]
        return cells

    parts = [f"{origin}\n{output.calibration_lines(source)}"]
    parts.append(escapes.terminal_table(list(map(shown, _scores(rows, source)))))
    parts.append(
        "the worst cases\n" + escapes.terminal_table(list(map(shown, scoring.worst(rows, 5))))
    )
    if left_out := [row for _, row in rows if row.measurable and not scoring.is_scored(row)]:
        why = left_out[0].reason or "another process was computing on the GPU"
        parts.append(f"{units.count(len(left_out), 'timing')} left out, the first because: {why}")
    return "\n\n".join(parts)


def _emit(rows: _Rows, source: sources.Source, arguments: argparse.Namespace, origin: str) -> None:
    settings = {"families": list(dict.fromkeys(f for f, _ in rows)), "seed": arguments.seed}
    provenance = source.provenance("accuracy", settings)
    records = [{"family": f, "experiment": row.experiment.name} | row.to_json() for f, row in rows]
    as_json = partial(export.to_json, records, provenance | {"scores": _scores(rows, source)})
    flat = [{"family": family} | row.record() for family, row in rows]
    output.deliver(arguments, flat, provenance, as_json, lambda: _report(rows, source, origin))


def _recorded(arguments: argparse.Namespace, names: Sequence[str]) -> None:
    gpu = catalogue.by_key(arguments.gpu).key
    if not recorded.accuracy_cases(gpu):
        raise InputError(
            f"no cases are recorded for {gpu}; choose {', '.join(recorded.recorded_gpus())}"
        )
    if any(given is not None for given in (arguments.seed, arguments.cases, arguments.device)):
        raise InputError("--gpu scores a recording, so it takes no --seed, --cases or --device")
    source = sources.RecordedSource(gpu)
    if arguments.calibration:
        source = source.using(calibrations.named(arguments.calibration))
    rows = [pair for pair in source.accuracy_rows() if pair[0] in names]
    _emit(rows, source, arguments, f"cases recorded on {source.device.name} on {source.date}")


def accuracy(arguments: argparse.Namespace) -> None:
    names = chosen_names(arguments.values, scoring.FAMILIES, "accuracy has no family")
    if arguments.gpu is not None:
        _recorded(arguments, names)
        return
    cases = scoring.CASES.parse(
        scoring.CASES.default if arguments.cases is None else arguments.cases
    )
    arguments.seed = scoring.SEED.parse(
        secrets.randbelow(10**6) if arguments.seed is None else arguments.seed
    )
    if not (device := local.find(arguments.device)).is_gpu:
        raise InputError(
            f"accuracy needs a GPU; without one, --gpu {catalogue.DEFAULT_GPU} scores a recording"
        )
    source = sources.live(device)
    if arguments.calibration:
        source = source.using(calibrations.named(arguments.calibration))
    drawn = scoring.draw(device, arguments.seed, cases, names)
    source.card()  # a calibration that cannot be scaled is refused before anything is measured
    jobs.measure_ceilings(source, arguments.json)
    rows, job = jobs.measure(source, [each.point for each in drawn], "accuracy", arguments.json)
    origin = f"{len(drawn)} cases from seed {arguments.seed}, measured on {device.name}"
    _emit(scoring.with_families(drawn, rows), source, arguments, origin)
    jobs.raise_if_stopped(job)
