"""The options of `perfcore compare` and `perfcore runs`, apart from the code that they load."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

_RUN_HELP = "a run file, a stored run's id or name, latest, all-ID, or a recording such as h100-sxm"


def _command(parser: argparse.ArgumentParser, module: str, function: str) -> None:
    def run(arguments: argparse.Namespace) -> None:
        getattr(import_module(f"perfcore.cli.{module}"), function)(arguments)

    parser.set_defaults(command=run)


def _share(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 1e6:
        raise argparse.ArgumentTypeError(f"needs a percentage such as 5 or 2.5%, got {text!r}")
    return percent / 100


def _add_compare(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="judge run B against run A, and fail if it is slower",
        epilog="Exit status: 0 passed, 3 regressed, 4 nothing could be judged; 2 is bad input "
        "and 1 a fault.",
    )
    parser.add_argument("a", metavar="A", help=f"the baseline: {_RUN_HELP}")
    parser.add_argument("b", metavar="B", help="the run to judge")
    percent = {"type": _share, "metavar": "PERCENT"}
    parser.add_argument("--threshold", **percent, help="how much slower a case may be; default: 5")
    parser.add_argument(
        "--noise", **percent, help="the least noise to allow for; default: 2 to 25, by timing"
    )
    parser.add_argument("--experiments", metavar="a,b", help="compare only these")
    parser.add_argument(
        "--strict", action="store_true", help="exit 4 if a case of A is missing or was contended"
    )
    parser.add_argument("--all", action="store_true", help="print every case")
    parser.add_argument("--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    _command(parser, "compare", "compare")


def _add_runs(subparsers: Any) -> None:
    parser = subparsers.add_parser("runs", help="list, name, delete, export and import runs")
    parser.add_argument("--json", action="store_true", help="list them as JSON")
    _command(parser, "runs", "list_runs")
    actions = parser.add_subparsers(metavar="ACTION")

    listing = actions.add_parser("list", help="the default")
    listing.add_argument("--json", action="store_true", default=argparse.SUPPRESS)

    naming = actions.add_parser("name", help="name a run, which also ends it")
    naming.add_argument("run", metavar="RUN", help="its id or name, or latest")
    naming.add_argument("name", metavar="NAME")
    _command(naming, "runs", "name")

    deleting = actions.add_parser("delete", help="delete runs and their measurements")
    deleting.add_argument("runs", nargs="+", metavar="RUN")
    deleting.add_argument("--yes", action="store_true", help="do not ask")
    _command(deleting, "runs", "delete")

    exporting = actions.add_parser("export", help="write a run file")
    exporting.add_argument("run", metavar="RUN", help=_RUN_HELP)
    exporting.add_argument(
        "--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md; default: print JSON"
    )
    _command(exporting, "runs", "export_run")

    importing = actions.add_parser("import", help="keep run files in the store, for comparing")
    importing.add_argument("files", nargs="+", type=Path, metavar="FILE")
    importing.add_argument("--name", help="default: the file's")
    _command(importing, "runs", "import_runs")


def add_commands(subparsers: Any) -> None:
    _add_compare(subparsers)
    _add_runs(subparsers)
