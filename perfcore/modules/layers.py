"""Which layer of a model is running, in its forward and its backward pass."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from perfcore.traces.profiles import LAYER_MARK


class LayerTracker:
    """Autograd numbers its nodes as it makes them, so a node's number says whose it is."""

    def __init__(self, on_change: Callable[[str], None] = lambda layer: None) -> None:
        self._on_change = on_change
        self._paths: dict[torch.nn.Module, str] = {}
        self._stack = [""]
        self._first_nodes, self._layers = [0], [""]
        self.calls = 0  # of modules

    @property
    def current(self) -> str:
        node = torch._C._current_autograd_node()
        return self._stack[-1] if node is None or self._stack[1:] else self.of_node(node)

    def of_node(self, node: Any) -> str:
        return self._layers[bisect_right(self._first_nodes, node._sequence_nr()) - 1]

    def _changed(self) -> None:
        self._first_nodes.append(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]
        self._layers.append(self._stack[-1])
        self._on_change(self._stack[-1])

    def _enter(self, module: torch.nn.Module, _: Any) -> None:
        self.calls += 1
        self._stack.append(self._paths.get(module, self._stack[-1]))
        self._changed()

    def _leave(self, *_: Any) -> None:
        del self._stack[max(len(self._stack) - 1, 1) :]
        self._changed()

    @contextmanager
    def tracking(self, model: torch.nn.Module) -> Iterator[None]:
        """The hooks are global ones: a module's own would turn torch's fast paths off."""
        self._paths = {module: path for path, module in model.named_modules()}
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, always_call=True),
        ):
            yield


def _mark(layer: str, *_: Any) -> None:
    with torch.profiler.record_function(LAYER_MARK + layer):
        pass


@contextmanager
def marking_layers(model: torch.nn.Module) -> Iterator[Callable[[str, Any], None]]:
    """Leaves a mark in the profile whenever another layer runs. Gives a step's `on_phase`."""
    tracker = LayerTracker(_mark)

    def on_phase(phase: str, loss: torch.Tensor | None) -> None:
        _mark("")
        unseen, seen = [loss.grad_fn] if loss is not None else [], set()
        while unseen:
            if (node := unseen.pop()) is not None and node not in seen and node.next_functions:
                seen.add(node)
                node.register_prehook(partial(_mark, tracker.of_node(node)))
                unseen += [each for each, _ in node.next_functions]

    with tracker.tracking(model):
        yield on_phase
