"""A card: what it is, and what it was measured to do. Every prediction is made on one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

from perfcore.costmodel.fits import HOPPER, Fit, named
from perfcore.dtypes import DTYPES
from perfcore.hardware.catalogue import Datasheet
from perfcore.hardware.device import Device

BACKENDS = ("flash", "cudnn", "triton")

# What calibration fits. A card lacks the rates of the dtypes that it lacks.
MEANINGS = {
    "launch_s": "A kernel's launch inside a CUDA graph",
    "eager_launch_s": "An operator's launch from Python",
    "dram_latency_s": "The wait for a kernel's first bytes from DRAM",
    "dram_bytes_per_s": "DRAM bandwidth, reading and writing",
    "dram_read_bytes_per_s": "DRAM bandwidth, reading only",
    "l2_bytes_per_s": "Bandwidth on tensors that are still in L2",
    "clock_hz": "The SM clock, as instruction-bound kernels show it",
    **{f"{dtype}_flops_per_s": f"The best {dtype} matmul rate, in bursts" for dtype in DTYPES},
    "sustained_share": "The share of that rate that holds under sustained load",
    "tile_load_bytes_per_cycle": "What one SM loads into a matmul tile",
    "tile_store_bytes_per_cycle": "What one SM stores from a finished tile",
    "load4_bytes_per_cycle": "Its loads where rows are aligned to only 4 or 8 bytes",
    "load2_bytes_per_cycle": "Its loads where rows are aligned to only 2 bytes",
    **{
        f"{backend}_{direction}_share": f"The share of the matmul rate in {backend} attention's "
        f"{direction} products"
        for backend in BACKENDS
        for direction in ("forward", "backward")
    },
}
# What a prediction can rest on, the firmest first. Each completes "It rests on ...".
BASES = {
    "measured": "timings of this very card",
    "recorded": "our timings of this model of card",
    "public": "public timings of this model of card",
    "sibling": "timings of a sibling card",
    "datasheet": "the datasheet alone",
}
_TMA_GENERATIONS = (9, 10)  # of compute capability: where cuBLAS has its flexible kernels
_MOST_OVER_RATE = 1.1  # an unthrottled SM's rate over the card's, where no datasheet gives a peak
_ROTATED_SETS = 256  # the most that the timer rotates through
# Round figures that stand in for what has not been measured.
_ASSUMED_LAUNCH_S, _ASSUMED_EAGER_LAUNCH_S = 2e-6, 8e-6
_ASSUMED_CLOCK_HZ = 1.7e9
_ASSUMED_L2_RATIO = 2  # to DRAM's bandwidth


@dataclass(frozen=True)
class Ceilings:
    """The best rates that a device reaches, and the least that a launch costs."""

    bandwidth_bytes_per_s: float
    peak_flops_per_s: Mapping[str, float]
    launch_s: float = _ASSUMED_LAUNCH_S  # per kernel inside a CUDA graph; per operator on a CPU
    eager_launch_s: float = _ASSUMED_EAGER_LAUNCH_S  # per operator called from Python
    origin: str = "datasheet"  # or measured or recorded; on fewer SMs, predicted

    @staticmethod
    def stated(sheet: Datasheet) -> "Ceilings":
        return Ceilings(sheet.bandwidth_bytes_per_s, sheet.peak_flops_per_s)


@dataclass(frozen=True, eq=False)
class Card:
    """`Source.card()` resolves one. A CPU, or an unknown GPU, has ceilings but no constants."""

    device: Device
    sheet: Datasheet | None = None
    ceilings: Ceilings | None = None  # None only for an unknown device that is not yet measured
    l2_bytes: int = 1
    constants: Mapping[str, float] = field(default_factory=dict)  # as `MEANINGS` lists them
    # By family, the ratio that nine measurements in ten stay within, above or below.
    spreads: Mapping[str, float] = field(default_factory=dict)
    fit: Fit = field(default_factory=lambda: named(HOPPER), repr=False)  # that the constants suit
    kind: str = "ceilings"  # or calibrated, shipped, file or uncalibrated
    label: str = "ceilings alone"  # completes "Predictions use ..."
    notes: tuple[str, ...] = ()  # sentences on what weakens its predictions
    basis: str = "datasheet"  # a key of `BASES`
    bases: Mapping[str, str] = field(default_factory=dict)  # of the families that have another
    # Whether a GEMM's input and result stay in L2, as inside a model. Our timer evicts them.
    warm_activations: bool = False
    sm_share: float = 1.0  # of the SMs that the power limit is for; `with_sms` lowers it

    @property
    def modelled(self) -> bool:
        """Whether each kernel is priced by its own model, and not by the ceilings alone."""
        return bool(self.constants)

    @cached_property
    def at_ceilings(self) -> "Card":
        """The same card, on which every kernel runs at the ceilings."""
        basis = self.ceilings.origin if self.ceilings else "datasheet"
        basis = basis if basis in BASES else self.basis
        return Card(self.device, self.sheet, self.ceilings, self.l2_bytes, basis=basis)

    @cached_property
    def cold(self) -> "Card":
        return replace(self, warm_activations=False)

    @cached_property
    def sm_count(self) -> int:
        return self.device.sm_count

    @cached_property
    def has_tma(self) -> bool:
        return self.device.capability[0] in _TMA_GENERATIONS

    @cached_property
    def flops_per_s(self) -> Mapping[str, float]:
        """The matmul rate that predictions use, for each dtype that can be predicted."""
        if not self.modelled:
            return self.ceilings.peak_flops_per_s if self.ceilings else {}
        names = {dtype: f"{dtype}_flops_per_s" for dtype in DTYPES}
        return {dtype: self.constants[n] for dtype, n in names.items() if n in self.constants}

    @cached_property
    def peak_flops_per_s(self) -> Mapping[str, float]:
        """What the SMs could do with no power limit."""
        stated = self.sheet.peak_flops_per_s if self.sheet else {}
        return {
            dtype: max(stated.get(dtype, _MOST_OVER_RATE * rate), rate)
            for dtype, rate in self.flops_per_s.items()
        }

    def basis_of(self, family: str) -> str:
        return self.bases.get(family, self.basis)

    @property
    def launch_s(self) -> float:
        return self.ceilings.launch_s if self.ceilings else _ASSUMED_LAUNCH_S

    @property
    def eager_launch_s(self) -> float:
        return self.ceilings.eager_launch_s if self.ceilings else _ASSUMED_EAGER_LAUNCH_S

    @property
    def read_bytes_per_s(self) -> float:
        """DRAM's bandwidth, reading only."""
        if self.modelled:
            return self.constants["dram_read_bytes_per_s"]
        assert self.ceilings is not None, "nothing is priced until the ceilings are measured"
        return self.ceilings.bandwidth_bytes_per_s

    @property
    def l2_bytes_per_s(self) -> float:
        return self.constants.get("l2_bytes_per_s", _ASSUMED_L2_RATIO * self.read_bytes_per_s)

    @property
    def clock_hz(self) -> float:
        return self.constants.get("clock_hz", _ASSUMED_CLOCK_HZ)

    def python_s(self, ratio: float = 1.0) -> float:
        """Python's time for each launch, in code that takes `ratio` times a bare operator's.

        Ceilings are a best case, so they allow for the bare operator only.
        """
        return ratio * self.constants["eager_launch_s"] if self.modelled else self.eager_launch_s

    def with_constants(self, changes: Mapping[str, float]) -> "Card":
        return replace(self, constants={**self.constants, **changes})

    def with_sms(self, sm_count: int) -> "Card":
        """The same card with only this many SMs at work, as in a green context."""
        return self if sm_count == self.sm_count else _with_sms(self, sm_count)

    def record(self) -> dict[str, Any]:
        """An export's `calibration`."""
        return {
            "kind": self.kind,
            "label": self.label,
            "basis": self.basis,
            "basis_by_family": dict(self.bases),
            "notes": list(self.notes),
            "constants": dict(self.constants) or None,
        }

    def cycles_s(self, cycles: float) -> float:
        return cycles / self.constants["clock_hz"]

    def missed(self, traffic_bytes: float) -> float:
        """The share of its inputs that a timed kernel finds in DRAM. Tiny ones stay in L2."""
        memory = self.fit.memory["all"]
        beyond = _ROTATED_SETS * traffic_bytes / self.l2_bytes - memory.first_miss_l2s
        return min(max(beyond / memory.miss_span_share, 0.0), 1.0)

    def start_s(self, traffic_bytes: float) -> float:
        constants = self.constants
        return constants["launch_s"] + self.missed(traffic_bytes) * constants["dram_latency_s"]

    def dram_s(self, read_bytes: float, written_bytes: float) -> float:
        """Reads alone go faster than a copy, which has to turn the bus around."""
        copied_bytes = min(2 * written_bytes, read_bytes + written_bytes)
        return (
            copied_bytes / self.constants["dram_bytes_per_s"]
            + (read_bytes + written_bytes - copied_bytes) / self.constants["dram_read_bytes_per_s"]
        )


@lru_cache(maxsize=256)  # timings are cached by the card's identity
def _with_sms(card: Card, sm_count: int) -> Card:
    """Each SM computes and reads L2 as fast as before. They keep the whole L2, DRAM and power
    budget, but can draw no more from DRAM than they can from L2."""
    share, sheet, ceilings = sm_count / card.sm_count, card.sheet, card.ceilings

    def scaled(rates: Mapping[str, float]) -> dict[str, float]:
        return {name: share * rate for name, rate in rates.items()}

    constants = dict(card.constants)
    per_sm = [name for name in constants if name.endswith(("_flops_per_s", "l2_bytes_per_s"))]
    constants |= scaled({name: constants[name] for name in per_sm})
    for name in constants.keys() & {"dram_bytes_per_s", "dram_read_bytes_per_s"}:
        constants[name] = min(constants[name], constants["l2_bytes_per_s"])
    if sheet:
        sheet = replace(sheet, sm_count=sm_count, peak_flops_per_s=scaled(sheet.peak_flops_per_s))
    if ceilings:
        ceilings = replace(
            ceilings,
            bandwidth_bytes_per_s=min(ceilings.bandwidth_bytes_per_s, share * card.l2_bytes_per_s),
            peak_flops_per_s=scaled(ceilings.peak_flops_per_s),
            origin="predicted",
        )
    device = replace(card.device, sm_count=sm_count)
    return replace(
        card, device=device, sheet=sheet, ceilings=ceilings, constants=constants, sm_share=share
    )
