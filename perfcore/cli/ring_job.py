"""`perfcore run collectives` under torchrun: every process is one rank, and rank 0 reports."""

import argparse
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace

from perfcore import sources
from perfcore.analysis.term_probes import probe_params
from perfcore.cli import jobs, output
from perfcore.errors import InputError
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.results.types import Measurement, Point, result_key
from perfcore.runner.lock import device_lock
from perfcore.runner.ring import Ring, RingError


def _job_points(
    arguments: argparse.Namespace, read_points: Callable[[Device], list[Point]], device: Device
) -> list[Point]:
    ranks = int(os.environ["WORLD_SIZE"])
    own = {"ranks": ranks, "machines": int(os.environ.get("GROUP_WORLD_SIZE", 1))}
    if given := [w for w in arguments.values if w.partition("=")[0].strip().lower() in own]:
        raise InputError(f"torchrun decides the ranks and machines, so leave out {given[0]}")
    arguments.values = [*arguments.values, *(f"{name}={value}" for name, value in own.items())]
    return read_points(device)


def _cases(points: Sequence[Point], device: Device) -> list[Point]:
    """One variant each, probes first. All ranks list the same, whatever they have stored."""
    found = {}
    for point in points:
        for variant in point.variants:
            case = Case(point.params, variant, device)
            for params in (*probe_params(registry.find(point.experiment), case), point.params):
                found[result_key(variant, params)] = replace(
                    point, params=params, variants=(variant,)
                )
    return list(found.values())


def run(arguments: argparse.Namespace, read_points: Callable[[Device], list[Point]]) -> None:
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    on_cpu = not local.find(arguments.device).is_gpu
    device = local.find("cpu" if on_cpu else f"cuda:{local_rank}")
    points, source = _job_points(arguments, read_points, device), sources.live(device)
    results: list[Measurement] = []
    fault = None
    # The ranks of a machine share its CPU, so the first of them takes that lock for all.
    lock = device_lock(device.uuid) if device.is_gpu or local_rank == 0 else nullcontext()
    with lock, closing(Ring({rank: device}, points[0].params["ranks"], "env://")) as ring:
        # When a rank fails, torchrun sends the others this, and leaves them 30 s to report.
        signal.signal(signal.SIGTERM, lambda *_: ring.end("torchrun ended the job"))
        try:
            for point in _cases(points, device):
                results.append(ring.measure(point, *point.variants))
        except RingError as error:
            fault = error
    if rank == 0 and results:
        source.store.add(device, source.versions, registry.revision(points[0].experiment), results)
        if fault is None:
            jobs.measure_ceilings(source, quiet=True)
        rows = source.predict(points, to_measure=True)
        sources.attach_all(rows, results)
        output.emit(rows, source, arguments, "live")
    if fault:
        raise fault
