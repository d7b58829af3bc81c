"""Fused attention: whole sequences forward and backward, and one token against a cache."""

from math import prod

from perfcore.costmodel.card import Card
from perfcore.costmodel.counts.matmul import ceil_div, round_up
from perfcore.costmodel.kernels import DecodeAttention, Effects, FusedAttention, Timing, overlapped
from perfcore.kernels import attention_plans as plans

_BLOCK = 128  # queries or keys; the backends' own blocks are 64 or 128
_SLOW_WHEN_WIDE = ("cudnn", "triton")  # as timed going backward, on heads of 256
_SHORTEST_SPLIT = 256  # tokens, where a library's rule is not known
_TUNED_HEADS = (64, 128)  # the head sizes that the fit has seen


def _padded_dim(head_dim: int, backend: str) -> int:
    if backend.startswith("triton"):
        return max(16, 1 << (head_dim - 1).bit_length())
    return -(-head_dim // 32) * 32


def _specialized_timing(
    kernel: FusedAttention, dtype: str, traffic_bytes: float, card: Card, effects: Effects
) -> Timing:
    """Our Hopper kernels. A tile owns some rows, and walks over the others a step at a time."""
    _, backward, heads, group, seq, head_dim, causal, share, _, _ = kernel
    width, sms = plans.width(head_dim), card.sm_count
    own = card.fit.attention[f"cuda_{'backward' if backward else 'forward'} {width}"]
    if backward:
        rows, step = plans.BACKWARD_TILES[width]
        walks = plans.shared_heads(heads, group, seq, head_dim, causal, sms)
        tiles: float = heads // walks * ceil_div(seq, rows)
        products = 7 if width == 256 else 5
    else:
        step, strips = plans.FORWARD_TILES[width]
        rows, walks, products = strips * plans.STRIP, 1, 2
        tiles = plans.forward_tiles(heads, group, seq, head_dim)
    longest = round_up(seq, step)
    keys = min(longest / 2 + own.diagonal_keys, longest) if causal else longest
    if effects < Effects.PADDING:
        tiles, keys, width = heads * seq / (walks * rows), seq / (1 + causal), head_dim

    products_s = 2 * products * width * sms / card.constants[f"{dtype}_flops_per_s"]
    score_s = overlapped(products_s / own.math_share, card.cycles_s(own.score_cycles), 2)
    key_s, start_s = share * walks * rows * score_s, card.cycles_s(own.program_cycles)
    waves = tiles / sms
    if effects >= Effects.WAVES:
        waves += own.tail_share * (keys / longest if causal else -waves % 1)
    sm_s = waves * (keys * key_s + start_s)
    if effects >= Effects.WAVES:
        sm_s = overlapped(sm_s, own.alone_share * (longest * key_s + start_s), 8)
        if products == 5 and not causal:  # equal blocks of keys wait for their turns at dQ
            sm_s += card.cycles_s(own.turn_cycles) * min((seq - 1) // rows, sms)
    dram_s = traffic_bytes / card.constants["dram_bytes_per_s"]
    launch_s = card.start_s(traffic_bytes) + card.cycles_s(own.latency_cycles)
    work_s = overlapped(sm_s, dram_s, own.dram_overlap)
    return Timing("cuda attention", launch_s, work_s, dram_s > sm_s)


def attention_timing(
    kernel: FusedAttention, dtype: str, traffic_bytes: float, card: Card, effects: Effects
) -> Timing:
    """Each score costs its products and its exponential, and each program a fixed start."""
    backend, backward, heads, group, seq, head_dim, causal, share, _, extras = kernel
    if backend == "cuda":  # as `attention` chooses by default
        if not plans.why_not_specialized(dtype, head_dim, card.device.capability):
            return _specialized_timing(kernel, dtype, traffic_bytes, card, effects)
        backend = "triton"
    if backend == "triton" and card.device.capability[0] != 9:  # its TMA path is Hopper's alone
        backend = "triton_pointers"
    usual = head_dim in _TUNED_HEADS and dtype != "fp32" and backend != "triton_pointers"
    family = f"{backend} attention" if usual else "unmodelled"
    direction = "backward" if backward else "forward"
    name = rated = f"{backend.removesuffix('_pointers')}_{direction}"
    if backend == "efficient":  # its products are as flash's, and in fp32 it makes each three times
        name, rated = f"other attention: efficient {direction}", f"flash_{direction}"
        if dtype in ("fp32", "tf32"):
            extras, dtype = (*extras, "fp32"), "tf32" if "tf32" in card.flops_per_s else "fp32"
    if extras or backend == "efficient":
        family = "other attention"
    if (
        backward
        and head_dim > 128
        and backend in _SLOW_WHEN_WIDE
        and card.device.capability[0] == 9
    ):
        extras = (*extras, "wide head")
    constants, own, sms = card.constants, card.fit.attention[name], card.sm_count

    # The rows that a program owns.
    block = _BLOCK // 2 if backend.startswith(("triton", "efficient")) else _BLOCK
    if backend == "triton" and causal and head_dim > 64 and not backward:
        block = _BLOCK
    # Going back, one of our programs walks over all the heads of a group. The libraries write dK
    # and dV for every query head, and then sum them.
    walks = group if backward and backend.startswith("triton") else 1
    summed_bytes = 8 * heads * seq * head_dim if backward and group > walks else 0
    blocks: float = seq / block
    if effects >= Effects.PADDING:
        blocks, head_dim = -(-seq // block), _padded_dim(head_dim, backend)
    length = blocks * block
    if kernel.keys:  # going back, a program owns keys and walks over the queries
        owned, walked = (kernel.keys, seq) if backward else (seq, kernel.keys)
        blocks, length = -(-owned // block), -(-walked // 64) * 64
    more = [card.fit.scores[f"{name} {extra}"] for extra in extras]
    rate = constants[f"{dtype}_flops_per_s"] * constants[f"{rated}_share"]
    rate *= prod(extra.math_share for extra in more)
    products_s = (10 if backward else 4) * head_dim * sms / rate
    score_s = overlapped(products_s, card.cycles_s(own.score_cycles), 2)
    score_s += card.cycles_s(sum(extra.score_cycles for extra in more))
    if effects >= Effects.PADDING and seq % _BLOCK:
        score_s += card.cycles_s(own.mask_cycles)
    keys = length
    if causal:  # the diagonal's blocks are computed whole, and masked
        keys = length / 2 + (own.diagonal_keys if effects >= Effects.PADDING else 0)
        score_s += card.cycles_s(own.causal_cycles)
    start_s = card.cycles_s(own.program_cycles * head_dim / _BLOCK)
    start_s += card.cycles_s(sum(extra.program_cycles for extra in more))
    each_s = share * (walks * block * keys * score_s + start_s)

    waves = heads / walks * blocks / sms
    if effects >= Effects.WAVES:
        # A last wave has the SM to itself and runs faster. Unequal programs leave a ragged one.
        resident = (2 if backward else 3) if backend == "triton" else 1  # programs on an SM
        idle, longest = (1.0, 2) if causal else (-waves % resident, 1)
        waves = overlapped(waves + idle * own.tail_share, longest * own.alone_share, 4)
    dram_s = traffic_bytes / constants["dram_bytes_per_s"]
    work_s = overlapped(waves * each_s, dram_s, own.dram_overlap) + dram_s * own.extra_passes
    work_s += own.group_passes * summed_bytes / constants["dram_bytes_per_s"]
    launch_s = card.start_s(traffic_bytes) + card.cycles_s(share * own.latency_cycles)
    return Timing(family, launch_s, work_s, dram_s > waves * each_s)


def decode_timing(
    decode: DecodeAttention, traffic_bytes: float, card: Card, effects: Effects
) -> Timing:
    """Enough programs stream the cache at DRAM's rate. Fewer are held to what one SM can pull."""
    backend, programs, context, head_dim, splits = decode
    name = "flash whole" if backend == "flash" and splits == 1 else backend
    own, sms = card.fit.decode[name], card.sm_count
    splits = splits or max(1, min(sms // programs, context // _SHORTEST_SPLIT))
    tokens, waves = context / splits, programs * splits / sms
    if effects >= Effects.PADDING:
        tokens, head_dim = -(-tokens // _BLOCK) * _BLOCK, _padded_dim(head_dim, backend)
    if effects >= Effects.WAVES:
        waves += -waves % 1 * (own.tail_share if waves > 1 else 1)
    token_cycles = own.token_cycles + own.element_cycles * head_dim
    sm_s = waves * card.cycles_s(tokens * token_cycles)
    dram_s = card.dram_s(traffic_bytes, 0) / own.bandwidth_share
    # The programs of a wave start and end together, so DRAM waits for them.
    waiting_cycles = own.latency_cycles + waves * own.program_cycles
    if splits > 1:
        waiting_cycles += own.merge_cycles + own.split_cycles * splits
        waiting_cycles += own.partial_cycles * programs * splits / sms * head_dim / _BLOCK
    launch_s = card.start_s(traffic_bytes) + card.cycles_s(waiting_cycles)
    return Timing("decode", launch_s, overlapped(sm_s, dram_s, own.dram_overlap), True)
