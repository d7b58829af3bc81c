"""A standalone file that times one variant at one point, made from the code that perfcore runs."""

import ast
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from perfcore.escapes import without_controls
from perfcore.experiments import registry, timed_code
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Case
from perfcore.measure import green_context, timer
from perfcore.measure.code.source import Ran
from perfcore.measure.code.specialise import CUDA_FOLDER, NoScriptError, Program
from perfcore.measure.code.syntax import defined_by, needed_by, unparsed
from perfcore.measure.code.undeclared import undeclared
from perfcore.plugins.declaration import Declared
from perfcore.plugins.snapshot import MAIN, Snapshot
from perfcore.workloads.base import Workload

_DEVICE = 'DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else "{}")'
_MAIN = '''def time_s(work):
    """The median of nine samples."""
    samples = []
    for _ in range(9):
        started = time.perf_counter()
        work()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return sorted(samples)[4]


def main():
    if DEVICE.type == "cuda":  # a CUDA graph cannot be captured on the default stream
        torch.cuda.set_device(DEVICE.index or 0)
        {stream}
    calls = [bind(inputs()) for _ in range({sets})]{why_sets}
    once = time_s(lambda: [call() for call in calls])  # the first sample compiles
    rounds, outputs = max(1, min(int(5e-3 / once), 256 // len(calls))), {{}}

    def work():
        for call in calls * rounds:
            outputs[call] = None
            outputs[call] = call()  # kept until its next turn, so that writes leave L2 too
{graph}
    print(f"{{time_s(work) / len(calls) / rounds * 1e6:,.1f}} microseconds a call on {{DEVICE}}")


if __name__ == "__main__":
    main()
'''
_STREAM = "torch.cuda.set_stream(torch.cuda.Stream())"
_FEWER_SMS = """global green  # it must outlive its stream and the graph
        create = torch.cuda.green_contexts.GreenContext.create
        green = create(num_sms={sms}, device_id=DEVICE.index or 0)
        {sizing}({sms}, SimpleNamespace(sm_count={every}))
        torch.cuda.set_stream(green.Stream())"""
_GRAPH = """
    if DEVICE.type == "cuda":  # a replay leaves out Python's time
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            work()
        work = graph.replay
"""
_PLUGINS_INPUTS = """def inputs():
    with DEVICE:
        made = {}({})
    return made if isinstance(made, (tuple, list)) else (made,)"""
_OWN_NAMES = {"DEVICE", "time_s", "main", CUDA_FOLDER}
_SHORT_CALL_S = 1e-6
_USUAL_L2_BYTES = 2**27  # more than any card's, for one whose size is not known


def _sorted(imports: Iterable[str]) -> str:
    """The standard library first. Names from one module share a line."""
    names: dict[str, list[str]] = {}
    for line in sorted(set(imports), key=lambda line: (line.startswith("from"), line)):
        head, _, name = line.partition(" import ")
        names.setdefault(head, []).append(name)
    groups: tuple[list[str], list[str]] = [], []
    for head, own in names.items():
        is_other = re.split(r"[ .]", head)[1] not in sys.stdlib_module_names
        groups[is_other].append(f"{head} import {', '.join(own)}" if any(own) else head)
    return "\n\n".join("\n".join(group) for group in groups)


def _file(
    name: str, case: Case, imports: Iterable[str], parts: Sequence[str], set_bytes: int, stream: str
) -> str:
    """`set_bytes` is the size of a set of inputs, or 0 where one set is read over and over."""
    params, variant, device = case
    sets = 1
    if device.is_gpu and set_bytes:
        card = replace(device, l2_bytes=device.l2_bytes or _USUAL_L2_BYTES)
        sets = timer.input_sets(set_bytes, _SHORT_CALL_S, card)[0]
    is_captured = device.is_gpu and registry.find(name).variant(variant).timing == "graph"
    main = _MAIN.format(
        sets=f'{sets} if DEVICE.type == "cuda" else 1' if sets > 1 else 1,
        stream=stream,
        why_sets="  # so L2 is cold" * (sets > 1),
        graph=_GRAPH * is_captured,
    )
    settings = " ".join(f"{key}={value}" for key, value in params.items())
    plugin = f" --plugin {name.plugin.snapshot.path.name}" if isinstance(name, PluginName) else ""
    command = f"perfcore run {name} {settings} --variants {variant}{plugin}"
    about = textwrap.wrap(command, 96, break_on_hyphens=False)
    about += [f"For this point on {device.name}. Usage: python script.py [cuda:N | cpu]"]
    if any("triton.jit" in part for part in parts):
        about += ["Triton runs on a CPU only in its slow interpreter: set TRITON_INTERPRET=1."]
    if any(CUDA_FOLDER in part for part in parts):
        about += ["Its CUDA C++ needs a GPU, and the cuda-core package."]
    head = "\n".join(f"# {without_controls(line)}" for line in about)
    imported = _sorted([*imports, "import sys", "import time", "import torch"])
    return "\n\n\n".join([f"{head}\n\n{imported}", *parts, main])


def _is_plain(definition: str) -> bool:
    node = ast.parse(definition).body[0]
    if not isinstance(node, ast.Assign):
        return False
    return all(n.id in ("torch", "tl") for n in ast.walk(node.value) if isinstance(n, ast.Name))


def _cuda_files(definitions: Sequence[str]) -> list[str]:
    """Statements that write out the CUDA C++ files which these launch, and their headers."""
    launched = {f"kernels/{name}" for name in re.findall(r"'(\w+\.cu)'", "".join(definitions))}
    files = sorted(timed_code.reached_from(launched), key=lambda file: file not in launched)
    paths = [timed_code.PACKAGE / file for file in files]
    return [
        f"({CUDA_FOLDER} / {path.name!r}).write_text(r'''\n{path.read_text('utf-8')}''', 'utf-8')"
        for path in paths
    ]


def of_workload(name: str, case: Case, workload: Workload, set_bytes: int, ran: Ran) -> str:
    program, stream, sizing, more_imports = Program(workload, ran, _OWN_NAMES), _STREAM, "", []
    if (sms := registry.find(name).sm_count(case)) != case.device.sm_count:
        more_imports = ["from types import SimpleNamespace"]
        sizing = program.reference(green_context, "_size_cublas_for")
        stream = _FEWER_SMS.format(sms=sms, sizing=sizing, every=case.device.sm_count)
    program.method("inputs")
    program.method("bind")
    needed = needed_by(f"inputs, bind, {sizing}", [*program.imports, *program.definitions])
    imports = [each for each in needed if each in program.imports] + more_imports
    definitions = [each for each in needed if each not in program.imports]
    # Constants come first, where they are not made of what the script defines.
    constants = [each for each in definitions if _is_plain(each)]
    parts = [each for each in definitions if each not in constants]
    if written := _cuda_files(definitions):
        imports += ["from pathlib import Path", "from tempfile import TemporaryDirectory"]
        constants += ["temporary = TemporaryDirectory()", f"{CUDA_FOLDER} = Path(temporary.name)"]
        parts += written
    parts.insert(0, "\n".join([_DEVICE.format(case.device.kind), *constants]))
    return _file(name, case, imports, parts, set_bytes * workload.rotates, stream)


def of_plugin(name: str, case: Case, snapshot: Snapshot, declared: Declared, set_bytes: int) -> str:
    file, note, build = snapshot.path.name, declared.variants[case.variant], declared.note.inputs
    if beside := [module.path.name for key, module in snapshot.modules.items() if key != MAIN]:
        raise NoScriptError(f"{file} imports {', '.join(beside)} from its folder")
    body, function = undeclared(snapshot.modules[MAIN].text, note.line[1], build.__name__)
    if not function:
        raise NoScriptError(f"{file} declares this variant inside a loop or another block")
    if any(re.search(r"\bperfcore\.\w|from perfcore", ast.unparse(node)) for node in body):
        raise NoScriptError(f"{file} needs perfcore for more than its declarations")
    if clash := {own for node in body for own in defined_by(node)} & {"inputs", "bind", "time_s"}:
        raise NoScriptError(f"{file} defines {min(clash)}, which the timing loop also does")

    def arguments(function: Any, **options: bool) -> list[str]:
        given = declared.keywords(function, case.params, torch.device("cpu"), **options)
        written = {key: "DEVICE" if key == "device" else repr(v) for key, v in given.items()}
        if unwritable := [key for key, text in written.items() if "<" in text]:
            raise NoScriptError(f"the value of {unwritable[0]} cannot be written down")
        return [f"{key}={text}" for key, text in written.items()]

    passed = ", ".join(["*inputs", *arguments(note.function, all_kinds=False)])
    parts = [
        *(unparsed(node) for node in body if not isinstance(node, ast.Import)),
        _DEVICE.format(case.device.kind),  # after the file's code, which may have its own
        _PLUGINS_INPUTS.format(build.__name__, ", ".join(arguments(build))),
        f"def bind(inputs):\n    return lambda: {function}({passed})",
    ]
    aliases = [alias for node in body if isinstance(node, ast.Import) for alias in node.names]
    imports = [ast.unparse(ast.Import([alias])) for alias in aliases]
    return _file(name, case, imports, parts, set_bytes, _STREAM)
