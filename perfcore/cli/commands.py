"""What each command does."""

import argparse
import json
import sys
from dataclasses import asdict

from perfcore import files, sources
from perfcore.cli import jobs, output, ring_job
from perfcore.cli.points import parameter_sets
from perfcore.experiments import registry
from perfcore.experiments.collectives import RING
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.plugins import files as plugin_files
from perfcore.results import calibrations
from perfcore.results.export import FORMAT_VERSION
from perfcore.results.types import Point


def _load_plugins(arguments: argparse.Namespace) -> None:
    plugins, faults = plugin_files.refresh(arguments.plugin)
    if faults:
        raise faults[0]
    for printed in filter(None, (plugin.printed for plugin in plugins)):
        print(f"perfcore: {printed}; the rest of its output is not shown", file=sys.stderr)


def serve(arguments: argparse.Namespace) -> None:
    from perfcore.server import launch  # only this command needs Streamlit

    launch.check_address(arguments.host, arguments.port)
    _load_plugins(arguments)  # to refuse a faulty one here; the server loads them for itself
    plugin_files.close()
    launch.serve(
        arguments.host,
        arguments.port,
        arguments.token,
        arguments.trace,
        arguments.plugin,
        arguments.public_url,
    )


def list_experiments(arguments: argparse.Namespace) -> None:
    _load_plugins(arguments)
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
        for experiment in registry.everything().values()
    ]
    gpus = list(catalogue.catalogue())
    listing = {"format_version": FORMAT_VERSION, "experiments": experiments, "gpus": gpus}
    print(json.dumps(listing, indent=1))


def _points(arguments: argparse.Namespace, device: Device, sustained: bool = False) -> list[Point]:
    _load_plugins(arguments)
    experiment = registry.find(arguments.experiment)
    names = None if arguments.variants is None else arguments.variants.split(",")
    variants = experiment.choose_variants(names)
    sets = parameter_sets(experiment, arguments, device)
    if arguments.out:
        files.check_destination(arguments.out)
    load = "sustained" if sustained or experiment.always_sustained else "burst"
    return [Point(experiment.name, params, variants, load) for params in sets]


def predict(arguments: argparse.Namespace) -> None:
    source: sources.Source
    if arguments.gpu is None and local.gpus():
        usable = local.find()  # a card that this torch cannot use can still be predicted for
        source = sources.live(usable if usable.is_gpu else local.gpus()[0])
    else:
        source = sources.predicted(
            catalogue.DEFAULT_GPU if arguments.gpu is None else arguments.gpu
        )
    if arguments.calibration:
        source = source.using(calibrations.named(arguments.calibration))
    output.emit(source.predict(_points(arguments, source.device)), source, arguments, "predicted")


def run(arguments: argparse.Namespace) -> None:
    if local.under_torchrun() and arguments.experiment.strip().lower() == RING.name:
        ring_job.run(arguments, lambda device: _points(arguments, device, arguments.sustained))
        return
    device = local.find(arguments.device)
    points = _points(arguments, device, arguments.sustained)
    source = sources.live(device)
    if points != [source.ceilings_point()]:
        jobs.measure_ceilings(source, arguments.json)
    planned = source.predict(points, to_measure=True)
    job = source.measure(jobs.VIEWER, planned, again=True, profile=arguments.profile or None)
    jobs.wait(job, points[0].experiment, arguments.json)
    if job.results or not (job.error or job.cancelled):
        rows = source.predict(points, to_measure=True)  # the run may have been of the ceilings
        sources.attach_results(rows, job)
        output.emit(rows, source, arguments, "live")
    jobs.raise_if_stopped(job)
