"""The files named at launch, each at its latest version. A browser can name no others."""

import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path

from perfcore.errors import PerfcoreError
from perfcore.experiments import registry
from perfcore.plugins import snapshot
from perfcore.plugins.plugin import Plugin, close_all
from perfcore.plugins.snapshot import PluginError

LAUNCH_VARIABLE = "PERFCORE_LAUNCH_PLUGINS"

_lock = threading.Lock()
_latest: dict[Path, tuple[Plugin, PerfcoreError | None]] = {}


def launched() -> list[Path]:
    return [Path(path) for path in json.loads(os.environ.get(LAUNCH_VARIABLE, "[]"))]


def _current(path: Path) -> Plugin:
    taken = snapshot.take(path)
    plugin, fault = _latest.get(path, (None, None))
    if plugin is None or plugin.digest != taken.digest:
        if plugin:
            plugin.rest()
        plugin, fault = Plugin(taken), None
        _latest[path] = plugin, PluginError(f"the loading of {path.name} was interrupted")
        try:
            plugin.load()
        except PerfcoreError as error:
            fault = error
            plugin.rest()
        _latest[path] = plugin, fault
    if fault:
        raise type(fault)(*fault.args)
    return plugin


def _check_names(plugin: Plugin, earlier: Sequence[Plugin]) -> None:
    owners = dict.fromkeys(registry.EXPERIMENTS, "a built-in experiment")
    owners |= {o.name: f"the experiment at {o.place}" for each in earlier for o in each.outlines}
    for outline in plugin.outlines:
        if owner := owners.get(outline.name):
            raise PluginError(f"{outline.place}: {outline.name} already names {owner}; rename it")


def refresh(paths: Sequence[Path]) -> tuple[list[Plugin], list[PerfcoreError]]:
    """Load what has changed, and register it. Gives the sound files, and the others' faults."""
    plugins: list[Plugin] = []
    faults = []
    with _lock:
        for path in {os.path.realpath(path): path for path in paths}.values():
            try:
                _check_names(plugin := _current(path), plugins)
                plugins.append(plugin)
            except PerfcoreError as fault:
                faults.append(fault)
        registry.set_plugins(e for plugin in plugins for e in plugin.experiments.values())
    return plugins, faults


def retry(sound: Plugin | None = None) -> None:
    """Have the next `refresh` load this one and the faulty ones again, edited or not."""
    with _lock:
        for path, (plugin, fault) in list(_latest.items()):
            if fault or plugin is sound:
                del _latest[path]
                plugin.rest()


def close() -> None:
    """Takes no lock, so that a file that is still loading holds up no exit."""
    _latest.clear()
    close_all()
    registry.set_plugins(())
