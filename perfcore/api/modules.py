"""A live module's step, by the same code as `perfcore module`."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from perfcore import model_runs, sources, units
from perfcore.api.display import Result
from perfcore.cli import jobs
from perfcore.costmodel.steps.operations import Recording
from perfcore.dtypes import dtype_named
from perfcore.errors import InputError, PerfcoreError, first_line
from perfcore.findings import words
from perfcore.hardware import catalogue, local
from perfcore.measure.model import measure_here
from perfcore.modules import advice
from perfcore.modules.following import follow_model
from perfcore.modules.results import Advice, ModelRow
from perfcore.modules.setup import Setup
from perfcore.modules.step import Model, as_model, usual_loss
from perfcore.modules.tensors import tensors_in
from perfcore.results import export
from perfcore.results.export import Provenance, Records
from perfcore.results.types import Params
from perfcore.runner.lock import device_lock
from perfcore.ui.charts.style import Chart
from perfcore.ui.your_model import charts, takeaways
from perfcore.ui.your_model.layer_groups import label, layer_groups

Loss = Callable[[Any], torch.Tensor]


class _LiveModel:
    """A user's module and inputs, and what following them has found so far."""

    def __init__(self, model: Model, batch_dim: int | None) -> None:
        self.name, self._model, self._batch_dim = type(model.module).__name__, model, batch_dim or 0
        self._recordings: dict[tuple[int | None, Setup], Recording] = {}
        tensors = filter(
            torch.is_tensor, tree_leaves(model.inputs) if batch_dim is not None else ()
        )
        sizes = {each.shape[self._batch_dim] for each in tensors if self._has_batch(each)}
        # Inputs that disagree about the batch cannot be resized, and then there is none.
        self.params: Params = {"batch": sizes.pop()} if len(sizes) == 1 and 0 not in sizes else {}

    def _has_batch(self, tensor: torch.Tensor) -> bool:
        return -tensor.ndim <= self._batch_dim < tensor.ndim

    def built(self, params: Params, setup: Setup) -> Model:
        """For another batch, the samples are repeated."""
        batch = params.get("batch", 0) * (2 if "larger_batch" in setup.changes else 1)

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            if not self._has_batch(tensor) or batch in (0, size := tensor.shape[self._batch_dim]):
                return tensor
            samples = torch.arange(batch, device=tensor.device) % size
            return tensor.detach().index_select(self._batch_dim, samples)

        return self._model._replace(inputs=tree_map_only(torch.Tensor, resized, self._model.inputs))

    @property
    def has_data(self) -> bool:
        return not any(
            each.is_meta for each in tensors_in([self._model.module, self._model.inputs])
        )

    def follow(self, params: Params, setup: Setup) -> Recording:
        if "larger_batch" in setup.changes and not params:
            raise InputError("larger_batch needs inputs that all have one size along batch_dim")
        if (key := (params.get("batch"), setup)) not in self._recordings:
            model = self.built(params, setup)
            self._recordings[key] = follow_model(lambda: model, setup)
        return self._recordings[key]

    def follow_changed(self, params: Params, setup: Setup) -> Recording:
        """A model that fails only with a change or at another batch cannot take that one."""
        try:
            return self.follow(params, setup)
        except PerfcoreError:
            raise
        except Exception as error:
            raise InputError(f"{self.name} cannot take this: {first_line(error)}") from error


class Analysis(Result):
    """One step of a module on one card. Its methods return a new one, and leave this as it is."""

    def __init__(self, model: _LiveModel, source: sources.Source, row: ModelRow) -> None:
        self._model, self._source, self._row = model, source, row

    @property
    def parameters(self) -> int:
        return self._row.parameters

    @property
    def flops(self) -> float:
        """Of the products, convolutions and attention in one step."""
        return self._row.flops

    @property
    def predicted_s(self) -> float:
        """One step among many, with any waiting for Python."""
        return self._row.predicted_s

    @property
    def predicted_range_s(self) -> tuple[float, float]:
        return self._row.predicted.low_s, self._row.predicted.high_s

    @property
    def predicted_kernel_time_s(self) -> float:
        return self._row.predicted.kernel_time_s

    @property
    def predicted_memory_bytes(self) -> int:
        """The whole peak, weights included."""
        return self._row.predicted_memory_bytes

    @property
    def fits(self) -> bool:
        return self._row.fits

    @property
    def partial(self) -> bool:
        """Whether the predictions leave out what the table "unpriced" lists."""
        return self._row.partial

    @property
    def largest_batch(self) -> int | None:
        """0 if none fits, and None for inputs without a batch. It follows a second size."""
        if self._row.largest_batch is None:
            self._row.largest_batch = advice.largest_batch(self._model.follow_changed, self._row)
        return self._row.largest_batch

    @property
    def time_s(self) -> float | None:
        """The measured step. It is None before `measure`, as are the next two."""
        return self._row.time_s

    @property
    def kernel_time_s(self) -> float | None:
        return self._row.kernel_time_s

    @property
    def peak_memory_bytes(self) -> int | None:
        return self._row.peak_memory_bytes

    def on(self, gpu: str) -> "Analysis":
        """The prediction for another card of the catalogue."""
        return _predicted(self._model, sources.predicted(catalogue.key_for(gpu)), self._row.setup)

    def with_changes(self, *changes: str) -> "Analysis":
        """The prediction with further changes, such as "compile"."""
        return _predicted(self._model, self._source, self._row.setup.with_changes(changes))

    def advise(self) -> "Analysis":
        """This step with its table and chart "advice": each change that applies, the best first."""
        row = replace(self._row)
        row.advice = advice.advise(self._model.follow_changed, row)
        return Analysis(self._model, self._source, row)

    def measure(self, device: str | None = None, *, profile: bool = True) -> "Analysis":
        """Time a copy of the module in this process, beside the prediction for that device.

        `device` is "cuda:N" or "cpu". The default is the first GPU, or else the CPU. The profile
        gives each layer's time, but once it has run, this process launches kernels more slowly.
        """
        here = self._on_device(device)
        here._time(here._row, profile)
        if (measured := here._row.measurement) and not measured.ok:
            raise PerfcoreError(f"the step was not timed: {measured.reason}")
        return here

    def try_changes(self, *changes: str, device: str | None = None) -> "Analysis":
        """Time the step without and with each change, and compare the outputs.

        The table "advice" has the outcomes. "compile,channels_last" tries two together.
        """
        if not changes:
            raise InputError('name a change to try, such as "compile"')
        here = self._on_device(device)
        row = here._row
        for words_of_one in changes:
            after = here.with_changes(words_of_one)._row
            if not (added := [c for c in after.setup.changes if c not in row.setup.changes]):
                raise InputError(f"the step already has {words_of_one}")
            row.advice.append(Advice(tuple(added), row, after))
        for each in (row, *(each.after for each in row.advice)):
            here._time(each, profile=False)
        return here

    def _on_device(self, device: str | None) -> "Analysis":
        if not self._model.has_data:
            raise InputError("tensors on the meta device have no data, so they cannot be measured")
        source = sources.live(local.find(device))
        if source.card().ceilings is None:
            jobs.measure_ceilings(source, quiet=True)
        return _predicted(self._model, source, self._row.setup)

    def _time(self, row: ModelRow, profile: bool) -> None:
        if refusal := model_runs.refusal(row):
            raise InputError(f"the step cannot be measured: {refusal[1]}")
        model, device = self._model.built(row.params, row.setup), row.card.device
        with device_lock(device.uuid):
            row.measurement, row.profile = measure_here(model, row.setup, device, profile)

    @property
    def summary(self) -> str:
        row = self._row
        step = "A training step" if row.setup.train else "Inference"
        changes = f" with {', '.join(row.setup.changes)}" * bool(row.setup.changes)
        lines = [
            f"{step} of {self._model.name}{changes} is predicted to take "
            f"{units.duration(row.predicted_s)} and {units.size(row.predicted_memory_bytes)}."
        ]
        if row.time_s:
            memory = f" and {units.size(row.peak_memory_bytes)}" * bool(row.peak_memory_bytes)
            lines[0] += f" It took {units.duration(row.time_s)}{memory}."
        lines.append(words(takeaways.partial(row), takeaways.of_fit(row), takeaways.limit(row)))
        lines += [words(takeaways.of_change(a), takeaways.of_trial(a)) for a in row.advice]
        return "\n".join(
            filter(None, lines if row.advice else [*lines, words(*takeaways.of_layers(row))])
        )

    def to_dict(self) -> dict[str, Any]:
        return dict(json.loads(export.to_json([self._row.to_json()], self._provenance())))

    def _tables(self) -> Mapping[str, Callable[[], Records]]:
        row = self._row
        tables: dict[str, Callable[[], Records]] = {
            "layers": lambda: [asdict(part) for part in row.layers],
            "operators": lambda: [asdict(part) for part in row.operators],
            "memory": lambda: row.memory,
            "unpriced": lambda: [each._asdict() for each in row.unpriced],
            "step": lambda: [row.params | row.record()],
        }
        return (
            {"advice": lambda: [a.record() for a in row.advice], **tables} if row.advice else tables
        )

    def _charts(self) -> Mapping[str, Callable[[], Chart]]:
        builders: dict[str, Callable[[ModelRow], Chart]] = {
            **({"advice": charts.advice_chart} if self._row.advice else {}),
            "layers": charts.layer_chart,
            "operators": charts.operator_chart,
            "roofline": charts.roofline_chart,
            "memory": charts.memory_chart,
        }
        return {
            name: partial(build, self._row)
            for name, build in builders.items()
            if self._row.operations
        }

    def _origin(self) -> str:
        verb = "Measured on" if self._row.time_s else "Predicted for"
        return f"{verb} {self._source.device.name}"

    def _provenance(self) -> Provenance:
        settings = {"module": self._model.name, **self._row.params, **asdict(self._row.setup)}
        about = self._source.provenance("module", settings)
        return about | {"source": "live" if self._row.time_s else "predicted"}

    def _preview(self) -> Records:
        groups = [] if self._row.advice else layer_groups(self._row.layers, "predicted_s")
        return [
            {"layers": label(part), "predicted_s": part.predicted_s, "measured_s": part.time_s}
            | {"flops": part.flops, "moved_bytes": part.traffic_bytes}
            | {"activation_bytes": part.activation_bytes}
            for part in groups
        ]


def _predicted(model: _LiveModel, source: sources.Source, setup: Setup) -> Analysis:
    row = advice.predict_step(model.follow, model.params, setup, source.card())
    return Analysis(model, source, row)


def analyse(
    module: torch.nn.Module,
    inputs: Any,
    /,
    *,
    train: bool = False,
    changes: str | Sequence[str] = (),
    gpu: str | None = None,
    dtype: str | torch.dtype | None = None,
    optimizer: str = "fused_adamw",
    loss: Loss | None = None,
    batch_dim: int | None = 0,
) -> Analysis:
    """Predict one step of a module. It needs no GPU, and leaves the module and inputs untouched.

    `inputs` are a tensor, a tuple of arguments or a dict of keywords, on any device, "meta" too.
    Inference runs `dtype` weights without gradients. With `train`, it is fp32 weights under `dtype`
    autocast, backward and the `optimizer`. The loss is `loss(output)`, else the output's own
    `loss`, else the mean square of its first tensor. `gpu` names a card of the catalogue: by
    default this machine's, or else an H100. `batch_dim` is where the inputs have their batch.
    `dtype` is bf16 by default, or fp16 on a card without it.
    """
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"analyse takes a torch.nn.Module, got {type(module).__name__}")
    source = sources.to_predict(gpu and catalogue.key_for(gpu))
    dtype = dtype or ("fp16" if source.device.lacks("bf16") else "bf16")
    names = (changes,) if isinstance(changes, str) else (*changes,)
    setup = Setup(train, dtype_named(str(dtype)), optimizer, (*filter(None, names),))
    model = as_model((module, inputs, loss or usual_loss))
    return _predicted(_LiveModel(model, batch_dim), source, setup)
