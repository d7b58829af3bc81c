"""What each command does."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from perfcore import sources
from perfcore.cli import output
from perfcore.cli.points import parameter_sets
from perfcore.errors import PerfcoreError
from perfcore.experiments import registry
from perfcore.experiments.rows import Row
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.results.export import FORMAT_VERSION
from perfcore.results.types import Measurement, Point, Profile
from perfcore.runner.queue import Job

_VIEWER = "command line"


def serve(arguments: argparse.Namespace) -> None:
    from perfcore.server import launch  # only this command needs Streamlit

    launch.serve(arguments.host, arguments.port, arguments.token, arguments.trace)


def list_experiments(arguments: argparse.Namespace) -> None:
    if not arguments.json:
        print(output.experiment_list())
        return
    experiments = [
        {
            "name": experiment.name,
            "summary": experiment.summary,
            "params": [
                {"name": param.name, "default": param.default, "help": param.help}
                | ({"low": param.low, "high": param.high} if param.is_number else {})
                | ({"choices": param.choices} if param.choices else {})
                for param in experiment.params
            ],
            "variants": [
                {key: asdict(variant)[key] for key in ("name", "help", "timing", "default")}
                for variant in experiment.variants
            ],
        }
        for experiment in registry.EXPERIMENTS.values()
    ]
    gpus = list(catalogue.catalogue())
    listing = {"format_version": FORMAT_VERSION, "experiments": experiments, "gpus": gpus}
    print(json.dumps(listing, indent=1))


def _points(arguments: argparse.Namespace, device: Device, load: str = "burst") -> list[Point]:
    experiment = registry.find(arguments.experiment)
    names = None if arguments.variants is None else arguments.variants.split(",")
    variants = experiment.choose_variants(names)
    sets = parameter_sets(experiment, arguments, device)
    if arguments.out:
        output.check_destination(arguments.out)
    return [Point(experiment.name, params, variants, load) for params in sets]


def predict(arguments: argparse.Namespace) -> None:
    source: sources.Source
    if arguments.gpu is None and local.gpus():
        source = sources.live(local.find())
    else:
        source = sources.predicted(
            catalogue.DEFAULT_GPU if arguments.gpu is None else arguments.gpu
        )
    output.emit(source.predict(_points(arguments, source.device)), source, arguments, "predicted")


def _wait(job: Job, what: str, quiet: bool) -> None:
    """Show progress until the job ends. Ctrl-C ends it early and keeps what has finished."""
    shown, interactive = "", sys.stderr.isatty()
    try:
        while not job.finished.wait(0.1):
            line = f"{what}: {job.done}/{job.total}" + (f", {job.stage}" if interactive else "")
            if line != shown and not quiet:
                print(
                    f"\r\033[K{line}" if interactive else line,
                    end="" if interactive else "\n",
                    file=sys.stderr,
                    flush=True,
                )
                shown = line
    except KeyboardInterrupt:
        job.cancelled = True
    if shown and interactive:
        print("\r\033[K", end="", file=sys.stderr, flush=True)


def _attach(rows: Sequence[Row], job: Job) -> None:
    """Only this run's results: an earlier success must not stand in for a failure now."""
    results = list(job.results)
    measurements = {r.key: r for r in results if isinstance(r, Measurement)}
    profiles = {r.key: r for r in results if isinstance(r, Profile)}
    for row in rows:
        row.attach(measurements, profiles)
        if row.measurable and row.measurement is None:
            row.status, row.reason = "failed", "the run stopped before this point"


def _raise_if_stopped(job: Job) -> None:
    if job.error:
        raise PerfcoreError(job.error)
    if job.cancelled:
        raise KeyboardInterrupt


def run(arguments: argparse.Namespace) -> None:
    device = local.find(arguments.device)
    points = _points(arguments, device, "sustained" if arguments.sustained else "burst")
    source = sources.live(device)
    if (lacking := source.lacking_ceilings()) and points != [source.ceilings_point()]:
        job = source.measure(_VIEWER, lacking)
        _wait(job, "measuring this device's ceilings first", arguments.json)
        _raise_if_stopped(job)
    planned = source.predict(points, to_measure=True)
    job = source.measure(_VIEWER, planned, again=True)
    _wait(job, points[0].experiment, arguments.json)
    if job.results or not (job.error or job.cancelled):
        rows = source.predict(points, to_measure=True)  # the run may have been of the ceilings
        _attach(rows, job)
        output.emit(rows, source, arguments, "live")
    _raise_if_stopped(job)
