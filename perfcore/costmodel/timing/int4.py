"""Our int4 linear layer on Hopper: the busiest SM's unpacking, against DRAM's bytes."""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Effects, Int4Linear, Timing, overlapped
from perfcore.kernels.int4_plans import int4_plan


def int4_timing(layer: Int4Linear, traffic_bytes: float, card: Card, effects: Effects) -> Timing:
    plan = int4_plan(*layer, card.sm_count)
    own, load = card.fit.int4[f"{plan.tile.tokens} tokens"], plan.load(*layer, card.sm_count)
    sm_cycles = (
        load.steps * own.warp_cycles
        + load.waits * own.wait_cycles
        + load.rounds * own.round_cycles
        + load.merges * own.merge_cycles
    )
    if effects < Effects.WAVES:
        blocks = plan.tile.needed(layer.tokens, layer.n) * plan.split
        sm_cycles *= blocks / card.sm_count / plan.busiest_blocks(*layer[:2], card.sm_count)
    sm_s, dram_s = card.cycles_s(sm_cycles), card.dram_s(traffic_bytes, 0)
    # It starts under the kernel before it, which hides the usual wait for DRAM, if an SM has room.
    latency_cycles = own.latency_cycles + own.alone_cycles * (plan.tile.blocks_per_sm == 1)
    launch_s = card.constants["launch_s"] + card.cycles_s(latency_cycles)
    return Timing("quantised", launch_s, overlapped(sm_s, dram_s, own.dram_overlap), dram_s >= sm_s)
