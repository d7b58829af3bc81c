"""A function in a user's file that returns a model, followed by a child process."""

import os
import threading
from pathlib import Path
from typing import Any

from perfcore.costmodel.steps.operations import Recording
from perfcore.errors import InputError, quoted
from perfcore.modules.setup import Setup
from perfcore.plugins import snapshot
from perfcore.plugins.model_experiment import ModelExperiment
from perfcore.plugins.plugin import LOADING_LIMIT_S, Plugin
from perfcore.plugins.snapshot import PluginError
from perfcore.processes.child import ChildDiedError
from perfcore.results.types import Params

FOLLOWING_LIMIT_S = 180.0


class ModelFile(ModelExperiment, Plugin):
    def follow(self, params: Params, setup: Setup) -> Recording:
        recording: Recording = self._answer(self.function, (*params.items(),), setup)
        return recording

    def _load(self) -> Any:
        return self._ask("model_outline", LOADING_LIMIT_S, self.function)

    def _count(self, name: str, params: dict[str, Any], setup: Any, /) -> Any:
        try:
            return self._ask("follow_step", FOLLOWING_LIMIT_S, name, params, setup)
        except ChildDiedError as error:
            raise PluginError(f"{self.outlines[0].place}: following {name}, {error}") from None


_lock = threading.Lock()
_latest: dict[tuple[str, str], ModelFile] = {}


def open_model(address: str) -> ModelFile:
    """FILE.py:FUNCTION, at the file's latest version."""
    path, _, function = address.rpartition(":")
    if not (path and function.isidentifier()):
        raise InputError(f"name a model as FILE.py:FUNCTION, got {quoted(address)}")
    taken, key = snapshot.take(Path(path)), (os.path.realpath(path), function)
    with _lock:
        if (old := _latest.get(key)) and old.digest == taken.digest and not old.closed:
            return old
        if old:
            old.rest()
        model = ModelFile(taken)
        model.function = function
        try:
            model.load()
        except BaseException:
            model.close()
            raise
        _latest[key] = model
        return model
