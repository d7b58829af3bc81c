"""The child process that reads a variant's code. It sees no GPU, and times nothing."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from perfcore.analysis.code.listing import Code, Grids, Kernel
from perfcore.errors import failure_text
from perfcore.experiments import registry, timed_code
from perfcore.experiments.registry import PluginName
from perfcore.experiments.spec import Case
from perfcore.experiments.timed_code import Excerpt
from perfcore.hardware import host
from perfcore.hardware.device import Device
from perfcore.measure.code import launches, scripts
from perfcore.measure.code.source import Sources, lines_of
from perfcore.measure.code.specialise import NoScriptError
from perfcore.modules.autocast import without_a_gpu
from perfcore.modules.cuda_paths import cuda_paths
from perfcore.modules.meta_device import Untraceable, standing_in_for
from perfcore.modules.recorder import ON_DATA, Recorder
from perfcore.modules.tensors import held_bytes, tensors_in
from perfcore.plugins import counter, loading
from perfcore.plugins.faults import described
from perfcore.processes.child import Report
from perfcore.results.types import SMS_PARAM
from perfcore.workloads import factory
from perfcore.workloads.base import Call

_MOST_OPERATORS = 50_000
_GUESSED = (
    "The call reads values from its tensors, which have none here, so it may take another path."
)
_ON_RANKS = "its ranks are processes that torchrun starts"

os.nice(10)  # pages and timings come first
torch.set_num_threads(host.timing_threads(torch.get_num_threads()))  # generated C++ states them


class _Unpinned(torch.overrides.TorchFunctionMode):
    """Nothing is pinned, and a host buffer is left untouched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.pin_memory:
            return args[0]
        kwargs = dict(kwargs or {})
        is_buffer = kwargs.pop("pin_memory", None) is not None and func is torch.zeros
        return (torch.empty if is_buffer else func)(*args, **kwargs)


class _Reading:
    def __init__(self, name: str, case: Case) -> None:
        self.code, self._name, self._case = Code(), name, case
        self._plugin = name.plugin.snapshot if isinstance(name, PluginName) else None
        modules = self._plugin.modules.values() if self._plugin else ()
        self._sources = Sources({str(module.path) for module in modules})
        self._kernels: Counter[Kernel] = Counter()
        self._operators: Counter[str] = Counter()
        self._compiles = False
        self._named: Excerpt | None = None  # where the variant is one of torch's own functions
        self._write_script: Callable[[], str] | None = None

    @contextmanager
    def _following(self, device: Device) -> Iterator[Recorder]:
        """Launches and operators count once the recorder has a phase."""

        def on_gap(reason: str) -> None:
            if recorder.phase and reason == ON_DATA and _GUESSED not in self.code.notes:
                self.code.notes.append(_GUESSED)

        def on_source(source: Any) -> None:
            if recorder.phase:
                self._sources.add_kernel(source)

        def on_launch(kernel: Kernel) -> None:
            if recorder.phase:
                self._kernels[kernel] += not recorder._is_compiled()

        recorder = Recorder(device, on_gap, _MOST_OPERATORS)
        try:
            with (
                recorder.following(by_default=bool(self._plugin) or not device.is_gpu),
                launches.catching(device, on_source, on_launch) if device.is_gpu else nullcontext(),
                patch.object(torch.cuda, "mem_get_info", lambda: (2**63, 2**63)),
                _Unpinned(),
            ):
                yield recorder
        finally:
            self._compiles |= any(each.compiled for each in recorder.operations)
            self._operators.update(e.call.name for e in recorder.operations if not e.compiled)

    def _users_call(self) -> Call:
        assert self._plugin
        params, variant, device = self._case
        with (
            cuda_paths(device),
            standing_in_for(device, by_default=False),
            patch.object(torch.cuda, "is_available", lambda: device.is_gpu),
        ):
            declared = loading.activate(self._plugin).experiments[self._name]
        note = declared.variants[variant]
        self._sources.add_function(note.function)
        path, line = note.line
        self._named = Excerpt(Path(path).name, line, lines_of(path, line, line))
        inputs = counter._Point(self._plugin, declared, params, device).inputs()
        about = self._name, self._case, self._plugin, declared, held_bytes(tensors_in(inputs))
        self._write_script = partial(scripts.of_plugin, *about)
        keywords = declared.keywords(
            note.function, params, torch.device(device.address), all_kinds=False
        )
        return partial(note.function, *inputs, **keywords)

    def _built_in_call(self) -> Call:
        with (
            self._following(self._case.device),
            self._sources.watching(shown=False),
            patch.object(torch.Tensor, "isfinite", lambda _: np.True_),  # weights are checked
        ):
            workload = factory.build(self._name, self._case)
            inputs = workload.inputs()
            about = self._name, self._case, workload, held_bytes(inputs), self._sources.ran
            self._write_script = partial(scripts.of_workload, *about)
            call = workload.bind(inputs)
        if isinstance(call, partial):
            bind = workload.bind.__code__
            given = ", ".join(["*inputs", *(f"{k}={v!r}" for k, v in call.keywords.items())])
            file = str(Path(bind.co_filename).relative_to(timed_code.PACKAGE))
            name = torch.overrides.resolve_name(call.func)
            self._named = Excerpt(file, bind.co_firstlineno, f"{name}({given})")
        return call

    def _follow_generated(self, run: Callable[[], Any]) -> Any:
        with self._following(self._case.device) as recorder:
            recorder.phase = "forward"
            with patch.object(recorder, "_is_compiled", lambda: False):
                return run()

    def _generate(self, call: Call, grids: Grids) -> None:
        from perfcore.measure.code import inductor  # slow to import

        device = self._case.device
        with launches.catching(device, addresses=False):
            text = inductor.generate(
                call, device, grids, lambda k: self._kernels.update([k]), self._follow_generated
            )
        self.code.generated = text or None

    @contextmanager
    def _noting(self, outcome: str) -> Iterator[None]:
        try:
            yield
        except (Exception, Untraceable, SystemExit) as error:
            cause = described(self._plugin, error) if self._plugin else failure_text(error)
            self.code.notes.append(
                f"{outcome}: {str(error) if isinstance(error, Untraceable) else cause}."
            )

    def read(self, report: Report, grids: Grids, crash: str | None) -> Code:
        code, is_followed = self.code, False
        with self._noting("The call could not be followed to its end on tensors without data"):
            call = self._users_call() if self._plugin else self._built_in_call()
            if crash:
                raise Untraceable(crash)
            with self._following(self._case.device) as recorder, self._sources.watching(shown=True):
                recorder.phase = "forward"
                call()
            is_followed = True
        if self._compiles:
            report("running torch.compile")
            with self._noting("What torch.compile generates cannot be shown without running it"):
                self._generate(call, grids)
        code.excerpts = self._sources.excerpts() or [*filter(None, [self._named])]
        code.operators = dict(self._operators)
        code.kernels = [replace(kernel, launches=n) for kernel, n in self._kernels.items() if n]
        try:
            if not self._write_script:
                raise NoScriptError("its inputs could not be built")
            if not (is_followed or self._plugin):
                raise NoScriptError("the path that the call takes is not known")
            code.script = self._write_script()
        except NoScriptError as error:
            code.why_no_script = str(error)
        return code


@without_a_gpu()
def read(report: Report, name: str, case: Case, grids: Grids, crash: str | None) -> Code:
    """After a `crash` of an earlier try, the call is not made."""
    experiment = registry.find(name)
    if experiment.distributed:
        excerpt = timed_code.excerpt(experiment.code[0], "_prepare")
        note = "NCCL's kernels come compiled, and NCCL chooses among them as it runs."
        return Code([excerpt], why_no_script=_ON_RANKS, notes=[note] * case.device.is_gpu)
    on_all_sms = {key: value for key, value in case.params.items() if key != SMS_PARAM}
    if reason := experiment.cannot_run(case._replace(params=on_all_sms)):
        return Code(why_no_script=reason, notes=[f"No code runs for it here: {reason}."])
    if case.device.is_gpu:
        launches.compile_for(case.device)
    with warnings.catch_warnings(action="ignore"), counter._little_memory(2**33):
        return _Reading(experiment.name, case).read(report, grids, crash)
