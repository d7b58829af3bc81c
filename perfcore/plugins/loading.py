"""Running a snapshot's text in this process, which is always a child."""

import importlib
import linecache
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import triton  # noqa: F401 - loaded first, so that a user's triton.py cannot stand in for it

from perfcore.plugins import api, settings
from perfcore.plugins.declaration import Declared, declare
from perfcore.plugins.faults import Printed, described, time_limit
from perfcore.plugins.snapshot import MAIN, PluginError, Snapshot


@dataclass
class Loaded:
    """Also the finder and loader of its own modules, while it is the active one."""

    snapshot: Snapshot
    experiments: dict[str, Declared] = field(default_factory=dict)
    printed: str = ""
    modules: dict[str, ModuleType] = field(default_factory=dict)
    own_settings: settings.Settings = field(default_factory=dict)
    usual_settings: settings.Settings = field(default_factory=dict)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (source := self.snapshot.modules.get(name)):
            return None
        inside = [str(source.path.parent)] if source.path.name == "__init__.py" else None
        loader: Any = self
        return spec_from_file_location(
            name, source.path, loader=loader, submodule_search_locations=inside
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        path, text = self.snapshot.modules[module.__name__]
        # Triton compiles from source text. An entry without a date is never read again from disk.
        lines = [f"{line}\n" for line in text.split("\n")]
        linecache.cache[str(path)] = (len(text), None, lines, str(path))
        exec(compile(text, str(path), "exec"), module.__dict__)
        self.modules[module.__name__] = module


_loaded: dict[Path, Loaded] = {}  # the last version of each file
_active: list[Loaded] = []


def deactivate() -> None:
    """Take the active plugin's modules and torch settings out of the way."""
    while _active:
        loaded = _active.pop()
        sys.meta_path.remove(loaded)
        sys.path.remove(str(loaded.snapshot.path.parent))
        for name in loaded.modules:
            sys.modules.pop(name, None)
        settings.apply(loaded.usual_settings)


def _activate(loaded: Loaded) -> None:
    loaded.usual_settings = settings.current()
    _active.append(loaded)
    sys.meta_path.insert(0, loaded)
    sys.path.append(str(loaded.snapshot.path.parent))  # for compiled extensions
    sys.modules.update(loaded.modules)
    settings.apply(loaded.own_settings)


def _run(loaded: Loaded, limit_s: float) -> None:
    snapshot, printed = loaded.snapshot, Printed(loaded.snapshot)
    api.notes.clear()
    arguments, sys.argv = sys.argv, [str(snapshot.path)]
    try:
        with redirect_stdout(printed), time_limit(snapshot, limit_s, "loading"):
            importlib.import_module(MAIN)
    except (Exception, SystemExit) as error:
        raise PluginError(described(snapshot, error)) from None
    finally:
        sys.argv = arguments
    loaded.experiments = declare(api.notes)
    loaded.printed, loaded.own_settings = printed.first, settings.current()


def activate(snapshot: Snapshot, limit_s: float = 120.0) -> Loaded:
    """Make this version the one that imports find, and run it if it is new here."""
    deactivate()
    loaded = _loaded.get(snapshot.path)
    if loaded and loaded.snapshot.digest == snapshot.digest:
        _activate(loaded)
        return loaded
    _loaded.pop(snapshot.path, None)
    _activate(loaded := Loaded(snapshot))
    _run(loaded, limit_s)
    _loaded[snapshot.path] = loaded
    return loaded
