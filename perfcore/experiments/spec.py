"""The shape of an experiment's declaration."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from perfcore import units
from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Cost
from perfcore.costmodel.predict import Prediction
from perfcore.costmodel.terms import Term
from perfcore.dtypes import DTYPE_BYTES, STORAGE_DTYPES, dtype_named
from perfcore.errors import InputError, quoted
from perfcore.experiments.cases import Case as Case
from perfcore.experiments.cases import Result
from perfcore.experiments.readings import Reading
from perfcore.experiments.results import Results
from perfcore.findings import Finding, listed
from perfcore.hardware.device import Device
from perfcore.results.types import Params, Point

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Param:
    """A whole number from `low` to `high`, or one of `choices`. Like its default, it may instead
    be a flag, or text of up to `high` characters."""

    name: str
    label: str
    default: Any
    help: str
    high: int = 0
    low: int = 1
    choices: tuple[str, ...] = ()
    cpu_default: Any = None
    follows: Callable[[Params], Any] | None = None  # a default derived from earlier parameters
    on_device: Callable[[Device], Any] | None = None  # or from the device
    choice_labels: Mapping[str, str] | None = field(default=None, hash=False)

    @property
    def is_flag(self) -> bool:
        return isinstance(self.default, bool)

    @property
    def is_text(self) -> bool:
        return isinstance(self.default, str) and not self.choices

    @property
    def is_number(self) -> bool:
        return not (self.choices or self.is_flag or self.is_text)

    @property
    def in_bytes(self) -> bool:
        return self.name.endswith("bytes")

    def default_for(self, earlier: Params, device: Device) -> Any:
        if self.follows:
            return self.follows(earlier)
        if self.on_device:
            return self.on_device(device)
        if self.name == "dtype" and device.lacks(self.default):
            return "fp16"  # cards before Ampere
        return self.default if device.is_gpu or self.cpu_default is None else self.cpu_default

    def parse(self, value: object) -> Any:
        if self.is_text:
            if len(str(value)) > self.high:
                raise InputError(f"{self.name} is longer than {self.high:,} characters")
            return str(value).strip()
        text = str(value).strip().lower()
        if self.is_flag:
            if text not in _TRUTH:
                raise InputError(f"{self.name} must be true or false, got {quoted(value)}")
            return _TRUTH[text]
        if self.choices:
            choice = text if text in self.choices else dtype_named(text)
            if choice not in self.choices:
                options = ", ".join(self.choices)
                raise InputError(f"{self.name} must be one of {options}, got {quoted(value)}")
            return choice
        number = units.parse_exact(text, in_bytes=self.in_bytes)
        if number is None and units.parse_exact(text, in_bytes=True) is not None:
            raise InputError(f"{self.name} is a count, such as 64 Mi, got bytes: {quoted(value)}")
        if number is None or not self.low <= number <= self.high:
            raise InputError(
                f"{self.name} must be a whole number from {self.low} to {self.high}, "
                f"got {quoted(value)}"
            )
        return number

    def is_left_out(self, value: Any, device: Device) -> bool:
        """Whether a point with this value has no such parameter."""
        return False

    def shown(self, value: object) -> str:
        """As a control shows it, and as `parse` reads it back."""
        whole = isinstance(value, int) and self.is_number
        return units.exact(int(str(value)), in_bytes=self.in_bytes) if whole else str(value)


def with_labels(message: object, params: Iterable[Param]) -> str:
    """A message for a page, which knows a parameter by its label. Quoted input stays as it is."""
    labels = {param.name: param.label for param in params}
    return re.sub(r"(?<!\w)'[^']*'|\w+", lambda word: labels.get(word[0], word[0]), str(message))


DTYPE = Param(
    "dtype", "Data type", "bf16", "Type of the inputs", choices=(*DTYPE_BYTES,), cpu_default="fp32"
)
STORAGE_DTYPE = replace(DTYPE, choices=STORAGE_DTYPES)


def _least_python(case: "Case") -> float:
    return 1.0  # not a lambda, since a plugin's variants are pickled


@dataclass(frozen=True)
class Variant:
    name: str
    help: str
    timing: str = "graph"  # or "eager" or "host"; on a CPU everything is timed by the host clock
    compiles: bool = False  # a library compiles it for each new shape
    setup_s: float = 0.05  # typical cost of a point beyond its timed calls, for time estimates
    default: bool = True
    offered: bool = False  # whether its page offers it, though it is not a default
    on_hopper: bool = False  # whether its page also opens with it there
    # If eager: Python's time for each launch, over the least there is.
    python_ratio: Callable[["Case"], float] = _least_python
    reaches_cap: bool = True  # whether its matmuls draw the power limit under sustained load


Takeaway = Sequence[Finding | None]


def no_terms(case: Case, card: Card) -> Sequence[Term]:
    return ()


@dataclass(frozen=True)
class Experiment:
    """All that commands, pages, recordings and tests know of an experiment."""

    name: str
    summary: str
    params: tuple[Param, ...]
    variants: tuple[Variant, ...]
    cost: Callable[[Case], Cost]
    formula: Callable[[Case], list[str]]  # how the FLOPs and bytes arise, with the numbers in
    workload: str = ""  # "module:name" in perfcore.workloads: what makes a case's torch side
    code: tuple[str, ...] = ()  # timed source files that the workload's imports do not lead to
    unsupported: Callable[[Case], str | None] = lambda case: None
    # A cause, given the limit at the plain ceilings and the time over theirs (None if unknown).
    diagnose: Callable[[Case, str, float | None], Finding | None] = lambda case, limit, gap: None
    validate: Callable[[Params], None] = lambda params: None
    profile: str | None = None  # "launches", "trace" or "layers": what follows the timing
    size_blocks: Mapping[str, int] = field(default_factory=dict)  # what advice may pad sizes to
    # A model of its own, in place of the calibrated one. With `python_terms`, of Python's share.
    terms: Callable[[Case, Card], Sequence[Term]] = no_terms
    python_terms: bool = False
    # The GPU's time without the host's, where its own terms include both.
    kernel_time: Callable[[Result], Prediction | None] | None = None
    sectors_per_request: Callable[[Case], float] | None = (
        None  # of a warp's load, if it counts them
    )
    readings: tuple[Reading, ...] = ()
    advises: bool = True  # not where its variants compute different things
    on_roofline: bool = True  # whether DRAM traffic and arithmetic bound it at all
    metered: bool = False  # NVML's clock, power and energy are kept with a sustained timing
    outlasts_burst: bool = False  # a whole model runs for long enough to meet the power limit
    sm_count: Callable[[Case], int] = lambda case: case.device.sm_count  # that a case runs on
    distributed: bool = False  # ranks run it, each in a process of its own
    # Why this machine cannot measure a case that can still be predicted.
    cannot_run: Callable[[Case], str | None] = lambda case: None

    page: str = ""  # the title of the page that draws it, with a tab for each experiment there
    label: str = ""  # of its tab
    question: str = ""
    needs_gpu: bool = False  # on a CPU, its page shows a card's recording
    # The axes on offer, the usual one first, each with its values on a GPU and on a CPU. Where
    # those are empty, the values are powers of two around the default.
    axes: Mapping[str, tuple[Sequence[int], Sequence[int]]] = field(default_factory=dict)
    axis_setting: str = "sweep"  # the name under which a link chooses the axis
    charts: tuple[str, ...] = ()  # of bars, time, tpot, rate, bandwidth, memory; the main one first
    # What a control offers, where the usual values do not suit. A function takes the earlier
    # settings, and hides the control by offering nothing.
    stops: Mapping[str, Sequence[Any] | Callable[[Params], Sequence[Any]]] = field(
        default_factory=dict
    )
    # A switch on a GPU's page, and the variants that run in place of others while it is off.
    switch: tuple[Param, Mapping[str, str]] | None = None
    note: Callable[[Result], str] | None = None  # under a variant's headline figure
    also: Callable[[Point], Sequence[Point]] = lambda selected: ()  # measured beside the selected
    takeaway: Callable[[Results], Takeaway] = lambda results: [results.ranking()]

    recorded: bool = True  # whether the shipped recordings hold its page's opening points
    # Further settings for them. One may also name `variants`, or ask for a `profile`.
    also_recorded: Callable[[Device], Iterable[Params]] = lambda device: ()

    @property
    def timed_files(self) -> tuple[str, ...]:
        module = self.workload.partition(":")[0]
        return (f"workloads/{module}.py", *self.code) if module else self.code

    def why_unsupported(self, case: Case) -> str | None:
        lacking = case.device.lacks(case.params["dtype"]) if "dtype" in case.params else None
        return lacking or self.unsupported(case)

    def param(self, name: str) -> Param:
        return named(self.params, name, f"{self.name} has no parameter")

    def variant(self, name: str) -> Variant:
        return named(self.variants, name, f"{self.name} has no variant")

    def choose_variants(self, names: Iterable[str] | None = None) -> tuple[str, ...]:
        if names is None:
            return tuple(variant.name for variant in self.variants if variant.default)
        return tuple(dict.fromkeys(self.variant(name).name for name in names))

    def opening_variants(self, device: Device) -> tuple[str, ...]:
        is_hopper = device.capability == (9, 0)
        return tuple(v.name for v in self.variants if v.default or (v.on_hopper and is_hopper))

    def resolve(self, given: Mapping[str, object], device: Device) -> Params:
        """Every parameter, in declared order: the given ones checked, the others defaulted."""
        parsed = {(p := self.param(name)).name: p.parse(value) for name, value in given.items()}
        params: Params = {}
        for param in self.params:
            value = parsed.get(param.name, param.default_for(params, device))
            if not param.is_left_out(value, device):
                params[param.name] = value
        self.validate(params)
        return params

    def point(self, device: Device, /, **given: object) -> Point:
        """The usual variants, at the defaults but for what is given."""
        return Point(self.name, self.resolve(given, device), self.choose_variants())


_Named = TypeVar("_Named", Param, Variant)


def named(items: Iterable[_Named], name: str, complaint: str) -> _Named:
    for item in items:
        if item.name == name.strip().lower():
            return item
    raise InputError(f"{complaint} {quoted(name)}; choose {', '.join(i.name for i in items)}")


def chosen_names(words: Iterable[str], names: Collection[str], complaint: str) -> list[str]:
    """The names that `words` give, separated by spaces or commas; all of them if none."""
    chosen = [part.strip().lower() for word in words for part in word.split(",")]
    if unknown := [name for name in chosen if name not in names]:
        raise InputError(f"{complaint} {quoted(unknown[0])}; choose {', '.join(names)}")
    return list(dict.fromkeys(chosen or names))


def needs_triton(device: Device) -> str | None:
    if not device.is_gpu:
        return "Triton kernels need an NVIDIA GPU"
    if device.capability < (8, 0):
        return f"Triton needs compute capability 8.0, and {device.name} is older"
    return None


def needs_gpu(case: Case) -> str | None:
    return None if case.device.is_gpu else "it needs an NVIDIA GPU"


def needs_fused_backend(case: Case) -> str | None:
    """What PyTorch's flash and cuDNN attention backends, named by the variant, ask for."""
    params, variant, device = case
    if not device.is_gpu:
        return "cuDNN needs an NVIDIA GPU" if variant == "cudnn" else None
    if device.capability < (8, 0):
        return f"this backend needs compute capability 8.0, and {device.name} is older"
    if params["dtype"] == "fp32":
        return "this backend takes fp16 and bf16 only"
    if params["head_dim"] % 8:
        return "this backend needs head_dim to be a multiple of 8"
    if variant == "cudnn" and params.get("seq", params.get("context")) == 1:
        return "the cudnn backend needs at least two tokens"
    return None


def needs_storage_dtype(dtype: str) -> str | None:
    if dtype not in STORAGE_DTYPES:
        others = listed(STORAGE_DTYPES, "or")
        return f"{dtype} is for the matmul experiment only; use {others}"
    return None


def validate_groups(params: Params) -> None:
    if params["heads"] % params["kv_heads"]:
        raise InputError(f"kv_heads ({params['kv_heads']}) must divide heads ({params['heads']})")


def head_divisors(params: Params) -> list[int]:
    """The numbers of KV heads that `validate_groups` accepts."""
    return [count for count in range(1, params["heads"] + 1) if params["heads"] % count == 0]
