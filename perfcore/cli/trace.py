"""`perfcore trace`: where a profile's time went."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from perfcore.cli import output, trace_text
from perfcore.errors import InputError
from perfcore.hardware import catalogue
from perfcore.results import export
from perfcore.traces import document, files
from perfcore.traces.compare import Comparison, compare, counterpart
from perfcore.traces.model import Record
from perfcore.traces.reader import read_path
from perfcore.traces.report import Report, Run

_TABLES: dict[str, Callable[[Report], list[Record]]] = {
    "ops": lambda report: report.ops,
    "shapes": lambda report: report.ops_by_shape,
    "kernels": lambda report: report.kernels,
    "annotations": lambda report: report.annotations,
    "roofline": lambda report: report.roofline.rows,
    "uncovered": lambda report: report.roofline.uncovered,
    "findings": document.evidence,
    "ranks": lambda report: report.ranks,
    "steps": lambda report: report.steps,
    "gaps": lambda report: report.gaps,
}
_PROGRESS_S = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a trace per rank, or their folder"
    )
    parser.add_argument("--against", type=Path, metavar="FILE", help="the trace from before")
    parser.add_argument("--gpu", metavar="NAME", help="for the roofline; default: the trace's own")
    parser.add_argument("--rank", type=int, help="whose tables to show; default: the lowest")
    parser.add_argument("--table", choices=_TABLES, metavar="NAME", help=", ".join(_TABLES))
    parser.add_argument("--search", default="", metavar="WORDS", help="keep the rows with these")
    parser.add_argument("--top", type=int, metavar="N", help="rows to print for each table")
    parser.add_argument("--full-names", action="store_true", help="do not shorten names")
    parser.add_argument("--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(command=trace)


class _Progress:
    """Silent unless reading takes a while."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._shown_at = quiet, time.monotonic()

    def show(self, what: str, share: float) -> None:
        if not self._quiet and time.monotonic() - self._shown_at > _PROGRESS_S:
            self._shown_at = time.monotonic()
            line = trace_text.printable(f"reading {what}: {share:.0%}")
            print(
                f"{line}\033[K\r" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr
            )


def _run(paths: Sequence[Path], progress: _Progress) -> Run:
    return Run([read_path(path, progress=partial(progress.show, path.name)) for path in paths])


def _table(
    arguments: argparse.Namespace, report: Report, change: Comparison | None
) -> list[Record]:
    name = arguments.table or "ops"
    records = (
        getattr(change, name) if change and name in ("ops", "kernels") else _TABLES[name](report)
    )
    return document.matching(records, arguments.search)


def _emit(arguments: argparse.Namespace, report: Report, change: Comparison | None) -> None:
    settings = {"against": change and change.before, "search": arguments.search}
    provenance = document.provenance(report, table=arguments.table, **settings)

    def as_json() -> str:
        if arguments.table:
            return export.to_json(_table(arguments, report, change), provenance)
        whole = document.as_json(report) | {"comparison": change and asdict(change)}
        versioned = {"format_version": export.FORMAT_VERSION, **provenance, **whole}
        return json.dumps(versioned, indent=1, allow_nan=False) + "\n"

    try:
        if arguments.out:
            output.save(arguments.out, _table(arguments, report, change), provenance, as_json)
    finally:  # a full disk does not cost the results
        printer = trace_text.Printer(arguments.top, arguments.search, arguments.full_names)
        if arguments.json:
            sys.stdout.write(as_json())
        elif arguments.table:
            print(printer.one_table(arguments.table, _table(arguments, report, change), report))
        else:
            print(printer.comparison(change, report) if change else printer.report(report))


def trace(arguments: argparse.Namespace) -> None:
    gpu = None if arguments.gpu is None else catalogue.by_key(arguments.gpu).key
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top must be 1 or more, got {arguments.top}")
    if arguments.json and arguments.search and not arguments.table:
        raise InputError("with --json, --search needs --table")
    paths = files.expand(arguments.files)
    earlier = files.expand([arguments.against] if arguments.against else [])
    if arguments.out:
        output.check_destination(arguments.out)
        if arguments.out.exists() and any(map(arguments.out.samefile, (*paths, *earlier))):
            raise InputError(f"cannot write {arguments.out}: it is one of the traces")
    progress, change = _Progress(arguments.json), None
    run = _run(paths, progress)
    report = run.report(run.label_of(arguments.rank), gpu)
    if earlier:
        run = _run(earlier, progress)
        change = compare(run.report(counterpart(list(run.traces), report.label)), report)
    _emit(arguments, report, change)
