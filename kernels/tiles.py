"""Tile shapes for the matmul kernel, chosen by rule so that no size starts a tuning search.

Free of torch and Triton: the cost model asks the same rule that the launcher does.
"""

from typing import NamedTuple

WITHOUT_TMA = (8, 0)  # the capability whose path and tiles `tma=False` asks for
TMA_ALIGNMENT_BYTES = 16
PADDED_ROW_BYTES = 128  # a whole cache line: rows padded to only 16 bytes multiply 12% slower

# Each shape's rate on full waves, relative to the first: a small tile reloads its operands more
# often. Measured on Hopper in bf16.
TILE_SPEEDS = {(128, 256): 1.0, (128, 128): 0.9, (64, 128): 0.76, (64, 64): 0.46}


class Tile(NamedTuple):
    """One output tile of m × n, filled k columns at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


def uses_tma(dtype: str, capability: tuple[int, int]) -> bool:
    """Whether the TMA kernel runs: on Hopper's tensor cores, which plain fp32 does not use."""
    return capability[0] == 9 and dtype != "fp32"


def why_no_tile(shape: tuple[int, int], dtype: str) -> str | None:
    """Why the kernel cannot be given this tile shape, if it cannot."""
    if shape not in list(TILE_SPEEDS):
        return f"the tile must be one of {', '.join(map(str, TILE_SPEEDS))}, got {shape}"
    if dtype == "fp32":
        return "fp32 leaves the tensor cores idle and has one tile; other dtypes can choose"
    if dtype == "tf32" and shape == (128, 256):
        return "a 128×256 tile of 4-byte results does not fit in shared memory beside its operands"
    return None


def shaped_tile(shape: tuple[int, int], n: int, dtype: str, capability: tuple[int, int]) -> Tile:
    """The launch settings for a tile of this shape in a result of `n` columns."""
    if reason := why_no_tile(shape, dtype):
        raise ValueError(reason)
    depth = {"tf32": 32, "fp8": 128}.get(dtype, 64)  # 128 bytes: one shared-memory swizzle row
    shape = int(shape[0]), int(shape[1])
    area = shape[0] * shape[1]
    if not uses_tma(dtype, capability):  # three stages fit the 99 KiB of sm_86 and sm_89
        return Tile(*shape, depth, 8 if area >= 128 * 128 else 4, 3)
    if area == 128 * 128:  # a store through pointers needs the registers of more warps
        ragged = n * (4 if dtype == "tf32" else 2) % TMA_ALIGNMENT_BYTES
        return Tile(*shape, depth, 8, 4) if ragged else Tile(*shape, depth, 4, 5)
    return Tile(*shape, depth, 8, 3) if area > 128 * 128 else Tile(*shape, depth, 4, 6)


def matmul_tile(m: int, n: int, dtype: str, sm_count: int, capability: tuple[int, int]) -> Tile:
    """The tile that finishes an m × n output soonest. `dtype` is fp32, tf32, fp16, bf16 or fp8."""
    if dtype == "fp32":
        return Tile(64, 128, 16, 4, 3)
    if not uses_tma(dtype, capability):
        return shaped_tile((128, 128), n, dtype, capability)

    def duration(shape: tuple[int, int]) -> float:
        tiles = -(-m // shape[0]) * -(-n // shape[1])
        return -(-tiles // sm_count) * shape[0] * shape[1] / TILE_SPEEDS[shape]

    shapes = [shape for shape in TILE_SPEEDS if not why_no_tile(shape, dtype)]
    return shaped_tile(min(shapes, key=duration), n, dtype, capability)
