"""Tile shapes for the matmul kernel, chosen by rule so that no size starts a tuning search.

Free of torch and Triton: the cost model asks the same rule that the launcher does.
"""

from typing import NamedTuple

TMA_ALIGNMENT_BYTES = 16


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


def matmul_tile(m: int, n: int, dtype: str, sm_count: int, capability: tuple[int, int]) -> Tile:
    """The tile that finishes an m × n output soonest. `dtype` is fp32, tf32, fp16, bf16 or fp8."""
    if dtype == "fp32":
        return Tile(64, 128, 16, 4, 3)
    depth = {"tf32": 32, "fp8": 128}.get(dtype, 64)  # 128 bytes: one shared-memory swizzle row
    if not uses_tma(dtype, capability):
        return Tile(128, 128, depth, 8, 3)  # fits the 99 KiB of shared memory on sm_86 and sm_89

    # Each tile with its speed relative to the first: small tiles reload their operands more often.
    speeds = {
        Tile(128, 256, depth, 8, 3): 1.0,
        Tile(128, 128, depth, 4, 4): 0.9,
        Tile(64, 128, depth, 4, 6): 0.72,
        Tile(64, 64, depth, 4, 6): 0.45,
    }
    if dtype == "tf32":  # a 128 × 256 tile of 4-byte results does not fit beside its operands
        del speeds[Tile(128, 256, depth, 8, 3)]

    def duration(tile: Tile) -> float:
        tiles = -(-m // tile.m) * -(-n // tile.n)
        return -(-tiles // sm_count) * tile.m * tile.n / speeds[tile]

    return min(speeds, key=duration)
