"""Occupancy: how many blocks of a kernel an SM holds at once, and the waves of its grid.

The rules are those of NVIDIA's occupancy calculator, with all of an SM's shared memory on offer.
"""

from typing import NamedTuple

from perfcore.costmodel.counts.matmul import ceil_div, round_up

WARP_THREADS = 32
REGISTERS_PER_SM = 2**16
MOST_THREADS = 1024  # of a block
_SCHEDULERS = 4  # each has a quarter of the registers, and a warp's must lie in one quarter
_REGISTER_UNIT = 256  # a warp's registers are allocated in these
_MOST_REGISTERS = 256  # of a thread


class SmLimits(NamedTuple):
    warps: int
    blocks: int
    shared_bytes: int
    reserved_bytes: int = 1024  # the driver's own shared memory, for each block
    shared_unit_bytes: int = 128


SM_LIMITS = {
    (7, 0): SmLimits(64, 32, 96 * 1024, 0, 256),
    (7, 5): SmLimits(32, 16, 64 * 1024, 0, 256),
    (8, 0): SmLimits(64, 32, 164 * 1024),
    (8, 6): SmLimits(48, 16, 100 * 1024),
    (8, 7): SmLimits(48, 16, 164 * 1024),
    (8, 9): SmLimits(48, 24, 100 * 1024),
    (9, 0): SmLimits(64, 32, 228 * 1024),
    (10, 0): SmLimits(64, 32, 228 * 1024),
    (10, 3): SmLimits(64, 32, 228 * 1024),
    (11, 0): SmLimits(48, 24, 228 * 1024),
    (12, 0): SmLimits(48, 24, 100 * 1024),
    (12, 1): SmLimits(48, 24, 100 * 1024),
}


class Occupancy(NamedTuple):
    allowed: dict[str, int]  # the blocks that each resource has room for
    warps_per_block: int
    most_warps: int  # of an SM

    @property
    def blocks_per_sm(self) -> int:
        """0 for a kernel that cannot be launched."""
        return min(self.allowed.values())

    @property
    def share(self) -> float:
        return self.blocks_per_sm * self.warps_per_block / self.most_warps

    @property
    def limited_by(self) -> list[str]:
        return [name for name, blocks in self.allowed.items() if blocks == self.blocks_per_sm]

    def waves(self, blocks: int, sm_count: int) -> float | None:
        """A wave is as many blocks as the card holds at once."""
        return blocks / (self.blocks_per_sm * sm_count) if self.blocks_per_sm else None


def occupancy(
    capability: tuple[int, int], threads: int, registers: int, shared_bytes: int
) -> Occupancy | None:
    """For a block's threads and shared memory, and a thread's registers. None for an architecture
    whose limits are not known."""
    if (sm := SM_LIMITS.get(capability)) is None:
        return None
    warps = ceil_div(threads, WARP_THREADS)
    allowed = {"warps": sm.warps // warps if threads <= MOST_THREADS else 0, "blocks": sm.blocks}
    if per_warp := round_up(registers * WARP_THREADS, _REGISTER_UNIT):
        resident = REGISTERS_PER_SM // _SCHEDULERS // per_warp * _SCHEDULERS
        allowed["registers"] = resident // warps if registers <= _MOST_REGISTERS else 0
    if per_block := round_up(shared_bytes + sm.reserved_bytes, sm.shared_unit_bytes):
        allowed["shared memory"] = sm.shared_bytes // per_block
    return Occupancy(allowed, warps, sm.warps)
