"""What is known about a device without running anything on it."""

from dataclasses import dataclass

from perfcore.dtypes import DTYPES, STORAGE_DTYPES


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

    def lacks(self, dtype: str) -> str | None:
        """Why this device cannot compute in `dtype`, if it cannot."""
        if self.is_gpu:
            dtypes = [n for n, each in DTYPES.items() if self.capability >= each.first_capability]
        else:
            dtypes = list(STORAGE_DTYPES)
        if dtype in (*dtypes, "fp64"):  # every device has fp64, and no matmul here takes it
            return None
        return (
            f"{self.name if self.is_gpu else 'the CPU'} lacks {dtype}; it has {', '.join(dtypes)}"
        )
