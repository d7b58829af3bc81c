"""The source files whose change makes an experiment's stored timings stale."""

import ast
from collections.abc import Iterable
from functools import cache
from pathlib import Path

PACKAGE = Path(__file__).parents[1]

_FOLLOWED = ("workloads/", "kernels/")  # the cost model and the declarations change no timing


@cache
def _named_in(file: str) -> set[str]:
    """The workloads and kernels that a file imports, and the CUDA sources that it compiles."""
    if not file.endswith(".py"):
        return {"kernels/_formats.cuh"}
    names = set()
    for node in ast.walk(ast.parse((PACKAGE / file).read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            module = node.module.removeprefix("perfcore.").replace(".", "/")
            names |= {f"{module}.py", *(f"{module}/{alias.name}.py" for alias in node.names)}
        elif isinstance(node, ast.Constant) and str(node.value).endswith(".cu"):
            names.add(f"kernels/{node.value!s}")
    return {name for name in names if name.startswith(_FOLLOWED) and (PACKAGE / name).is_file()}


def reached_from(files: Iterable[str]) -> list[str]:
    """These files of the package, with all that they name in turn."""
    found = set(files)
    while more := {name for file in found for name in _named_in(file)} - found:
        found |= more
    return sorted(found)
