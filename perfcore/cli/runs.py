"""`perfcore runs`: the history from a shell."""

import argparse
import os
import sys
from pathlib import Path

from perfcore import escapes, files, sources, units
from perfcore.cli import output
from perfcore.errors import InputError, PerfcoreError, quoted, warn
from perfcore.results import export, history, run_files, salvage
from perfcore.results.runs import Contents, Run
from perfcore.runner.uploads import declared_parameters

_FILE_ENDINGS = (".json", ".gz", ".csv", ".md")


def _read(path: Path) -> Contents:
    return run_files.read(path, declared_parameters())


def find(wanted: str) -> Contents:
    """A file of that name, or else a run. Two files are compared without opening the store."""
    if os.path.exists(wanted) and not os.path.isdir(wanted):  # noqa: PTH110, PTH112 (never raise)
        return _read(Path(wanted))
    try:
        return history.load(sources.results(), wanted)
    except PerfcoreError as error:
        if "/" in wanted or wanted.lower().endswith(_FILE_ENDINGS):
            return _read(Path(wanted))  # for its message
        if isinstance(error, InputError):
            raise InputError(
                f"there is no file or run {quoted(wanted)}; `perfcore runs` lists the runs"
            ) from None
        raise


def _table(runs: list[Run]) -> str:
    return escapes.terminal_table(
        line | {"rows": f"{line['rows']:,}", "experiments": units.clipped(line["experiments"], 36)}
        for line in map(Run.listed, runs)
    )


def list_all(arguments: argparse.Namespace) -> None:
    store = sources.results()
    runs = history.in_store(store) + history.recordings()
    aside = [str(path) for path in salvage.set_aside_files(store.path)]
    if arguments.json:
        records = [run.record() for run in runs]
        output.print_json({"store": str(store.path), "set_aside": aside, "runs": records})
        return
    print(_table(runs), f"\nstore: {store.path}", sep="\n")
    for path in aside:
        print(f"set aside as damaged: {path}")


def name(arguments: argparse.Namespace) -> None:
    run = history.rename(sources.results(), arguments.run, arguments.name)
    print(f"run {run.id} is named {run.name}")


def delete(arguments: argparse.Namespace) -> None:
    runs = history.deletable(sources.results(), arguments.runs)
    size = units.count(sum(run.size for run in runs), "measurement")
    what = f"{units.count(len(runs), 'run')} with {size}"
    if named := [quoted(run.name) for run in runs if run.name]:
        what += f" (among them {', '.join(named)})"
    if not arguments.yes:
        if not sys.stdin.isatty():
            raise InputError(f"this would delete {what} for good; add --yes to do so")
        print(_table(runs), f"Delete {what} for good? [y/N] ", sep="\n", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            print("nothing was deleted")
            return
    history.delete(sources.results(), runs)
    print(f"deleted {what}")


def export_run(arguments: argparse.Namespace) -> None:
    contents = find(arguments.run)
    for note in contents.notes:
        warn(note)
    if arguments.out is None:
        sys.stdout.write(contents.exported("json"))
        return
    files.write(arguments.out, contents.exported(export.ending(arguments.out)))
    print(f"wrote {units.count(len(contents.measurements), 'row')} to {arguments.out}")


def import_runs(arguments: argparse.Namespace) -> None:
    if arguments.name is not None and len(arguments.files) > 1:
        raise InputError("--name names one run, so it takes one file")
    for contents in [_read(path) for path in arguments.files]:  # a bad one stops them all
        run = history.import_run(sources.results(), contents, arguments.name)
        print(f"imported {units.count(run.size, 'row')} as run {run.id}, named {run.name}")
