"""What reading a variant's code gives. Free of torch, for the pages and the command line."""

import re
from dataclasses import dataclass, field
from math import prod
from typing import Any

from perfcore.analysis.code.instructions import counted
from perfcore.costmodel.occupancy import Occupancy, occupancy
from perfcore.experiments.timed_code import Excerpt
from perfcore.hardware.device import Device
from perfcore.traces.names import short_name

TRITON, CUDA, INDUCTOR, LIBRARY = "Triton", "CUDA C++", "torch.compile", "library"
Grids = dict[str, tuple[int, ...]]  # by a kernel's name, where a profile has it

_BOILERPLATE = re.compile(
    r"^# AOT ID:.*?(?=^\s*$\n^(?:# |cpp_|triton_|async_compile\.wait))"
    r"|^(?:import |from \S+ import |# kernel path: |triton_helpers\.)[^\n]*\n"
    r"|^@triton_heuristics\.\w+\(\n.*?^\)\n"
    r"|^\w+ = async_compile\.triton\([^\n]*\n|^''', device_str=[^\n]*\n"  # its quotes
    r"|^# (?:Source node to ATen node mapping|Graph fragment):\n(?:#[^\n]*\n)*"
    r"|^async_compile\.wait.*?(?=^class Runner|^def call\()|^    def __init__.*?(?=^    def call\()"
    r"|^(?:runner = |def get_args|def benchmark_compiled).*?(?=^# AOT ID:|\Z)",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Kernel:
    """One kernel on one grid. What is not known of a library's kernel is None."""

    name: str
    origin: str
    grid: tuple[int, ...]
    threads: int | None = None  # of a block
    registers: int | None = None  # of a thread
    shared_bytes: int | None = None  # of a block
    spill_bytes: int | None = None  # a thread's local memory
    ptx: str | None = None
    sass: str | None = None
    note: str = ""
    launches: int = 1  # in one call

    @property
    def label(self) -> str:
        return short_name(self.name) if self.origin == LIBRARY else self.name

    @property
    def blocks(self) -> int:
        return prod(self.grid)

    def occupancy(self, device: Device) -> Occupancy | None:
        if not self.threads or self.registers is None or self.shared_bytes is None:
            return None
        return occupancy(device.capability, self.threads, self.registers, self.shared_bytes)

    def record(self, device: Device, sm_count: int) -> dict[str, Any]:
        resident = self.occupancy(device)
        return vars(self) | {
            "note": self.note or None,
            "blocks_per_sm": resident and resident.blocks_per_sm,
            "occupancy_share": resident and resident.share,
            "limited_by": resident and resident.limited_by,
            "waves": resident and resident.waves(self.blocks, sm_count),
            "ptx_instructions": self.ptx and counted(self.ptx),
            "sass_instructions": self.sass and counted(self.sass),
        }


@dataclass
class Code:
    """One variant at one point, for one device."""

    excerpts: list[Excerpt] = field(default_factory=list)
    generated: str | None = None  # by torch.compile
    kernels: list[Kernel] = field(default_factory=list)
    operators: dict[str, int] = field(default_factory=dict)  # the calls of each that PyTorch runs
    script: str | None = None
    why_no_script: str | None = None
    notes: list[str] = field(default_factory=list)  # what is not shown, and why

    @property
    def source(self) -> str | None:
        parts = (
            f"{'//' if file.endswith(('.cu', '.cuh')) else '#'} {file}, line {line}\n{text}"
            for file, line, text in self.excerpts
        )
        return "\n\n".join(parts) or None

    @property
    def essence(self) -> str | None:
        """The generated kernels and the calls to them, without imports, metadata or benchmark."""
        return (
            self.generated
            and re.sub(r"\n{3,}", "\n\n", _BOILERPLATE.sub("", self.generated)).strip()
        )

    def joined(self, language: str) -> str | None:
        """The "ptx" or "sass" of all its kernels."""
        listings = dict.fromkeys(getattr(kernel, language) for kernel in self.kernels)
        return "\n".join(filter(None, listings)) or None

    def record(self, device: Device, sm_count: int) -> dict[str, Any]:
        kernels = [kernel.record(device, sm_count) for kernel in self.kernels]
        return {
            "source": self.source,
            "generated": self.generated,
            "ptx": self.joined("ptx"),
            "sass": self.joined("sass"),
            "kernels": [{k: v for k, v in e.items() if k not in ("ptx", "sass")} for e in kernels],
            "operators": self.operators,
            "script": self.script,
            "why_no_script": self.why_no_script,
            "notes": self.notes,
        }
