"""Our matrix-vector kernel, in a chain of dependent launches."""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Timing

# Fitted to whole decode steps, so it is net of what the overlap saves the attention kernels.
_HANDOVER_CYCLES = 2400


def matvec_timing(traffic_bytes: float, card: Card) -> Timing:
    """The weights stream at DRAM's rate, but for a pause in which x passes between two kernels."""
    return Timing("decode", card.cycles_s(_HANDOVER_CYCLES), card.dram_s(traffic_bytes, 0), True)
