"""A step of a user's model. With a change, its output is checked against the model's own."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from perfcore.errors import InputError
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.modules.layers import marking_layers
from perfcore.modules.setup import SETUP_PARAM, Setup
from perfcore.modules.step import Model, Step, built
from perfcore.modules.tensors import held_bytes, tensors_in
from perfcore.plugins import model_function
from perfcore.plugins.faults import described
from perfcore.plugins.model_experiment import ModelExperiment
from perfcore.plugins.snapshot import PluginError
from perfcore.workloads import comparing
from perfcore.workloads.base import TORCH_DTYPES, Call, Comparison, Tensors, Workload

_SAMPLE = 2**18  # elements of each output that are kept for the check
_SMALL_SHARE = 0.1  # of the device's memory: weights that can be held twice, and in fp32


class ModelStep(Workload):
    rotates = False  # a step sweeps L2 by itself
    tolerance_factor = 10.0
    burst_s = 0.1  # the host runs ahead from one step into the next, as it does in a real loop

    def __init__(self, name: registry.PluginName, case: Case) -> None:
        self._setup = Setup.from_text(case.params[SETUP_PARAM])
        super().__init__(case._replace(params={"dtype": self._setup.compute_dtype}))
        self.params, self._snapshot = case.params, name.plugin.snapshot
        model = name.plugin
        assert isinstance(model, ModelExperiment)
        self._build = model.build or partial(
            model_function.find(model.snapshot, model.function),
            self.params,
            self._setup,
            self.device,
        )
        weights_bytes = registry.find(name).cost(case).input_bytes
        self._is_small = weights_bytes < _SMALL_SHARE * case.device.memory_bytes
        self._compared: list[Comparison] = []
        if self.dtype_name == "fp32":  # cuDNN's convolutions take it as tf32
            self.dtype_name = "tf32"

    @contextmanager
    def _located(self) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, InputError):
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(described(self._snapshot, error)) from None

    def _model(self) -> Model:
        usual = torch.get_default_dtype()
        torch.manual_seed(0)
        try:
            if not (self._is_small or self._setup.train):
                torch.set_default_dtype(TORCH_DTYPES[self._setup.dtype])
            (module, inputs, loss), is_new = built(self._build, lambda: self.device)
        finally:
            torch.set_default_dtype(usual)
        module = copy.deepcopy(module) if self._is_small and not is_new else module
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device), inputs)
        return Model(module.to(self.device), inputs, loss)

    def _output(self, step: Step, *, replayed: bool = False) -> Tensors:
        """Without dropout, which would differ from one run to the next."""

        def sample() -> Tensors:
            with torch.no_grad(), step.autocast():
                outputs = comparing.results(step.forward())
            return (*(t.flatten()[:: t.numel() // _SAMPLE | 1].clone() for t in outputs),)

        step.module.eval()
        output = sample()
        if replayed:
            with torch.cuda.graph(
                graph := torch.cuda.CUDAGraph(), stream=torch.cuda.current_stream()
            ):
                output = sample()
            graph.replay()
        step.module.train(self._setup.train)
        return (*(t.cpu() for t in output if t.is_floating_point()),)

    def inputs(self) -> Tensors:
        setup, kind = self._setup, self.device.type
        if "compile" in setup.changes:
            torch.compiler.reset()  # or a second shape would be compiled as a dynamic one
        with self._located():
            model, expected = self._model(), None
            if self.is_checked and {*setup.changes} - {"larger_batch"}:
                original = Step(model, replace(setup, changes=()), kind)
                model, expected = model._replace(inputs=original.inputs), self._output(original)
            self._step = Step(model, setup, kind)
            self._step.prepare(for_real=True)
            actual = expected and self._output(self._step, replayed="cuda_graphs" in setup.changes)
        if expected and actual is not None:
            self._compared = comparing.whole(actual, expected)
        return (*tensors_in(self._step.inputs),)

    def bind(self, inputs: Tensors) -> Call:
        def call() -> Tensors:
            with self._located():
                return comparing.results(self._step())[:1]

        return call

    def compare(self, inputs: Tensors, output: Any) -> list[Comparison]:
        return self._compared

    def details(self) -> dict[str, Any]:
        held = [*tensors_in([self._step.module, self._step.inputs]), *self._step.state()]
        return {"held_bytes": held_bytes(held)}

    @contextmanager
    def profiled(self) -> Iterator[None]:
        if "compile" in self._setup.changes:  # its kernels belong to no one layer
            yield
            return
        with marking_layers(self._step.module) as self._step.on_phase:
            yield
