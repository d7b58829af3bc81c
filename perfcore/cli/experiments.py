"""`perfcore list`, `predict` and `run`."""

import argparse
from dataclasses import asdict
from functools import partial

from tabulate import tabulate

from perfcore import sources, units
from perfcore.cli import code_text, counters, jobs, output, ring_job
from perfcore.cli.points import parameter_sets
from perfcore.errors import warn
from perfcore.experiments import registry
from perfcore.experiments.collectives import RING
from perfcore.experiments.spec import Param
from perfcore.hardware import catalogue, local
from perfcore.hardware.device import Device
from perfcore.plugins import files as plugin_files
from perfcore.results import calibrations
from perfcore.results.types import Point


def load_plugins(arguments: argparse.Namespace) -> None:
    plugins, faults = plugin_files.refresh(arguments.plugin)
    if faults:
        raise faults[0]
    for printed in filter(None, (plugin.printed for plugin in plugins)):
        warn(f"{printed}; the rest of its output is not shown")


def _range(param: Param) -> str:
    if param.is_number:
        return f"{param.low} to {param.high}"
    return "text" if param.is_text else " ".join(param.choices)


def _listing() -> str:
    sections = []
    for experiment in registry.everything().values():
        lines = [
            [f"{p.name}={units.clipped(str(p.default).lower(), 24)}", _range(p), p.help]
            for p in experiment.params
        ]
        variants = ", ".join(variant.name for variant in experiment.variants)
        widths = [None, 28, 50]
        table = lines and tabulate(lines, "", "plain", maxcolwidths=widths, disable_numparse=True)
        body = f"{table or 'no parameters'}\nvariants: {variants}".replace("\n", "\n  ")
        sections.append(f"{experiment.name}: {experiment.summary}\n  {body}")
    return "\n\n".join([*sections, f"GPUs for --gpu: {', '.join(catalogue.catalogue())}"])


def list_all(arguments: argparse.Namespace) -> None:
    load_plugins(arguments)
    if not arguments.json:
        print(_listing())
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
    output.print_json({"experiments": experiments, "gpus": list(catalogue.catalogue())})


def requested_points(
    arguments: argparse.Namespace, device: Device, sustained: bool = False
) -> list[Point]:
    load_plugins(arguments)
    experiment = registry.find(arguments.experiment)
    names = None if arguments.variants is None else arguments.variants.split(",")
    variants = experiment.choose_variants(names)
    sets = parameter_sets(experiment, arguments, device)
    load = "sustained" if sustained else "burst"
    return [Point(experiment.name, params, variants, load) for params in sets]


def predict(arguments: argparse.Namespace) -> None:
    source = sources.to_predict(arguments.gpu)
    if arguments.calibration:
        source = source.using(calibrations.named(arguments.calibration))
    points = requested_points(arguments, source.device)
    code_text.check_size(arguments, points)
    output.emit(source.predict(points), source, arguments, "predicted")


def run(arguments: argparse.Namespace) -> None:
    if local.under_torchrun() and arguments.experiment.strip().lower() == RING.name:
        ring_job.run(arguments, partial(requested_points, arguments, sustained=arguments.sustained))
        return
    device = local.find(arguments.device)
    points = requested_points(arguments, device, arguments.sustained)
    code_text.check_size(arguments, points)
    if arguments.counters:
        counters.require(device, points)
    source = sources.live(device)
    if points != [source.ceilings_point()]:
        jobs.measure_ceilings(source, arguments.json)
    name, profile = points[0].experiment, arguments.profile or None
    rows, job = jobs.measure(source, points, name, arguments.json, profile)
    stopped = job.error or job.cancelled
    has_rows = job.results or not stopped
    if arguments.counters and not stopped:
        job = counters.read(source, rows, arguments.json)
    if has_rows:
        arguments.code &= not job.cancelled
        output.emit(rows, source, arguments, "live")
    jobs.raise_if_stopped(job)
