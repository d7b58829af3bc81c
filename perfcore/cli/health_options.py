"""The options of `perfcore report` and `perfcore doctor`, apart from the code that they load."""

import argparse
from pathlib import Path
from typing import Any

from perfcore.experiments.spec import Param

TIMEOUT = Param("--timeout", "Time limit", 300, "seconds until the check is cut short", high=86400)


def _report(arguments: argparse.Namespace) -> None:
    from perfcore.cli.health import report

    report(arguments)


def _doctor(arguments: argparse.Namespace) -> None:
    from perfcore.cli.health import doctor

    doctor(arguments)


def add_commands(subparsers: Any) -> None:
    report = subparsers.add_parser(
        "report",
        help="whether this GPU is sound, as one HTML file",
        epilog="For every GPU: torchrun --standalone --nproc-per-node gpu -m perfcore report",
    )
    which = report.add_mutually_exclusive_group()
    which.add_argument(
        "--device", metavar="D", help="cuda:N or cpu; default: the first GPU, else cpu"
    )
    which.add_argument("--gpu", metavar="NAME", help="report on that card's recording instead")
    report.add_argument(
        "--out", type=Path, metavar="FILE", help=".html or .json; default: health-DATE-TIME.html"
    )
    report.add_argument(
        "--json", action="store_true", help="print JSON; write a file only with --out"
    )
    report.add_argument("--strict", action="store_true", help="exit 3 unless the verdict is sound")
    report.add_argument(
        "--timeout",
        default=TIMEOUT.default,
        metavar="SECONDS",
        help=f"cut the check short after this long; default: {TIMEOUT.default}",
    )
    report.set_defaults(command=_report)

    doctor = subparsers.add_parser(
        "doctor", help="check the driver, libraries, compilers and store"
    )
    doctor.add_argument(
        "--device",
        metavar="D",
        help="cuda:N, or cpu to skip what only a GPU needs; default: cuda:0",
    )
    doctor.add_argument("--json", action="store_true", help="print JSON instead of a table")
    doctor.set_defaults(command=_doctor)
