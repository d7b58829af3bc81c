"""One card as the calibrated model sees it: a few named physical constants."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from perfcore.costmodel.timing.fitted import TRAITS
from perfcore.costmodel.timing.traits import Traits

DTYPES = ("fp32", "tf32", "fp16", "bf16", "fp8")
TMA_GENERATIONS = (9, 10)  # of compute capability: where cuBLAS has its flexible kernels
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
_ROTATED_SETS = 256  # the most that the timer rotates through
_MMA_SHARE = 0.9  # of the matmul rate: the most that an attention kernel before Hopper reaches


@dataclass(frozen=True, eq=False)
class Card:
    sm_count: int
    l2_bytes: int
    has_tma: bool
    constants: Mapping[str, float]
    # By family, the ratio that nine measurements in ten stay within, above or below.
    spreads: Mapping[str, float] = field(default_factory=lambda: TRAITS.spreads)
    traits: Traits = field(default_factory=lambda: TRAITS, repr=False)

    def cycles_s(self, cycles: float) -> float:
        return cycles / self.constants["clock_hz"]

    def missed(self, traffic_bytes: float) -> float:
        """The share of its inputs that a timed kernel finds in DRAM. Tiny ones stay in L2."""
        beyond = _ROTATED_SETS * traffic_bytes / self.l2_bytes - self.traits.first_miss_share
        return min(max(beyond / self.traits.miss_span_share, 0.0), 1.0)

    def start_s(self, traffic_bytes: float) -> float:
        known = self.constants
        return known["launch_s"] + self.missed(traffic_bytes) * known["dram_latency_s"]

    def dram_s(self, read_bytes: float, written_bytes: float) -> float:
        """Reads alone go faster than a copy, which has to turn the bus around."""
        copied_bytes = min(2 * written_bytes, read_bytes + written_bytes)
        return (
            copied_bytes / self.constants["dram_bytes_per_s"]
            + (read_bytes + written_bytes - copied_bytes) / self.constants["dram_read_bytes_per_s"]
        )


def rescaled(
    card: Card,
    like: Card,
    *,
    bandwidth_ratio: float,
    clock_ratio: float,
    rates_flops_per_s: Mapping[str, float],
) -> Card:
    """`card`'s constants carried over to another card, of `like`'s SMs, L2 and generation.

    What is counted in cycles stays, so it follows the clock and the number of SMs.
    """
    known = {k: v for k, v in card.constants.items() if not k.endswith("_flops_per_s")}
    known |= {f"{dtype}_flops_per_s": rate for dtype, rate in rates_flops_per_s.items()}
    sm_ratio = clock_ratio * like.sm_count / card.sm_count
    known["clock_hz"] *= clock_ratio
    known["dram_bytes_per_s"] *= bandwidth_ratio
    known["dram_read_bytes_per_s"] *= bandwidth_ratio
    known["l2_bytes_per_s"] = max(known["l2_bytes_per_s"] * sm_ratio, known["dram_bytes_per_s"])
    if card.has_tma and not like.has_tma:
        # Every backend then has only the older matrix instruction, which flash uses anyway.
        rate_ratio = known["fp16_flops_per_s"] / card.constants["fp16_flops_per_s"]
        for direction in ("forward", "backward"):
            share = min(known[f"flash_{direction}_share"] * sm_ratio / rate_ratio, _MMA_SHARE)
            known |= {f"{backend}_{direction}_share": share for backend in BACKENDS}
    return replace(like, constants=known)
