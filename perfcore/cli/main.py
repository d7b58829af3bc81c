"""Argument parsing and exit codes."""

import argparse
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from perfcore import __version__, sources
from perfcore.analysis.accuracy import CASES, FAMILIES
from perfcore.analysis.bench import GROUPS
from perfcore.cli import (
    accuracy,
    bench,
    calibrate,
    commands,
    formats,
    health_options,
    jobs,
    model,
    runs_options,
    streams,
    trace_options,
)
from perfcore.errors import InputError, PerfcoreError
from perfcore.llm.configs.load import presets
from perfcore.plugins import files as plugin_files

_CALIBRATION_HELP = "predict from this shipped calibration or file, scaled if it is another card's"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def _add_experiment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("experiment", help="see `perfcore list`")
    parser.add_argument(
        "values",
        nargs="*",
        default=[],
        metavar="name=value",
        help="4096, a list 1024,2048 or an inclusive range 1024:4096:128",
    )
    parser.add_argument("--points", type=Path, metavar="FILE", help="CSV of parameters, by column")
    parser.add_argument(
        "--ignore-extra-columns", action="store_true", help="skip columns that name no parameter"
    )
    parser.add_argument("--variants", metavar="a,b", help="default: the experiment's usual ones")
    parser.add_argument(
        "--explain", action="store_true", help="add each row's waterfall and advice"
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _add_card_commands(subparsers: Any) -> None:
    """The commands that take a whole card."""
    fitting = subparsers.add_parser(
        "calibrate", help="fit the model to this GPU, in under a minute"
    )
    fitting.add_argument("--out", type=Path, metavar="FILE", help="also write it here, as JSON")
    fitting.set_defaults(command=calibrate.calibrate)

    scoring = subparsers.add_parser("accuracy", help="the model's error on fresh random cases")
    scoring.add_argument("--cases", metavar="N", help=f"default: {CASES.default}, about a minute")
    scoring.add_argument("--seed", metavar="N", help="default: a new one")
    scoring.add_argument("--gpu", metavar="NAME", help="score that card's recorded cases instead")
    scoring.add_argument("--calibration", metavar="NAME", help=_CALIBRATION_HELP)
    scoring.set_defaults(command=accuracy.accuracy)

    racing = subparsers.add_parser("bench", help="time our kernels against cuBLAS and cuDNN")
    racing.set_defaults(command=bench.bench)

    for parser, noun, names in ((scoring, "FAMILY", FAMILIES), (racing, "GROUP", GROUPS)):
        every = f"default: {' '.join(names)}"
        parser.add_argument("values", nargs="*", default=[], metavar=noun, help=every)
        parser.add_argument("--out", type=Path, metavar="FILE", help=".json, .json.gz, .csv or .md")
    for parser in (fitting, scoring, racing):
        parser.add_argument("--device", metavar="D", help="cuda:N; default: the first GPU")
        parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _parser() -> _Parser:
    parser = _Parser(prog="perfcore", description="GPU measurements beside roofline predictions.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="command")

    serve = subparsers.add_parser("serve", help="start the app (the default command)")
    serve.add_argument("--host", default="127.0.0.1", help="beyond loopback, a token is required")
    serve.add_argument("--port", type=int, default=8501)
    serve.add_argument("--token", help="default: PERFCORE_TOKEN, or a new one where required")
    serve.add_argument(
        "--public-url",
        metavar="URL",
        help="the address that browsers open when a proxy is in front, such as "
        "https://hub.example/user/me/proxy/8501; default: PERFCORE_PUBLIC_URL",
    )
    serve.add_argument(
        "--trace",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="offer this trace, or folder of ranks, to every viewer; may be repeated",
    )
    serve.set_defaults(command=commands.serve)

    trace_options.add_arguments(
        subparsers.add_parser("trace", help="where a torch profile's time went")
    )

    listing = subparsers.add_parser("list", help="experiments, their parameters, and GPU names")
    listing.add_argument("--json", action="store_true")
    listing.set_defaults(command=commands.list_experiments)

    run = subparsers.add_parser("run", help="measure, store and print beside the prediction")
    _add_experiment_arguments(run)
    run.add_argument(
        "--device", metavar="D", help="cuda:N or cpu; default: the first GPU, else cpu"
    )
    run.add_argument("--sustained", action="store_true", help="time under load, not in bursts")
    run.add_argument("--profile", action="store_true", help="also find which kernels ran")
    run.set_defaults(command=commands.run)

    predict = subparsers.add_parser("predict", help="predict without measuring")
    _add_experiment_arguments(predict)
    predict.add_argument("--gpu", metavar="NAME", help="default: the local card, else h100-sxm")
    predict.add_argument("--calibration", metavar="NAME", help=_CALIBRATION_HELP)
    predict.set_defaults(command=commands.predict)

    for runner in (serve, listing, run, predict):
        runner.add_argument(
            "--plugin",
            type=Path,
            action="append",
            default=[],
            metavar="FILE",
            help="add the experiments that this Python file declares; may be repeated",
        )

    rounding = subparsers.add_parser("formats", help="a number's bits and rounding in each format")
    rounding.add_argument("number", help="such as 0.1, 1e-8 or 1/3; after -- if it starts with -")
    rounding.add_argument("--json", action="store_true", help="print JSON instead of a table")
    rounding.set_defaults(command=formats.formats)

    _add_card_commands(subparsers)
    runs_options.add_commands(subparsers)
    health_options.add_commands(subparsers)

    sizing = subparsers.add_parser(
        "model",
        help="a language model's size, cache and FLOPs",
        epilog=textwrap.fill(f"presets: {', '.join(presets())}", break_on_hyphens=False),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    sizing.add_argument(
        "source",
        metavar="CONFIG_OR_PRESET",
        help="a config.json, its folder, - for standard input, a Hub name such as "
        "openai-community/gpt2, or a preset such as llama-3.1-8b",
    )
    sizing.add_argument(
        "values", nargs="*", default=[], metavar="name=value", help="context=N and batch=N"
    )
    sizing.add_argument("--gpu", metavar="NAME", help="default: the local card, else h100-sxm")
    sizing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    sizing.set_defaults(command=model.model)
    return parser


def parse(argv: Sequence[str]) -> argparse.Namespace:
    if not argv or (argv[0].startswith("-") and argv[0] not in ("-h", "--help", "--version")):
        argv = ["serve", *argv]
    arguments, extra = _parser().parse_known_args(argv)
    # argparse stops collecting name=value at the first option; those after it are welcome too.
    unknown = [word for word in extra if word.startswith("-") or "values" not in arguments]
    if unknown and unknown[0] in ("list", "run", "predict"):
        raise InputError(f"put the command first, as in `perfcore {unknown[0]} ... --plugin FILE`")
    if unknown:
        raise InputError(f"unrecognized arguments: {' '.join(unknown)}")
    if extra:
        arguments.values = [*arguments.values, *extra]
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 if the command ran, 2 for bad input, 1 for another fault and 130 on Ctrl-C."""
    with streams.checked():
        try:
            try:
                arguments = parse(sys.argv[1:] if argv is None else argv)
                jobs.say_if_gpu_is_unused(arguments)
                arguments.command(arguments)
            finally:  # also when --help or a command's verdict ends it with an exit
                sys.stdout.flush()
        except (PerfcoreError, OSError) as error:
            print("perfcore:", *str(error).splitlines(), file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except MemoryError:
            print("perfcore: this machine ran out of memory", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return 130
        finally:
            sources.shut_down()
            plugin_files.close()
    return 0
