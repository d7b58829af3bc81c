"""Our matrix-vector kernel, in a chain of dependent launches.

Its constants are fitted to whole decode steps of nine presets on an H200, so they are net of what
the overlap saves the attention kernels.
"""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Timing

_HANDOVER_CYCLES = 5050  # from one kernel's last results to the next one's first
_REGAINED_SHARE = 0.027  # of a kernel's time, since it reads a little above the calibrated rate


def matvec_timing(traffic_bytes: float, card: Card) -> Timing:
    """The weights stream from DRAM, but for a pause in which x passes between two kernels."""
    memory_s = card.dram_s(traffic_bytes, 0)
    pause_s = max(card.cycles_s(_HANDOVER_CYCLES) - _REGAINED_SHARE * memory_s, 0)
    return Timing("decode", pause_s, memory_s, True)
