"""One version of a plugin: its text, and that of the modules beside it that it imports.

Children run this text and never the files, so an edit cannot slip in under an older revision.
"""

import ast
import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from perfcore import files
from perfcore.errors import InputError

MAIN = "_perfcore_plugin"  # the named file's module
_LARGEST_BYTES = 1_000_000
_MOST_MODULES = 500


class PluginError(InputError):
    """A fault in a user's file. The message starts with the file, and the line if there is one."""


class Module(NamedTuple):
    path: Path
    text: str


@dataclass(frozen=True, eq=False)
class Snapshot:
    modules: Mapping[str, Module]

    @property
    def path(self) -> Path:
        return self.modules[MAIN].path

    @cached_property
    def digest(self) -> str:
        texts = sorted((name, module.text) for name, module in self.modules.items())
        return hashlib.sha256(ascii(texts).encode()).hexdigest()


def place(path: Path | str, line: int | None) -> str:
    return f"{Path(path).name} line {line}" if line else Path(path).name


def _text(path: Path) -> str:
    if os.path.exists(path) and not path.is_file():  # noqa: PTH110 - Path's raises for a long name
        raise PluginError(f"the plugin {path} is not a file")
    try:
        return files.read_text(path, _LARGEST_BYTES)
    except InputError as error:
        raise PluginError(*error.args) from None


@lru_cache(maxsize=_MOST_MODULES)
def _imports(module: Module, package: str) -> list[str]:
    """Every dotted name that may be a module, imports inside functions included."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(module.text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        where = place(module.path, getattr(error, "lineno", None))
        cause = getattr(error, "msg", error)
        raise PluginError(f"{where}: {type(error).__name__}: {cause}") from None
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            names += [".".join(filter(None, (above, node.module, a.name))) for a in node.names]
    return names


def _beside(folder: Path, dotted: str) -> Iterator[tuple[str, Path]]:
    parts = dotted.split(".")
    for count in range(1, len(parts) + 1) if parts[0] != "perfcore" else ():
        stem = folder.joinpath(*parts[:count])
        for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
            if path.is_file():
                yield ".".join(parts[:count]), path
                break


def take(path: Path) -> Snapshot:
    """Reads and parses, and runs nothing."""
    text, path = _text(path), path.resolve()
    modules, unread = {MAIN: Module(path, text)}, [MAIN]
    while unread:
        module = modules[name := unread.pop()]
        package = name if module.path.name == "__init__.py" else name.rpartition(".")[0]
        for dotted in _imports(module, package):
            for found, file in _beside(path.parent, dotted):
                if found not in modules:
                    modules[found] = Module(file, _text(file))
                    unread.append(found)
        if len(modules) > _MOST_MODULES:
            raise PluginError(f"{path.name} imports over {_MOST_MODULES} modules from its folder")
    return Snapshot(modules)
