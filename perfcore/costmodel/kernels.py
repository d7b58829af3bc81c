"""Work as the cost model takes it: kernels, each with its FLOPs, its bytes and its shape."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from perfcore.kernels.plans import Plan


class Gemm(NamedTuple):
    """A matmul. Without `tile` it is cuBLAS's, whose tile the model has to guess."""

    m: int
    n: int
    k: int
    dtype: str
    layout: str = "nt"
    batch: int = 1
    tile: tuple[int, int] | None = None
    tma: bool = False  # our kernel's TMA path, which pads misaligned operands first
    stored_share: float = 1.0  # of B's bytes, where it is kept narrower and widened on chip
    vllm: bool = False  # vLLM's CUTLASS kernel for a quantised layer
    plan: Plan | None = None  # of our CUDA C++ kernel for Hopper
    untiled: bool = False  # a thread for each result, in blocks of `tile`


class Elementwise(NamedTuple):
    """A kernel that passes over its tensors once."""

    kind: str  # a key of `Fit.elementwise`
    elements: int
    width: int = 0  # of the rows that it reduces, if it does
    reused_bytes: int = 0  # the size of a tensor that the kernel before it has just written
    cold: bool = False  # other kernels sweep L2 between its calls, however small it is
    steps: float = 0  # of its inner loops, in all: a window's taps, or an index's dimensions


class ImplicitGemm(NamedTuple):
    """A convolution or one of its gradients, as the matmul that cuDNN makes of it."""

    kind: str  # a key of `Fit.convolution`
    m: int
    n: int
    k: int  # for each tap
    taps: float
    groups: int
    splits_k: bool  # a weight's gradient has few tiles and a long sum


class FusedAttention(NamedTuple):
    """Fused attention, with any helper kernels that its backend runs."""

    backend: str  # flash, cudnn, efficient, cuda, triton or triton_pointers
    backward: bool
    heads: int  # across the batch
    group: int
    seq: int
    head_dim: int
    causal: bool
    share: float = 1.0  # of the pass, where it is listed as several kernels
    keys: int = 0  # where there are not as many as queries
    extras: tuple[str, ...] = ()  # what makes each score dearer, such as a bias or dropout


class DecodeAttention(NamedTuple):
    """One token's attention to a cache, and the merge of its splits."""

    backend: str  # flash, cudnn, triton or triton_paged
    programs: int  # before splitting
    context: int
    head_dim: int
    splits: int = 0  # 0 where the library's rule is not known


class Matvec(NamedTuple):
    """Our kernel for one token's linear layer."""

    n: int  # the matrix's rows
    k: int


class Int4Linear(NamedTuple):
    """Our CUDA C++ kernels for a linear layer with 4-bit weights."""

    tokens: int
    n: int
    k: int


Kernel = Gemm | Matvec | Int4Linear | ImplicitGemm | Elementwise | FusedAttention | DecodeAttention


@dataclass(frozen=True)
class KernelCall:
    """One kernel, launched `count` times. Figures are per launch."""

    name: str
    flops: float
    traffic_bytes: float
    unit: str = "fp32"  # the dtype whose peak applies; pointwise arithmetic is always fp32
    count: int = 1
    kernel: Kernel | None = None  # its shape, for its own timing model


@dataclass(frozen=True)
class Cost:
    """What one call of a variant has to do."""

    flops: float  # useful work, equal across variants; the kernels may execute more
    unit: str
    kernels: tuple[KernelCall, ...]
    input_bytes: int  # held before the call: operands, weights, cache, saved activations
    memory_bytes: int  # the call's peak beyond its inputs, output included

    @property
    def traffic_bytes(self) -> int:
        return round(sum(call.traffic_bytes * call.count for call in self.kernels))

    @property
    def executed_flops(self) -> float:
        return sum(call.flops * call.count for call in self.kernels)

    @property
    def launches(self) -> int:
        return sum(call.count for call in self.kernels)

    @property
    def footprint_bytes(self) -> int:
        return self.input_bytes + self.memory_bytes

    @property
    def intensity_flops_per_byte(self) -> float:
        return self.flops / self.traffic_bytes


class Effects(IntEnum):
    """How many of the causes to count. Each includes those before it."""

    KERNEL = 0  # the kernel's own limits, on work that divides evenly
    PADDING = 1
    WAVES = 2
    MISALIGNMENT = 3


class Timing(NamedTuple):
    family: str  # whose range applies
    launch_s: float  # launching, and the latencies at its start and end
    work_s: float
    memory_bound: bool


def overlapped(a: float, b: float, power: float) -> float:
    """Two times that overlap: their sum at power 1, tending to the longer as the power grows."""
    if a < b:
        a, b = b, a
    return a * float((1 + (b / a) ** power) ** (1 / power)) if b else a
