"""The dtypes that a matmul can run in. Everything else about them follows from this table."""

from typing import NamedTuple


class Dtype(NamedTuple):
    bytes: float  # for each element
    torch_name: str  # the attribute of `torch` that holds it
    format: str  # a key of `costmodel.counts.formats.FORMATS`, if it has no block scales
    result: str  # the dtype that its matmuls write
    first_capability: tuple[int, int]  # the first compute capability with a unit for it
    tolerance: float  # the relative error that a result may have, against fp32
    narrower: tuple[str, ...] = ()  # what advice offers in its place, nearest first
    matmul_only: bool = False  # no other operator takes it, and a CPU lacks it
    row_multiple: int = 1  # cuBLAS refuses an N or K that is not a multiple of this
    scale_bytes: float = 0  # more for each element, where a block of them shares a scale


# From the finest to the coarsest.
DTYPES = {
    "fp32": Dtype(4, "float32", "fp32", "fp32", (0, 0), 1e-4, ("tf32", "bf16", "fp16")),
    "tf32": Dtype(4, "float32", "tf32", "fp32", (8, 0), 3e-3, ("bf16", "fp16"), matmul_only=True),
    "fp16": Dtype(2, "float16", "fp16", "fp16", (7, 0), 2e-3, ("fp8",)),
    "bf16": Dtype(2, "bfloat16", "bf16", "bf16", (8, 0), 1e-2, ("fp8",)),
    "fp8": Dtype(
        1, "float8_e4m3fn", "fp8_e4m3", "bf16", (8, 9), 3e-2, matmul_only=True, row_multiple=16
    ),
    # NVFP4: two to a byte, and an fp8 scale for every 16.
    "fp4": Dtype(0.5, "float4_e2m1fn_x2", "", "bf16", (10, 0), 0.2, (), True, 32, 1 / 16),
}
# Those that torch can fill and cast element by element, and so those that can be measured.
DTYPE_BYTES = {name: int(dtype.bytes) for name, dtype in DTYPES.items() if dtype.bytes >= 1}
STORAGE_DTYPES = tuple(name for name, dtype in DTYPES.items() if not dtype.matmul_only)
# tf32 is a way to multiply float32 tensors, so torch has no name for it.
BY_TORCH_NAME = {DTYPES[name].torch_name: name for name in reversed(DTYPE_BYTES)}
_SPELLINGS = BY_TORCH_NAME | {"half": "fp16", "float": "fp32", DTYPES["fp4"].torch_name: "fp4"}


def dtype_named(text: str) -> str:
    """Our name for a dtype as torch spells it, such as `torch.bfloat16` or `half`; else `text`."""
    return _SPELLINGS.get(text.strip().lower().removeprefix("torch."), text)
