"""The options of `perfcore trace`, apart from the reader, which no other command should load."""

import argparse
from pathlib import Path

# Each is this attribute of a `Report`.
TABLES = {
    "ops": "ops",
    "shapes": "ops_by_shape",
    "kernels": "kernels",
    "annotations": "annotations",
    "roofline": "roofline.rows",
    "uncovered": "roofline.uncovered",
    "findings": "evidence",
    "ranks": "ranks",
    "steps": "steps",
    "gaps": "gaps",
}


def _run(arguments: argparse.Namespace) -> None:
    from perfcore.cli.trace import trace

    trace(arguments)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="a trace per rank, or their folder"
    )
    parser.add_argument("--against", type=Path, metavar="FILE", help="the trace from before")
    parser.add_argument("--gpu", metavar="NAME", help="for the roofline; default: the trace's own")
    parser.add_argument("--rank", type=int, help="whose tables to show; default: the lowest")
    parser.add_argument("--table", choices=TABLES, metavar="NAME", help=", ".join(TABLES))
    parser.add_argument("--search", default="", metavar="WORDS", help="keep the rows with these")
    parser.add_argument("--top", type=int, metavar="N", help="rows to print for each table")
    parser.add_argument("--full-names", action="store_true", help="do not shorten names")
    parser.add_argument("--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.set_defaults(command=_run)
