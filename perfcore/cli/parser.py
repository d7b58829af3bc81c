"""Every command and its options. A command's own module is loaded only when it runs."""

import argparse
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from perfcore import __version__
from perfcore.analysis.accuracy import CASES, FAMILIES
from perfcore.analysis.bench import GROUPS
from perfcore.errors import InputError
from perfcore.experiments.spec import Param
from perfcore.llm.configs.load import presets
from perfcore.modules import setup
from perfcore.traces.table_names import TABLES

EVERY_GPU = "torchrun --standalone --nproc-per-node gpu -m perfcore report"
TIMEOUT = Param("--timeout", "Time limit", 300, "seconds until the check is cut short", high=86400)

_RUN_HELP = "a run file, a stored run's id or name, latest, all-ID, or a recording such as h100-sxm"
_FILE: dict[str, Any] = {"type": Path, "metavar": "FILE"}
_FILES: dict[str, Any] = _FILE | {"action": "append", "default": []}
# The options that several commands take.
_SHARED: dict[str, dict[str, Any]] = {
    "--json": {"action": "store_true", "help": "print JSON instead of tables"},
    "--out": _FILE | {"help": ".json, .json.gz, .csv or .md"},
    "--device": {"metavar": "D", "help": "cuda:N or cpu; default: the first GPU, else cpu"},
    "--gpu": {
        "metavar": "NAME",
        "help": "a name from `perfcore list` or nvidia-smi, or a card file; "
        "default: the local card, else h100-sxm",
    },
    "--calibration": {
        "metavar": "NAME",
        "help": "predict from this shipped calibration or file, scaled if it is another card's",
    },
    "--plugin": {
        **_FILES,
        "help": "add the experiments that this Python file declares; may be repeated",
    },
}
_ONLY_GPU = "cuda:N; default: the first GPU"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def flag(self, name: str, help: str) -> None:
        self.add_argument(name, action="store_true", help=help)

    def words(self, metavar: str, help: str) -> None:
        """Any number of them, before or after the options."""
        self.add_argument("values", nargs="*", default=[], metavar=metavar, help=help)

    def shared(self, *names: str, **reworded: str) -> None:
        """Options of `_SHARED`, without their dashes. A keyword gives one another help text."""
        for name in (*names, *reworded):
            own: dict[str, Any] = {"help": reworded[name]} if name in reworded else {}
            self.add_argument(f"--{name}", **_SHARED[f"--{name}"] | own)


def _command(commands: Any, name: str, function: str, help: str, **settings: Any) -> _Parser:
    """`function` is "module:name" in this package, and takes the parsed arguments."""
    parser: _Parser = commands.add_parser(name, help=help, **settings)
    parser.set_defaults(command=f"{__package__}.{function}")
    return parser


def _add_serve(commands: Any) -> None:
    serve = _command(commands, "serve", "serve:serve", "start the app (the default command)")
    serve.add_argument("--host", default="127.0.0.1", help="beyond loopback, a token is required")
    serve.add_argument("--port", type=int, default=8501)
    serve.add_argument("--token", help="default: PERFCORE_TOKEN, or a new one where required")
    serve.add_argument(
        "--public-url",
        metavar="URL",
        help="the address that browsers open when a proxy is in front, such as "
        "https://hub.example/user/me/proxy/8501; default: PERFCORE_PUBLIC_URL",
    )
    offer = "offer this trace, or folder of ranks, to every viewer; may be repeated"
    serve.add_argument("--trace", **_FILES, help=offer)
    offer = "offer the GPU that this card file or calibration describes; may be repeated"
    serve.add_argument("--card", **_FILES, help=offer)
    offer = "offer this function, or all of this file's, on the Your model page; may be repeated"
    serve.add_argument(
        "--model", action="append", default=[], metavar="FILE[:FUNCTION]", help=offer
    )
    serve.shared("plugin")


def _add_trace(commands: Any) -> None:
    trace = _command(commands, "trace", "trace:trace", "where a torch profile's time went")
    trace.add_argument("files", nargs="+", **_FILE, help="a trace per rank, or their folder")
    trace.add_argument("--against", **_FILE, help="the trace from before")
    trace.add_argument("--eager", **_FILE, help="the same step without CUDA graphs, for its shapes")
    trace.add_argument("--rank", type=int, help="whose tables to show; default: the lowest")
    tables = ", ".join(TABLES)
    trace.add_argument("--table", choices=TABLES, metavar="NAME", help=tables)
    trace.add_argument("--search", default="", metavar="WORDS", help="keep the rows with these")
    trace.add_argument("--top", type=int, metavar="N", help="rows to print for each table")
    trace.flag("--full-names", "do not shorten names")
    trace.shared("out", "json", gpu="for the roofline and predictions; default: the trace's own")


def _add_experiments(commands: Any) -> None:
    about = "experiments, their parameters, and GPU names"
    _command(commands, "list", "experiments:list_all", about).shared("json", "plugin")

    about = "measure, store and print beside the prediction"
    run = _command(commands, "run", "experiments:run", about)
    predict = _command(commands, "predict", "experiments:predict", "predict without measuring")
    for parser in (run, predict):
        parser.add_argument("experiment", help="see `perfcore list`")
        parser.words("name=value", "4096, a list 1024,2048 or an inclusive range 1024:4096:128")
        parser.add_argument("--points", **_FILE, help="CSV of parameters, by column")
        parser.flag("--ignore-extra-columns", "skip columns that name no parameter")
        parser.add_argument("--variants", metavar="a,b", help="default: its usual ones")
        parser.flag("--explain", "add each row's waterfall and advice")
        parser.flag("--code", "add each row's source, compiled code, occupancy and script")
        parser.shared("out", "json", "plugin")
    run.shared("device")
    run.flag("--sustained", "time under load, not in bursts")
    run.flag("--profile", "also find which kernels ran")
    run.flag("--counters", "also read hardware counters, with Nsight Compute")
    predict.shared("gpu", "calibration")

    about = "a number's bits and rounding in each format"
    formats = _command(commands, "formats", "formats:formats", about)
    formats.add_argument("number", help="such as 0.1, 1e-8 or 1/3; after -- if it starts with -")
    formats.shared("json")


def _add_module(commands: Any) -> None:
    about = "a step of your own PyTorch model: predict it, measure it, and what would speed it up"
    module = _command(commands, "module", "module:module", about)
    module.add_argument("model", metavar="FILE.py:FUNCTION", help="returns a module and its inputs")
    module.words("name=value", "the function's arguments: 32, a list 8,16 or a range 8:64:8")
    module.add_argument("--points", **_FILE, help="CSV of the arguments, by column")
    module.flag("--ignore-extra-columns", "skip columns that name no argument")
    module.flag("--train", "a training step, with fp32 weights and autocast; default: inference")
    about = "of the weights in inference, and of autocast in training; default: bf16"
    module.add_argument("--dtype", choices=setup.DTYPES, help=about)
    module.add_argument("--optimizer", choices=setup.OPTIMIZERS, default=setup.OPTIMIZERS[0])
    changes: dict[str, Any] = {
        "dest": "changes",
        "help": f"make these changes: {', '.join(setup.CHANGES)}",
    }
    module.add_argument("--with", metavar="a,b", action="append", default=[], **changes)
    module.flag("--advise", "rank changes by predicted gain; with --measure, try the best three")
    module.flag("--measure", "also time and profile the step on this machine")
    module.shared("gpu", "device", "calibration", "out", "json")


def _add_card_commands(commands: Any) -> None:
    """The commands that take a whole card."""
    about = "fit the model to this GPU, in under a minute"
    calibrate = _command(commands, "calibrate", "calibrate:calibrate", about)
    calibrate.shared("json", out="also write it here, as JSON", device=_ONLY_GPU)

    about = "the model's error on fresh random cases"
    accuracy = _command(commands, "accuracy", "accuracy:accuracy", about)
    accuracy.words("FAMILY", f"default: {' '.join(FAMILIES)}")
    accuracy.add_argument("--cases", metavar="N", help=f"default: {CASES.default}, about a minute")
    accuracy.add_argument("--seed", metavar="N", help="default: a new one")
    accuracy.shared("calibration", gpu="score that card's recorded cases instead")
    accuracy.shared("out", "json", device=_ONLY_GPU)

    bench = _command(commands, "bench", "bench:bench", "time our kernels against cuBLAS and cuDNN")
    bench.words("GROUP", f"default: {' '.join(GROUPS)}")
    bench.add_argument("--seed", metavar="N", help="of the cases; default: a new one")
    bench.shared("out", "json", device=_ONLY_GPU)


def _share(text: str) -> float:
    try:
        percent = float(text.strip().removesuffix("%"))
    except ValueError:
        percent = -1
    if not 0 <= percent <= 1e6:
        raise argparse.ArgumentTypeError(f"needs a percentage such as 5 or 2.5%, got {text!r}")
    return percent / 100


def _add_compare(commands: Any) -> None:
    about = "judge run B against run A, and fail if it is slower"
    epilog = (
        "Exit status: 0 passed, 3 regressed, 4 nothing could be judged; 2 is bad input and 1 a "
        "fault."
    )
    compare = _command(commands, "compare", "compare:compare", about, epilog=epilog)
    compare.add_argument("a", metavar="A", help=f"the baseline: {_RUN_HELP}")
    compare.add_argument("b", metavar="B", help="the run to judge")
    for name, meaning in (
        ("--threshold", "how much slower a case may be; default: 5"),
        ("--noise", "the least noise to allow for; default: 2 to 25, by timing"),
    ):
        compare.add_argument(name, type=_share, metavar="PERCENT", help=meaning)
    compare.add_argument("--experiments", metavar="a,b", help="compare only these")
    compare.flag("--strict", "exit 4 if a case of A is missing or was contended")
    compare.flag("--all", "print every case")
    compare.shared("out", "json")


def _add_runs(commands: Any) -> None:
    runs = _command(commands, "runs", "runs:list_all", "list, name, delete, export and import runs")
    runs.shared(json="list them as JSON")
    actions = runs.add_subparsers(metavar="ACTION")

    listing = _command(actions, "list", "runs:list_all", "the default")
    listing.add_argument("--json", action="store_true", default=argparse.SUPPRESS)

    naming = _command(actions, "name", "runs:name", "name a run, which also ends it")
    naming.add_argument("run", metavar="RUN", help="its id or name, or latest")
    naming.add_argument("name", metavar="NAME")

    deleting = _command(actions, "delete", "runs:delete", "delete runs and their measurements")
    deleting.add_argument("runs", nargs="+", metavar="RUN")
    deleting.flag("--yes", "do not ask")

    exporting = _command(actions, "export", "runs:export_run", "write a run file")
    exporting.add_argument("run", metavar="RUN", help=_RUN_HELP)
    exporting.shared(out=".json, .json.gz, .csv or .md; default: print JSON")

    about = "keep run files in the store, for comparing"
    importing = _command(actions, "import", "runs:import_runs", about)
    importing.add_argument("files", nargs="+", **_FILE)
    importing.add_argument("--name", help="default: the file's")


def _add_health(commands: Any) -> None:
    about = "whether this GPU is sound, as one HTML file"
    epilog = f"For every GPU: {EVERY_GPU}"
    report = _command(commands, "report", "health:report", about, epilog=epilog)
    which = report.add_mutually_exclusive_group()
    which.add_argument("--device", **_SHARED["--device"])
    which.add_argument("--gpu", metavar="NAME", help="report on that card's recording instead")
    report.shared(out=".html or .json; default: health-DATE-TIME.html")
    report.shared(json="print JSON; write a file only with --out")
    report.flag("--strict", "exit 3 unless the verdict is sound")
    about = f"cut the check short after this long; default: {TIMEOUT.default}"
    report.add_argument("--timeout", default=TIMEOUT.default, metavar="SECONDS", help=about)

    about = "check the driver, libraries, compilers and store"
    doctor = _command(commands, "doctor", "health:doctor", about)
    doctor.shared("json", device="cuda:N, or cpu to skip what only a GPU needs; default: cuda:0")


def _add_models(commands: Any) -> None:
    model = _command(commands, "model", "model:model", "a language model's size, cache and FLOPs")
    model.epilog = textwrap.fill(f"presets: {', '.join(presets())}", break_on_hyphens=False)
    model.formatter_class = argparse.RawDescriptionHelpFormatter
    model.add_argument(
        "source",
        metavar="CONFIG_OR_PRESET",
        help="a config.json, its folder, - for standard input, a Hub name such as "
        "openai-community/gpt2, or a preset such as llama-3.1-8b",
    )
    model.words("name=value", "context=N and batch=N")
    model.shared("gpu", "json")


def _plan_command(commands: Any, name: str, about: str) -> _Parser:
    """A command that takes a language model and a grid of settings; see `plans.py`."""
    plan = _command(commands, name, f"{name}:{name}", about)
    about = "as for `perfcore model`; leave it out if --points has a model column"
    plan.add_argument("model", nargs="?", metavar="MODEL", help=about)
    plan.words("name=value", "a setting: 8, a list 8,16 or an inclusive range 8:64:8")
    plan.add_argument("--points", **_FILE, help="CSV of settings, by column")
    plan.flag("--ignore-extra-columns", "skip columns that name no setting")
    plan.shared("gpu", "out", "json")
    return plan


def _add_train(commands: Any) -> None:
    train = _plan_command(commands, "train", "plan training or fine-tuning a language model")
    train.formatter_class = argparse.RawDescriptionHelpFormatter
    train.epilog = textwrap.fill(
        "settings: batch, seq, lora_rank (0 trains every weight), lora_targets (qv, attention, "
        "all), base (bf16, nf4, stored), precision (autocast, master, half, fp32), optimizer "
        "(adamw, adamw_8bit), attention (fused, eager), checkpointing, fused_loss, compiled, "
        "accumulation, gpus, sharding (none, optimizer, gradients, weights), link_gb_per_s and "
        "hop_us. With view=run: tokens (billions), gpus, mfu, price, peak, memory and state."
    )
    train.flag("--rank", "search the settings that you leave out; the fastest that fits is first")
    train.flag("--measure", "also run each step on this machine, with random weights")
    train.shared("device")


def _add_infer(commands: Any) -> None:
    infer = _plan_command(commands, "infer", "plan serving a language model with an engine")
    infer.epilog = (
        "settings: engine (vllm, sglang, trtllm), weights (bf16, fp8, fp4, int8, int4), cache, tp, "
        "ep, concurrency, request_rate, input_tokens, output_tokens, requests_per_client, slots "
        "and step_tokens."
    )
    about = "predict the loads in these results of `vllm bench serve`, beside their timings"
    infer.add_argument("--bench", **_FILE, nargs="+", action="extend", default=[], help=about)
    for name, example in (("TTFT", "500ms"), ("TPOT", "30ms")):
        about = f"search for the cheapest plans within this mean {name}, such as {example}"
        infer.add_argument(f"--{name.lower()}", metavar="TIME", help=about)
    about = "search these cards, at these prices for an hour; default: all, at one price"
    infer.add_argument("--prices", metavar="GPU=PRICE,...", action="append", default=[], help=about)


def _parser() -> _Parser:
    parser = _Parser(prog="perfcore", description="GPU measurements beside roofline predictions.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    _add_serve(commands)
    _add_trace(commands)
    _add_experiments(commands)
    _add_module(commands)
    _add_card_commands(commands)
    _add_compare(commands)
    _add_runs(commands)
    _add_health(commands)
    _add_models(commands)
    _add_train(commands)
    _add_infer(commands)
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
