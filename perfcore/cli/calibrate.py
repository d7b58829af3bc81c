"""`perfcore calibrate`."""

import argparse
import sys

from perfcore import escapes, files, sources
from perfcore.calibration import run as calibrating
from perfcore.cli import jobs
from perfcore.errors import PerfcoreError, warn
from perfcore.hardware import local
from perfcore.results import calibrations


def calibrate(arguments: argparse.Namespace) -> None:
    source = sources.live(local.find(arguments.device))
    run = calibrating.start(source)
    finished = jobs.see_through(run, "calibrating", arguments.json)
    if (made := run.calibration) is None:
        complaint = f"nothing was stored, as {run.failure}; predictions use {source.card().label}"
        if finished:
            raise PerfcoreError(complaint)
        warn(complaint)
        raise KeyboardInterrupt
    if arguments.json:
        sys.stdout.write(made.to_json())
    else:
        print(f"calibrated {made.device.name} in {made.took_s:.0f} s\n")
        print(escapes.terminal_table(calibrations.constant_records(made.card)))
        print(f"\nstored in {calibrations.own_path(made.device)}")
    for flaw in made.flaws:
        warn(f"kept for lack of a good one, but flawed: {flaw}")
    if arguments.out:
        files.write(arguments.out, made.to_json())
