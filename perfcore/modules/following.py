"""A model's step, followed without a GPU and without allocating its tensors."""

import copy
import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_leaves

from perfcore.costmodel.steps.fusion import fused
from perfcore.costmodel.steps.operations import THE_REST, Layer, Recording, Unpriced
from perfcore.errors import InputError, first_line
from perfcore.hardware import catalogue
from perfcore.modules.cuda_paths import cuda_paths
from perfcore.modules.meta_device import Untraceable, standing_in_for
from perfcore.modules.recorder import ON_DATA, TRITON, Recorder, calling_line
from perfcore.modules.setup import BeforeAmpere, Setup
from perfcore.modules.step import Model, Step, built
from perfcore.modules.tensors import tensors_in

MOST_OPERATIONS = 200_000
_DEVICE = catalogue.by_key(catalogue.DEFAULT_GPU).as_device()  # pricing allows for another card
_OLD_DEVICE = catalogue.by_key("t4").as_device()  # but not for attention that stores its scores
# An error that is ours, for having no data and no GPU, and would not be raised on a card.
_ONLY_HERE = re.compile(
    r"(?i)\bmeta\b|fake impl|SimpleNamespace"
    r"|not compiled with CUDA|CUDA GPUs|NVIDIA driver|a CUDA tensor"
)
_GUESSES = {
    ON_DATA: "it depends on the data, so its outcome is a guess",
    TRITON: "it launches a Triton kernel, whose work is unknown",
}


def _on_meta(model: Model) -> Model:
    """A copy, with no tensor copied. It may be a live model, or one that the file keeps."""
    attributes = [list(vars(each).values()) for each in model.module.modules()]
    found = [*tensors_in(model.module), *tree_leaves([attributes, model.inputs])]
    memo: dict[int, Any] = {}
    for tensor in filter(torch.is_tensor, found):
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if id(tensor) not in memo:
            meta = tensor.detach().to("meta")
            wrap = torch.nn.Parameter if is_weight else torch.Tensor.requires_grad_
            memo[id(tensor)] = wrap(meta, tensor.requires_grad)
    return Model(*copy.deepcopy((model.module, model.inputs), memo), model.loss)


def _higher_order(operator: Any, *_: Any, **__: Any) -> None:
    raise Untraceable(f"it calls {operator.name()}, whose kernels torch.compile generates")


class _Follower:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._gaps: Counter[tuple[str, str, str]] = Counter()
        self._device = _OLD_DEVICE if isinstance(setup, BeforeAmpere) else _DEVICE
        self._recorder = Recorder(self._device, self._on_gap, MOST_OPERATIONS)

    def _on_gap(self, reason: str) -> None:
        if self._recorder.phase:
            self._gaps[calling_line(), _GUESSES[reason], ""] += 1

    @contextmanager
    def _without_data(self) -> Iterator[None]:
        with cuda_paths(self._device), standing_in_for(self._device), self._recorder:
            yield

    def _built(self, build: Callable[[], Any]) -> Step:
        model, is_new = built(build, self._without_data)
        with self._without_data():
            is_real = [not t.is_meta for t in tensors_in([model.module, model.inputs])]
            step = Step(
                model if is_new and not any(is_real) else _on_meta(model), self._setup, _DEVICE.kind
            )
            step.prepare(for_real=False)
        for each in step.module.modules():
            if isinstance(each, torch.nn.TransformerEncoder):
                each.use_nested_tensor = False  # meta tensors cannot be nested
        data = [t for t in tensors_in(step.inputs) if t.is_floating_point() and any(is_real)]
        self._recorder.constants.forget([*step.module.parameters(), *data])
        return step

    def _on_phase(self, step: Step, phase: str) -> None:
        recorder = self._recorder
        if phase == "optimizer":
            gradients = [each.grad for each in step.module.parameters()]
            recorder.hold(tensors_in(gradients), "gradients", from_start=False)
        if phase == "optimizer" and step.optimizer:
            for name in filter(lambda name: name.endswith("health_check"), dir(step.optimizer)):
                setattr(step.optimizer, name, lambda: None)  # it would ask the real GPU
            recorder.phase = None
            step.optimizer.step()  # the first step makes its state, which every other one finds
            recorder.hold(step.state(), "optimizer")
        recorder.phase = phase

    @contextmanager
    def _as_libraries_see_it(self) -> Iterator[None]:
        """transformers asks whether it is being compiled or captured, and then reads no mask."""
        changes = self._setup.changes

        def is_compiling() -> bool:
            return "compile" in changes and self._recorder.phase in ("forward", "backward")

        with (
            patch.object(
                torch.cuda, "is_current_stream_capturing", lambda: "cuda_graphs" in changes
            ),
            patch.object(torch.compiler, "is_compiling", is_compiling),
        ):
            yield

    def follow(self, build: Callable[[], Any]) -> Recording:
        recorder, step = self._recorder, self._built(build)
        recorder.hold(tensors_in(step.inputs), "inputs")
        recorder.hold(tensors_in(step.module), "weights")
        step.on_phase = lambda phase, _: self._on_phase(step, phase)
        layers = {
            path: Layer(type(each).__name__, sum(weight.numel() for weight in each.parameters()))
            for path, each in step.module.named_modules()
        }
        try:
            with (
                self._as_libraries_see_it(),
                patch.object(torch._ops.HigherOrderOperator, "__call__", _higher_order),
                recorder.following(by_default=False),
                recorder.layers.tracking(step.module),
            ):
                output = step()  # noqa: F841 - alive until the recording is taken
        except (Untraceable, Exception) as error:
            if isinstance(error, Exception) and not (self._gaps or _ONLY_HERE.search(str(error))):
                if re.search(r"\b(BFloat16|Half)\b", said := str(error).partition("\n")[0]):
                    error.args = (f"{said}. The step's dtype is {self._setup.compute_dtype}",)
                raise
            cause = str(error) if isinstance(error, Untraceable) else first_line(error)
            layer = recorder.operations[-1].layer if recorder.operations else ""
            self._gaps[THE_REST, f"it cannot be followed: {cause}", layer] += 1
        unpriced = (*(Unpriced(*gap, calls) for gap, calls in self._gaps.items()),)
        return replace(recorder.recording(), unpriced=unpriced, layers=layers)


def follow_model(build: Callable[[], Any], setup: Setup) -> Recording:
    """`build` returns a module and its inputs, and they are left as they are."""
    if {"checkpointing", "cuda_graphs"} <= {*setup.changes}:
        raise InputError("checkpointing resets the random state, which a CUDA graph cannot capture")
    with (
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng(devices=[]),
        patch.dict(os.environ, USE_HUB_KERNELS="0"),  # transformers would download them for a GPU
    ):
        torch.default_generator.manual_seed(0)
        try:
            recording = _Follower(setup).follow(build)
        except Untraceable as error:
            raise InputError(f"the model cannot be built without a GPU: {error}") from None
    if "compile" in setup.changes:
        marked = (
            each._replace(compiled=each.phase != "optimizer") for each in recording.operations
        )
        recording = replace(recording, operations=(*marked,))
    if "cuda_graphs" in setup.changes and recording.waits_at:
        where = recording.waits_at
        raise InputError(f"{where} waits for the GPU, so a CUDA graph cannot capture the step")
    return replace(fused(recording), graphed="cuda_graphs" in setup.changes)
