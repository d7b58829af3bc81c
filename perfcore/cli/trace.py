"""`perfcore trace`: where a profile's time went."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from operator import attrgetter
from pathlib import Path

from perfcore.cli import output, trace_text
from perfcore.errors import InputError
from perfcore.escapes import printable
from perfcore.hardware import catalogue
from perfcore.results import export
from perfcore.traces import document, files
from perfcore.traces.bundles import read_all
from perfcore.traces.compare import Comparison, compare, counterpart
from perfcore.traces.model import Record
from perfcore.traces.report import Report, Run
from perfcore.traces.table_names import TABLES

_PROGRESS_S = 1.0


class _Progress:
    """Silent unless reading takes a while."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._shown_at = quiet, time.monotonic()

    def show(self, what: str, share: float) -> None:
        if not self._quiet and time.monotonic() - self._shown_at > _PROGRESS_S:
            self._shown_at = time.monotonic()
            line = printable(f"reading {what}: {share:.0%}")
            print(
                f"{line}\033[K\r" if sys.stderr.isatty() else f"{line}\n", end="", file=sys.stderr
            )


def _run(paths: Sequence[Path], progress: _Progress) -> Run:
    files.check_count(len(paths))
    found = (read_all(p, progress=partial(progress.show, p.name)) for p in dict.fromkeys(paths))
    return Run([trace for traces in found for trace in traces])


def _table(
    arguments: argparse.Namespace, report: Report, change: Comparison | None
) -> list[Record]:
    name = arguments.table or "ops"
    records = (
        getattr(change, name)
        if change and name in ("ops", "kernels")
        else attrgetter(TABLES[name])(report)
    )
    return document.matching(records, arguments.search)


def _emit(arguments: argparse.Namespace, report: Report, change: Comparison | None) -> None:
    settings = {"against": change and change.before, "search": arguments.search}
    settings["eager"] = arguments.eager and arguments.eager.name
    provenance = document.provenance(report, table=arguments.table, **settings)
    records = _table(arguments, report, change)

    def as_json() -> str:
        if arguments.table:
            return export.to_json(records, provenance)
        whole = document.as_json(report) | {"comparison": change and asdict(change)}
        return export.versioned_json(provenance | whole)

    def as_text() -> str:
        printer = trace_text.Printer(arguments.top, arguments.search, arguments.full_names)
        if arguments.table:
            return printer.one_table(arguments.table, records, report)
        return printer.comparison(change, report) if change else printer.report(report)

    output.deliver(arguments, records, provenance, as_json, as_text)


def trace(arguments: argparse.Namespace) -> None:
    gpu = None if arguments.gpu is None else catalogue.by_key(arguments.gpu).key
    if arguments.top is not None and arguments.top < 1:
        raise InputError(f"--top must be 1 or more, got {arguments.top}")
    if arguments.json and arguments.search and not arguments.table:
        raise InputError("with --json, --search needs --table")
    paths = arguments.files
    earlier, eager = ([path] if path else [] for path in (arguments.against, arguments.eager))
    inputs = files.expand([*paths, *earlier, *eager])
    if (out := arguments.out) and out.exists() and any(map(out.samefile, inputs)):
        raise InputError(f"cannot write {out}: it is one of the traces")
    progress, change = _Progress(arguments.json), None
    run = _run(paths, progress)
    label, lender = run.label_of(arguments.rank), None
    if eager:
        lenders = _run(eager, progress).traces
        lender = lenders[counterpart(list(lenders), label)]
        if not lender.shapes:
            raise InputError(f"--eager needs shapes: record {lender.label} with record_shapes=True")
    report = run.report(label, gpu, lender)
    if earlier:
        run = _run(earlier, progress)
        change = compare(run.report(counterpart(list(run.traces), report.label)), report)
    _emit(arguments, report, change)
