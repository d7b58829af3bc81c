"""`perfcore report` and `perfcore doctor`."""

import argparse
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from tabulate import tabulate

from perfcore import files, sources, units
from perfcore.cli import jobs, output
from perfcore.cli.parser import EVERY_GPU, TIMEOUT
from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.hardware import catalogue, local
from perfcore.health import evidence, html, ranks
from perfcore.health.check import LABELS, Check
from perfcore.health.doctor import examine
from perfcore.health.records import to_json
from perfcore.health.report import Report, single
from perfcore.health.run import Run
from perfcore.probe_run import CANCELLED
from perfcore.results import export
from perfcore.results.recorded import recorded_gpus

_NOT_SOUND = 3


def _table(checks: Sequence[Check]) -> str:
    rows = [
        [LABELS[c.status], c.subject, " ".join(filter(None, (c.text, c.remedy)))] for c in checks
    ]
    widths = [None, 24, max(40, shutil.get_terminal_size((100, 0)).columns - 40)]
    return tabulate(rows, tablefmt="plain", maxcolwidths=widths, disable_numparse=True)


def _summary(made: Report) -> str:
    lines = [f"{made.verdict.title}: {made.subject}", made.origin]
    lines += [f"- {reason}" for reason in made.verdict.reasons]
    if made.ranks is None:
        lines += ["", _table(made.devices[0].checks)]
    return "\n".join(lines)


def _destination(arguments: argparse.Namespace) -> Path | None:
    path: Path | None = arguments.out
    if path is None and not arguments.json:
        path = Path(f"health-{datetime.now():%Y%m%d-%H%M%S}.html")
    if path and export.ending(path) not in ("html", "htm", "json"):
        raise InputError(f"--out must end in .html or .json, got {quoted(path.name)}")
    return path


def _recorded(gpu: str) -> Report:
    if (found := evidence.from_recording(catalogue.by_key(gpu).key)) is None:
        raise InputError(f"no recording of {quoted(gpu)}; choose {', '.join(recorded_gpus())}")
    return single(found)


def _here(arguments: argparse.Namespace, timeout_s: int) -> Report:
    run = Run(sources.live(local.find(arguments.device)))
    limit = threading.Timer(timeout_s, run.cancel, [f"the time limit of {timeout_s} s passed"])
    limit.daemon = True
    limit.start()
    jobs.see_through(run, "checking", arguments.json)
    limit.cancel()
    return single(run.evidence)


def _under_torchrun(rank: ranks.TorchrunRank, arguments: argparse.Namespace) -> Report | None:
    if arguments.device is not None and arguments.device.strip().lower() not in ("cpu", "cuda"):
        raise InputError("under torchrun each rank takes its own GPU; --device can be cuda or cpu")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: rank.hurry(number == signal.SIGINT))

    def start() -> Run:
        first = local.find(arguments.device)
        device = local.find(f"cuda:{rank.local_rank}") if first.is_gpu else first
        return Run(sources.live(device), rank.number)

    if rank.number == 0 and not arguments.json:
        print(f"checking {units.count(rank.size, 'rank')}", file=sys.stderr)
    return rank.check(start)


def _emit(made: Report, path: Path | None, as_json: bool) -> None:
    try:
        if path:
            is_json = export.ending(path) == "json"
            files.write(path, to_json(made) if is_json else html.document(made))
    finally:  # a full disk does not cost the verdict
        sys.stdout.write(to_json(made) if as_json else _summary(made) + "\n")
    if not as_json:
        print(f"\nwrote {path}")
        if made.ranks is None and made.source == "live" and len(local.gpus()) > 1:
            print(f"to check all {len(local.gpus())} GPUs: {EVERY_GPU}")
    sys.stdout.flush()


def report(arguments: argparse.Namespace) -> None:
    path, timeout_s = _destination(arguments), TIMEOUT.parse(arguments.timeout)
    rank = (
        ranks.TorchrunRank(timeout_s) if local.under_torchrun() and arguments.gpu is None else None
    )
    if path and not (rank and rank.number):  # other machines need not have the folder
        files.check_destination(path)
    if rank is None:
        made = _here(arguments, timeout_s) if arguments.gpu is None else _recorded(arguments.gpu)
    elif merged := _under_torchrun(rank, arguments):
        made = merged
        if path and rank.alone:
            path = path.with_name(f"rank{rank.number}-{path.name}")
    else:
        return
    _emit(made, path, arguments.json)
    if made.unfinished == CANCELLED:
        raise KeyboardInterrupt
    if made.unfinished:
        raise PerfcoreError(f"the report is incomplete: {made.unfinished}")
    if arguments.strict and made.verdict.status != "sound":
        raise SystemExit(_NOT_SOUND)


def doctor(arguments: argparse.Namespace) -> None:
    wanted = arguments.device
    if not local.gpus() and wanted and wanted.strip().lower().startswith("cuda"):
        wanted = None  # the missing GPU is for the checks to explain
    device = local.find(wanted)
    checks = examine(device, for_gpu=device.is_gpu or wanted is None)
    faults = [check.subject for check in checks if check.status == "fault"]
    if arguments.json:
        records = [check.record() for check in checks]
        output.print_json({"ok": not faults, "checks": records})
    else:
        closing = f"To fix: {', '.join(faults)}." if faults else "Ready to measure."
        print(f"{_table(checks)}\n\n{closing}")
    if faults:
        raise SystemExit(1)
