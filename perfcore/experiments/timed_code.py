"""The source files that an experiment times: a change to one makes its stored timings stale."""

import ast
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from textwrap import dedent
from typing import Any, NamedTuple

PACKAGE = Path(__file__).parents[1]

_FOLLOWED = ("workloads/", "kernels/")  # the cost model and the declarations change no timing


@cache
def _named_in(file: str) -> set[str]:
    """The workloads and kernels that a file imports, and the CUDA sources that it compiles."""
    if not file.endswith(".py"):
        source = (PACKAGE / file).read_text("utf-8")
        return {f"kernels/{name}" for name in re.findall(r"#include <(\w+\.cuh)>", source)}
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


class Excerpt(NamedTuple):
    file: str
    line: int
    text: str


def first_line(node: Any) -> int:
    """Of a definition, with its decorators."""
    return int(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))))


def excerpt(file: str, name: str, *, signature: bool = True) -> Excerpt:
    """A function of the package, such as `Matmul.bind` of `workloads/matmul.py`, read without
    importing it. Without its `signature`, it is the body that follows the docstring."""
    text = (PACKAGE / file).read_text("utf-8")
    node: Any = ast.parse(text)
    for part in name.split("."):
        node = {getattr(each, "name", ""): each for each in node.body}[part]
    first = first_line(node) if signature else node.body[bool(ast.get_docstring(node))].lineno
    return Excerpt(file, first, dedent("\n".join(text.splitlines()[first - 1 : node.end_lineno])))
