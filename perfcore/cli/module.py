"""`perfcore module`: a step of the user's own model."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict

from perfcore import model_runs, sources
from perfcore.cli import jobs, module_text, output
from perfcore.cli.points import parameter_sets
from perfcore.errors import InputError, warn
from perfcore.hardware import catalogue, local
from perfcore.modules.advice import advise, largest_batch, predict_step
from perfcore.modules.results import ModelRow
from perfcore.modules.setup import Setup
from perfcore.plugins.model_file import ModelFile, open_model
from perfcore.results import calibrations, export
from perfcore.runner.queue import Job

_MOST_TRIED = 3  # of the changes that are predicted to gain


def source_for(arguments: argparse.Namespace) -> sources.Source:
    if not arguments.measure:
        return sources.to_predict(arguments.gpu)
    source = sources.live(local.find(arguments.device))
    if arguments.gpu is not None and catalogue.by_key(arguments.gpu).key != source.gpu:
        raise InputError(f"--measure runs on this machine's {source.gpu}, and --gpu names another")
    if not source.card().modelled:
        jobs.measure_ceilings(source, arguments.json)
    return source


def _measure(
    source: sources.LiveSource, model: ModelFile, rows: Sequence[ModelRow], quiet: bool
) -> Job:
    """The steps with their profiles, and then the best of their advice."""
    gains = [[each.after for each in row.advice if each.verdict == "faster"] for row in rows]
    tried = [after for best in gains for after in best[:_MOST_TRIED]]
    for group, what in ((rows, model.function), (tried, "trying the advice")):
        job = model_runs.measure(
            source, jobs.VIEWER, model, group, again=True, profile=group is rows
        )
        jobs.wait(job, what, quiet)
        model_runs.attach(source, model, group, job)
        if job.error or job.cancelled:
            break
    return job


def module(arguments: argparse.Namespace) -> None:
    setup = Setup(
        arguments.train, arguments.dtype or "bf16", arguments.optimizer, arguments.changes
    )
    model, source = open_model(arguments.model), source_for(arguments)
    if arguments.calibration:
        source = source.using(calibrations.named(arguments.calibration))
    if arguments.dtype is None and source.device.lacks("bf16"):
        setup = Setup(setup.train, "fp16", setup.optimizer, setup.changes)
    if model.printed:
        warn(f"{model.printed}; the rest of its output is not shown")
    sets, card = parameter_sets(model.experiment, arguments, source.device), source.card()
    rows = [predict_step(model.follow, params, setup, card) for params in sets]
    for row in rows:
        row.largest_batch = largest_batch(model.follow, row)
        row.advice = advise(model.follow, row) if arguments.advise else []
    job = None
    if arguments.measure:
        assert isinstance(source, sources.LiveSource)
        job = _measure(source, model, rows, arguments.json)

    settings = {"model": arguments.model, "values": arguments.values, **asdict(setup)}
    provenance = source.provenance(model.experiment.name, settings)
    provenance["source"] = "live" if job else "predicted"
    output.deliver(
        arguments,
        [row.record() | row.params for row in rows],
        provenance,
        lambda: export.to_json([row.to_json() for row in rows], provenance),
        lambda: module_text.report(model.function, rows),
    )
    if job:
        jobs.raise_if_stopped(job)
