"""What is known about a device without running anything on it."""

from dataclasses import dataclass

from perfcore.dtypes import DTYPES, STORAGE_DTYPES

RUNTIME_BYTES = 2**30  # the CUDA context, loaded kernels and library workspaces
_BY_AGE = sorted((dtype.first_capability, name) for name, dtype in DTYPES.items())


@dataclass(frozen=True)
class Device:
    kind: str  # "cuda" or "cpu"
    name: str
    memory_bytes: int
    sm_count: int = 0
    capability: tuple[int, int] = (0, 0)
    l2_bytes: int = 0
    uuid: str = ""
    index: int = 0  # the N of cuda:N

    @property
    def is_gpu(self) -> bool:
        return self.kind == "cuda"

    @property
    def address(self) -> str:
        """The device as torch and `--device` spell it."""
        return f"cuda:{self.index}" if self.is_gpu else "cpu"

    @property
    def capacity_bytes(self) -> int:
        """What a case may use. A host that runs out kills processes, so the CPU gets half."""
        return self.memory_bytes - RUNTIME_BYTES if self.is_gpu else self.memory_bytes // 2

    def lacks(self, dtype: str) -> str | None:
        """Why this device cannot compute in `dtype`, if it cannot."""
        if self.is_gpu:
            dtypes = [name for first, name in _BY_AGE if self.capability >= first]
        else:
            dtypes = list(STORAGE_DTYPES)
        if dtype in (*dtypes, "fp64"):  # every device has fp64, and no matmul here takes it
            return None
        return (
            f"{self.name if self.is_gpu else 'the CPU'} lacks {dtype}; it has {', '.join(dtypes)}"
        )
