"""Kernels that pass over their tensors once: pointwise operators, reductions and copies.

They wait for bytes or for their own instructions, whichever is slower. A tensor that the last
kernel has just written comes from L2, as far as it fits.
"""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Effects, Elementwise, Timing, overlapped

_SERIAL_ROWS = 16  # from here, each row of a PyTorch reduction is left to a single warp
_SERIAL_WIDTH = 8192  # unless it is this long
_USUAL_WIDTH = 4096
_L2_LATENCY_SAVING = 0.55  # a hit takes about 270 cycles, and a miss 600
_VECTORISED = ("copy", "tanh", "sin", "exp", "builtin gelu")  # PyTorch's kernels with wide loads
_BLOCK_ELEMENTS = 1024  # theirs
_QUANTISED = ("int", "unpack")  # how the kinds begin that multiply by narrow weights


def elementwise_timing(
    kernel: Elementwise, traffic_bytes: float, card: Card, effects: Effects
) -> Timing:
    kind, elements, width, reused_bytes, cold, steps = kernel
    constants, memory, fitted = card.constants, card.fit.memory["all"], card.fit.elementwise
    family = "quantised" if kind.startswith(_QUANTISED) else "pointwise"
    if kind in ("to fp8", "to fp4") and kind in fitted:  # timed only with the matmul that follows
        family = f"{kind.removeprefix('to ')} layer"
    if ":" in kind:  # one of an operator's kernels, such as "batch norm: statistics"
        family = kind.partition(":")[0]
    own, family = (fitted[kind], family) if kind in fitted else (fitted["copy"], "unmodelled")
    hit = 0.0
    if reused_bytes:
        hit = 1 / (1 + (reused_bytes / (memory.l2_kept_share * card.l2_bytes)) ** 3)
    byte_s = hit / constants["l2_bytes_per_s"] + (1 - hit) / constants["dram_bytes_per_s"]
    memory_s = traffic_bytes * byte_s / own.bandwidth_share

    element_cycles = own.element_cycles + own.step_cycles * steps / max(elements, 1)
    latency_cycles, sm_cycles = own.latency_cycles, elements * element_cycles / card.sm_count
    if width:
        rows = elements // width
        turns = -(-rows // card.sm_count) if effects >= Effects.WAVES else rows / card.sm_count
        sm_cycles = turns * max(width * element_cycles, own.row_cycles)
        along_cycles = own.row_latency_cycles * width / _USUAL_WIDTH
        if ":" in kind:  # each step along a row waits for a load, which L2 answers sooner
            along_cycles *= 1 - hit * _L2_LATENCY_SAVING
        if kind in ("row max", "row sum"):
            serial = min(rows / _SERIAL_ROWS, 1) if width < _SERIAL_WIDTH else 0
            along_cycles *= max(serial, 1 / _SERIAL_ROWS)
        latency_cycles += along_cycles
    sm_s = card.cycles_s(sm_cycles)
    # Latency is shorter where the bytes are in L2, and shortest where nothing ever leaves it.
    missed = 1.0 if cold else card.missed(traffic_bytes)
    start_s = (
        constants["launch_s"] + missed * (1 - hit * memory.hit_saving) * constants["dram_latency_s"]
    )
    latency_cycles *= 1 - (1 - missed) * memory.warm_saving
    if kind in _VECTORISED and elements % _BLOCK_ELEMENTS:
        start_s += max(card.cycles_s(memory.ragged_cycles) - memory_s, 0)
    work_s = overlapped(memory_s, sm_s, memory.overlap)
    # Later waves of programs hide part of a kernel's own latency.
    start_s += overlapped(card.cycles_s(latency_cycles), work_s, memory.latency_overlap) - work_s
    return Timing(family, start_s, work_s, memory_s >= sm_s)
