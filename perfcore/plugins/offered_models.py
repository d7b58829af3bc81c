"""The models that the app offers: those named at launch, then the examples. A browser can name no
others."""

import ast
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from perfcore.plugins import snapshot
from perfcore.plugins.snapshot import MAIN, PluginError

LAUNCH_VARIABLE = "PERFCORE_LAUNCH_MODELS"

_PACKAGE = Path(__file__).resolve().parents[1]
EXAMPLES = (
    _PACKAGE.parent if (_PACKAGE / "kernels").is_symlink() else _PACKAGE / "_app"
) / "examples"


class Offered(NamedTuple):
    path: Path
    function: str

    @property
    def target(self) -> str:
        """As `perfcore module` takes it."""
        return f"{self.path}:{self.function}"

    @property
    def is_example(self) -> bool:
        return self.path.parent == EXAMPLES


def functions_of(name: str) -> list[Offered]:
    """`FILE.py:FUNCTION`, or `FILE.py` for each public function of it that needs no argument.

    The file is read and parsed, and not run.
    """
    file, _, function = name.rpartition(":")
    if not (file and function.isidentifier()):
        file, function = name, ""
    taken = snapshot.take(Path(file))
    if function:
        return [Offered(taken.path, function)]
    found = [
        Offered(taken.path, node.name)
        for node in ast.parse(taken.modules[MAIN].text).body
        if isinstance(node, ast.FunctionDef)
        and not (node.name.startswith("_") or node.name == "main")
        and len(node.args.defaults) == len(node.args.posonlyargs + node.args.args)
    ]
    if not found:
        raise PluginError(f"{taken.path.name} has no function whose arguments all have defaults")
    return found


def launch_with(names: Sequence[str]) -> None:
    """Refuse a file that cannot be read, and tell the app of the others."""
    for name in names:
        functions_of(name)
    os.environ[LAUNCH_VARIABLE] = json.dumps([str(Path(name).absolute()) for name in names])


def offered() -> tuple[dict[str, Offered], list[PluginError]]:
    """By the name that a link gives each. And the faults of the files that an edit has broken."""
    models: dict[str, Offered] = {}
    faults = []
    for name in (*json.loads(os.environ.get(LAUNCH_VARIABLE, "[]")), str(EXAMPLES / "models.py")):
        try:
            found = functions_of(name)
        except PluginError as fault:
            faults.append(fault)
            continue
        for each in found:
            names = (each.function, f"{each.path.stem}.{each.function}", each.target)
            if each not in models.values():
                models[next(name for name in names if name not in models)] = each
    return models, faults
