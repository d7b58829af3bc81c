"""A model's step on a card: predicted by layer and by operator, beside what was measured."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from perfcore.costmodel.card import Card
from perfcore.costmodel.roofline import roofline_s
from perfcore.costmodel.steps.operations import Recording, Unpriced, live_bytes, total_bytes
from perfcore.costmodel.steps.timing import StepTime, Timed, step_time, timed
from perfcore.findings import Finding
from perfcore.modules.names import operator_name, profiled_name
from perfcore.modules.setup import CHANGES, Setup
from perfcore.results.types import Measurement, Params, Profile

Follow = Callable[[Params, Setup], Recording]


@dataclass
class Part:
    """A layer with all the layers inside it, or all the calls of one operator."""

    name: str  # a layer's path in the module tree, which is empty for the model itself
    type: str = ""  # a layer's class, or an operator's family
    parameters: int | None = None
    calls: int = 0
    flops: float = 0.0
    traffic_bytes: float = 0.0
    roofline_s: float | None = None
    predicted_s: float = 0.0  # of its kernels
    predicted_backward_s: float = 0.0  # the part of that in the backward pass
    activation_bytes: int = 0  # that it has allocated, and that are alive at the step's peak
    time_s: float | None = None  # of its kernels, in the profile


@dataclass
class ModelRow:
    """One step of a model, at one set of its function's arguments."""

    params: Params
    setup: Setup
    card: Card
    recording: Recording
    largest_batch: int | None = None  # 0 if none fits; None without an argument named batch
    advice: list["Advice"] = field(default_factory=list)  # the largest gain first
    measurement: Measurement | None = None
    profile: Profile | None = None

    @cached_property
    def operations(self) -> list[Timed]:
        return timed(self.recording.operations, self.card)

    @cached_property
    def predicted(self) -> StepTime:
        return step_time(self.operations, graphed=self.recording.graphed)

    @property
    def predicted_s(self) -> float:
        return self.predicted.time_s

    @property
    def parameters(self) -> int:
        return self.recording.layers[""].parameters

    @property
    def flops(self) -> float:
        """Of products, convolutions and attention, as MFU counts them. Without any, of the rest."""
        works = [each.work for each in self.recording.operations if each.work]
        products = [work for work in works if work.on_tensor_cores]
        return sum(work.flops for work in products or works if not work.only_moves)

    @cached_property
    def _total_bytes(self) -> list[int]:
        return total_bytes(self.recording)

    @property
    def predicted_memory_bytes(self) -> int:
        """The whole peak, weights included."""
        return max(self._total_bytes, default=0)

    @property
    def fits(self) -> bool:
        return self.predicted_memory_bytes <= self.card.device.capacity_bytes

    @cached_property
    def unpriced(self) -> list[Unpriced]:
        """What the totals leave out."""
        lacking = f"{self.card.device.name} has no known rate for its data type"
        calls = Counter(
            (each.operation.name, lacking if each.operation.work else "there is no formula for it")
            for each in self.operations
            if each.gpu is None
        )
        return [*self.recording.unpriced, *(Unpriced(*key, calls=n) for key, n in calls.items())]

    @property
    def partial(self) -> bool:
        return bool(self.unpriced)

    @property
    def priced_share(self) -> float:
        """Of the predicted kernel time, that which a model of the operator's own kind gives."""
        own = [t for t in self.operations if t.operation.work and t.operation.work.modelled]
        return sum(each.kernel_time_s for each in own) / (self.predicted.kernel_time_s or 1.0)

    @property
    def status(self) -> str:
        return self.measurement.status if self.measurement else "ok"

    @property
    def time_s(self) -> float | None:
        return self.measurement.time_s if self.measurement else None

    @property
    def peak_memory_bytes(self) -> int | None:
        """Measured, weights included."""
        if self.measurement is None or self.measurement.peak_memory_bytes is None:
            return None
        return self.measurement.peak_memory_bytes + int(self.measurement.details["held_bytes"])

    @property
    def _profiled(self) -> list[dict[str, Any]]:
        return (self.profile and self.profile.key_averages) or []

    @property
    def kernel_time_s(self) -> float | None:
        return sum(each["time_s"] for each in self._profiled) or None

    def _parts(self, names_of: Callable[[str, str], Iterable[str]]) -> dict[str, Part]:
        """`names_of(layer, operator)` names the parts that an operation counts in."""
        parts: dict[str, Part] = {}
        sheet, kept_bytes = self.card.sheet, self._activations_at_peak()
        for index, each in enumerate(self.operations):
            operation, work, bound_s = each.operation, each.operation.work, 0.0
            flops = work.flops if work and not work.only_moves else 0.0
            if work and sheet and each.kernels:
                unit = max(each.kernels, key=lambda kernel: kernel.flops).unit
                peak = sheet.peak_flops_per_s.get(unit, float("inf"))
                bound_s = roofline_s(flops, work.traffic_bytes, peak, sheet.bandwidth_bytes_per_s)
            for name in names_of(operation.layer, operation.name):
                if (part := parts.get(name)) is None:
                    part = parts[name] = Part(name, work.family if work else "unpriced")
                part.calls += 1
                part.flops += flops
                part.traffic_bytes += work.traffic_bytes if work else 0
                part.roofline_s = (part.roofline_s or 0.0) + bound_s if sheet else None
                part.predicted_s += each.kernel_time_s
                part.predicted_backward_s += each.kernel_time_s * (operation.phase == "backward")
                part.activation_bytes += kept_bytes[index]
        predicted = {
            operator_name(name) for name in {each.name for each in self.recording.operations}
        }
        for found in self._profiled:
            for name in names_of(found["layer"], profiled_name(found["callers"], predicted)):
                part = parts.setdefault(name, Part(name))
                part.time_s = (part.time_s or 0.0) + found["time_s"]
        return parts

    def _activations_at_peak(self) -> dict[int, int]:
        """By the operation that allocated them."""
        peak = self._total_bytes.index(self.predicted_memory_bytes) if self.operations else 0
        kept_bytes: dict[int, int] = defaultdict(int)
        for size_bytes, first, last, kind in self.recording.allocations.values():
            kept_bytes[first] += size_bytes * (kind == "activations" and first <= peak <= last)
        return kept_bytes

    @property
    def layers(self) -> list[Part]:
        """The module tree, parents first. The model itself also holds the loss and optimizer."""

        def enclosing(layer: str, _: str) -> list[str]:
            steps = layer.split(".") if layer else []
            return [".".join(steps[:depth]) for depth in range(len(steps) + 1)]

        parts = self._parts(enclosing)
        for name, layer in self.recording.layers.items():
            if name in parts:
                parts[name].type, parts[name].parameters = layer
        return [parts[name] for name in self.recording.layers if name in parts]

    @property
    def operators(self) -> list[Part]:
        """The slowest first."""
        parts = self._parts(lambda _, name: [operator_name(name)]).values()
        return sorted(parts, key=lambda part: -(part.time_s or part.predicted_s))

    @property
    def memory(self) -> list[dict[str, Any]]:
        """For each operation: when it ends on the GPU, where it is, and the bytes of each kind."""
        live, at_s, points = live_bytes(self.recording), 0.0, []
        for index, each in enumerate(self.operations):
            at_s += each.kernel_time_s
            where = {"at_s": at_s, "phase": each.operation.phase, "layer": each.operation.layer}
            points.append(where | {f"{kind}_bytes": live[kind][index] for kind in live})
        return points

    @property
    def findings(self) -> list[Finding]:
        """What is predicted to limit the step, and whether it fits."""
        predicted, slowest = (
            self.predicted,
            max(self.operators, key=lambda p: p.predicted_s, default=None),
        )
        found = []
        if predicted.limit == "host":
            said = "Python takes {host_s} to launch kernels that run for {kernel_time_s}."
            found.append(
                Finding("The step", "host", origin="predicted").with_detail(
                    said, **predicted._asdict()
                )
            )
        elif slowest and predicted.kernel_time_s:
            said = "The kernels set the pace, and {operator} takes {share} of their time."
            share = slowest.predicted_s / predicted.kernel_time_s
            found.append(
                Finding("The step", "gpu", origin="predicted").with_detail(
                    said, operator=slowest.name, share=share
                )
            )
        if not self.fits:
            sizes = {
                "peak_bytes": self.predicted_memory_bytes,
                "room_bytes": self.card.device.capacity_bytes,
            }
            said = "It needs {peak_bytes}, and {room_bytes} can be used."
            found.append(
                Finding("The step", "capacity", origin="predicted").with_detail(said, **sizes)
            )
        return found

    def record(self) -> dict[str, Any]:
        """The figures that fit one line of a table."""
        predicted, measured = self.predicted, self.measurement
        return {
            "mode": "training" if self.setup.train else "inference",
            "changes": list(self.setup.changes),
            "source": "live" if measured and measured.ok else "predicted",
            "status": self.status,
            "reason": measured and measured.reason,
            "parameters": self.parameters,
            "flops": round(self.flops),
            "predicted_s": predicted.time_s,
            "predicted_low_s": predicted.low_s,
            "predicted_high_s": predicted.high_s,
            "predicted_basis": predicted.basis,
            "predicted_kernel_time_s": predicted.kernel_time_s,
            "predicted_host_s": predicted.host_s,
            "limit": predicted.limit,
            "predicted_memory_bytes": self.predicted_memory_bytes,
            "fits": self.fits,
            "largest_batch": self.largest_batch,
            "partial": self.partial,
            "priced_share": self.priced_share,
            "time_s": self.time_s,
            "time_low_s": measured and measured.time_low_s,
            "time_high_s": measured and measured.time_high_s,
            "kernel_time_s": self.kernel_time_s,
            "peak_memory_bytes": self.peak_memory_bytes,
            "check_error": measured and measured.check_error,
            "contended": measured and measured.contended,
            "profile_failure": self.profile and self.profile.reason,
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "params": self.params,
            **self.record(),
            "layers": [asdict(part) for part in self.layers],
            "operators": [asdict(part) for part in self.operators],
            "unpriced": [each._asdict() for each in self.unpriced],
            "advice": [each.record() for each in self.advice],
        }


@dataclass
class Advice:
    """One change, or several together, and the step after it. It may be a loss."""

    changes: tuple[str, ...]
    before: ModelRow = field(repr=False)
    after: ModelRow = field(repr=False)

    @property
    def change(self) -> str:
        return ",".join(self.changes)

    @property
    def _work_ratio(self) -> int:
        return 2 if "larger_batch" in self.changes else 1

    @property
    def predicted_s(self) -> float:
        """For the same work: with a larger batch, for as many samples as before."""
        return self.after.predicted_s / self._work_ratio

    @property
    def time_s(self) -> float | None:
        return self.after.time_s and self.after.time_s / self._work_ratio

    @property
    def predicted_speedup(self) -> float:
        return self.before.predicted_s / self.predicted_s

    @property
    def speedup(self) -> float | None:
        return self.before.time_s / self.time_s if self.before.time_s and self.time_s else None

    @property
    def verdict(self) -> str:
        """What is predicted: faster, no gain, slower, saves memory, or does not fit."""
        memory_ratio = self.after.predicted_memory_bytes / (self.before.predicted_memory_bytes or 1)
        if self.change == "checkpointing" and memory_ratio < 0.95:
            return "saves memory"
        if self.before.fits and not self.after.fits:
            return "does not fit"
        ratio = self.predicted_speedup
        return "faster" if ratio > 1.05 else "slower" if ratio < 1 / 1.05 else "no gain"

    @property
    def finding(self) -> Finding:
        first, *others = (CHANGES[name] for name in self.changes)
        said = ", and ".join([first, *(text[0].lower() + text[1:] for text in others)])
        finding = Finding(self.change, self.verdict)
        return finding.with_change(said, self.before.predicted_s, self.predicted_s)

    def record(self) -> dict[str, Any]:
        after = self.after.record()
        shared = ("predicted_memory_bytes", "peak_memory_bytes", "check_error", "status", "reason")
        return {
            "change": self.change,
            "verdict": self.verdict,
            "text": self.finding.text,
            "predicted_s": self.predicted_s,
            "predicted_speedup": self.predicted_speedup,
            "time_s": self.time_s,
            "speedup": self.speedup,
            **{name: after[name] for name in shared},
        }
