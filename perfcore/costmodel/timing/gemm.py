"""A GEMM's time: tiles, waves, split-K and alignment.

A tile takes the longer of its arithmetic and its loads from L2, and then stores its result. The
kernel takes that times its waves, unless DRAM or the card's power-limited rate is slower. Operands
that outgrow L2 are read from DRAM again by later waves. cuBLAS is assumed to choose the tile and
split that this makes fastest.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.fits import HOPPER, AlignmentFit, Fit, GemmFit
from perfcore.costmodel.kernels import Effects, Gemm, Timing, overlapped
from perfcore.dtypes import DTYPES
from perfcore.kernels.plans import Costs, Rates, cycles

_BYTES = {name: (each.bytes, DTYPES[each.result].bytes) for name, each in DTYPES.items()}  # in, out
_STEP_BYTES = 128  # of each row, in one step along K
_STEP_BYTES_OF = {"load2": 64, "fp32": 64}  # where it differs
_LARGEST_TILE = 40_000  # elements whose fp32 sums fit in an SM's registers
_ALWAYS_SPLIT_STEPS = 112  # from this length of K, cuBLAS splits a thin product however wide
_WIDE_SPLIT_STEPS = 32  # the least that it leaves to each program, if it splits under a wide tile
_RESIDENT_ELEMENTS, _MOST_RESIDENT = 2**15, 4  # of the older kernels' tiles that share an SM
_FIXED_TILES = ((256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
_VLLM_TILES = ((128, 128), (64, 128), (64, 64), (32, 64), (16, 64))
_TILES_OF = {
    "fixed": (*_FIXED_TILES, (32, 32), (16, 64)),
    "fp32": (*_FIXED_TILES, (32, 32), (32, 128), (8, 128)),
    "load4": (*_FIXED_TILES, (32, 32)),
    "load2": _FIXED_TILES[2:],  # with 2-byte loads, wider tiles are no faster than 128 × 128
}
_NARROW = ("load4", "load2")
_USUAL_TILE = 128  # its side
# A step along K of an untiled block, as the tiling experiment's recording on an H100 gives it:
# the SM's cycles for its loads, and the cycles that each of its threads waits.
_UNTILED_STEP_CYCLES, _UNTILED_WAIT_CYCLES = 29.4, 190


class Plan(NamedTuple):
    tile_m: int
    tile_n: int
    split: int  # programs that share a tile's K


def _alignment(row_bytes: float) -> int:
    return math.gcd(math.ceil(row_bytes), 128)


def _misalignment(row_bytes: float, fit: Fit) -> AlignmentFit:
    aligned_bytes = max(_alignment(row_bytes), 8)
    return fit.alignment[str(aligned_bytes)] if aligned_bytes < 128 else AlignmentFit()


def _a_row(gemm: Gemm) -> int:
    """A weight's gradient, in the layout "tn", reads A along M."""
    return gemm.m if gemm.layout == "tn" else gemm.k


def kernel_family(gemm: Gemm, card: Card, *, aligned: bool = False) -> str:
    """Which family of kernels runs it: a key of `Fit.gemm`."""
    m, n, _, dtype, _, _, tile, tma, *_ = gemm
    if gemm.vllm:
        return f"vllm {dtype}" if f"vllm {dtype}" in card.fit.gemm else "vllm fp8"
    if tile and tma:
        return "triton"
    if min(m, n) == 1 and dtype in ("fp32", "tf32") and not tile:
        return "gemv"
    if dtype == "fp32":
        return "triton fp32" if tile else "fp32"
    in_bytes, out_bytes = _BYTES[dtype]
    row_bytes = _alignment(_a_row(gemm) * in_bytes)
    if not (tile and gemm.layout == "nt"):  # Triton narrows only the accesses that need it
        row_bytes = min(row_bytes, _alignment(n * out_bytes))
    if row_bytes < 16 and not aligned:
        return "load4" if row_bytes >= 4 and not tile else "load2"
    return "flexible" if card.has_tma and dtype != "tf32" and not tile else "fixed"


def _own_fit(gemm: Gemm, card: Card, name: str) -> GemmFit:
    """Our pointer kernel has been timed on Hopper only. Elsewhere it is taken to match cuBLAS's."""
    is_timed = gemm.tile and name in ("fixed", "load2") and card.fit.architecture == HOPPER
    return card.fit.gemm[f"triton {name}" if is_timed else name]


def _range_family(gemm: Gemm, name: str) -> str:
    if gemm.stored_share != 1 or gemm.untiled:  # no fit has seen these
        return "unmodelled"
    if name in _NARROW:
        return "ragged matmul"
    if gemm.vllm:
        return f"{name.removeprefix('vllm ')} layer"
    if name == "fp32":
        return "fp32 matmul"
    return "aligned matmul" if gemm.dtype in ("fp16", "bf16") and not gemm.tile else "other matmul"


def _flexible_plans(m: int, n: int, k_steps: int, batch: int, sms: int) -> Iterator[Plan]:
    """Hopper's kernels come in every multiple of 8 by 64, so they can fit the waves closely."""
    flipped = m > n
    short, long = (n, m) if flipped else (m, n)
    if short < 64 and batch == 1 and k_steps >= _ALWAYS_SPLIT_STEPS and long > 32 * sms:
        side, other = -(-short // 8) * 8, min(-(-2 * long // sms // 64) * 64, 256)
        yield Plan(other, side, 2) if flipped else Plan(side, other, 2)
        return
    for side in (-(-short // 8) * 8,) if short < 64 else (64, 128, 192, 256):
        across = batch * -(-short // side)
        widest = min(_LARGEST_TILE // side // 8 * 8, 320)
        multiple = 8 if side >= 64 else 64
        waves = -(-across * -(-long // widest) // sms)
        other = -(-long // max(waves * sms // across, 1) // multiple) * multiple
        yield Plan(other, side, 1) if flipped else Plan(side, other, 1)
        if (split := min(sms // (across * -(-long // 64)), k_steps // 4)) > 1:
            yield Plan(64, side, split) if flipped else Plan(side, 64, split)
        if side <= 128 and short >= 64 and batch == 1:
            for split in range(2, min(4, sms // across, k_steps // _WIDE_SPLIT_STEPS) + 1):
                if (wide := -(-long // (sms // (split * across)) // 8) * 8) <= 192:
                    yield Plan(wide, side, split) if flipped else Plan(side, wide, split)
        if side >= short or (waves == 1 and other < side):
            break


def _fixed_plans(m: int, n: int, k_steps: int, batch: int, sms: int, name: str) -> Iterator[Plan]:
    for tile_m, tile_n in _TILES_OF.get(name, _FIXED_TILES):
        tiles = batch * -(-m // tile_m) * -(-n // tile_n)
        yield Plan(tile_m, tile_n, 1)
        if tiles < 3 * sms and batch == 1:
            splits = {sms // tiles if 2 * tiles <= sms else 3}
            if name in (*_NARROW, "fp32"):  # these wait for their loads, so two share an SM well
                splits.add(2 * sms // tiles)
            for split in sorted({min(split, k_steps // 2) for split in splits} - {0, 1}):
                yield Plan(tile_m, tile_n, split)


@lru_cache(maxsize=4096)  # a fit prices the same products many times
def _plans(gemm: Gemm, name: str, sms: int) -> Sequence[Plan]:
    m, n, k, dtype, _, batch, tile, *_ = gemm
    if tile:
        return [Plan(*tile, gemm.plan.split if gemm.plan else 1)]
    if gemm.vllm:  # it never splits K
        return [Plan(*each, 1) for each in _VLLM_TILES]
    if name == "gemv":
        return [Plan(min(m, 8), min(n, 8), 1)]
    k_steps = math.ceil(k * _BYTES[dtype][0] / _STEP_BYTES_OF.get(name, _STEP_BYTES))
    if name == "flexible":
        plans = [*_flexible_plans(m, n, k_steps, batch, sms)]
        if gemm.layout == "tn":  # its long K is worth splitting under wide tiles too
            return [*plans, *_fixed_plans(m, n, k_steps, batch, sms, name)]
        return plans
    return [*_fixed_plans(m, n, k_steps, batch, sms, name)]


def _element_times_s(
    gemm: Gemm, card: Card, name: str, effects: Effects
) -> tuple[float, float, float]:
    """For one SM to load an element of A and of B, and to store one of C."""
    _, n, k, dtype, layout, *_ = gemm
    constants, fit, (in_bytes, out_bytes) = card.constants, card.fit, _BYTES[dtype]
    own = _own_fit(gemm, card, name)
    a_s = b_s = card.cycles_s(1 / (constants["tile_load_bytes_per_cycle"] * own.load_share))
    c_s = card.cycles_s(1 / (constants["tile_store_bytes_per_cycle"] * own.store_share))
    if name in _NARROW:
        load_bytes = min(
            constants[f"{name}_bytes_per_cycle"], constants["tile_load_bytes_per_cycle"]
        )
        a_s = b_s = card.cycles_s(1 / (load_bytes * own.load_share))
        if name == "load2" and _alignment(k * in_bytes) >= 16:
            a_s = b_s = a_s * fit.alignment["odd n"].load_slowdown
        if _alignment(n * out_bytes) < 4:
            c_s *= fit.alignment["odd n"].store_slowdown
    elif effects == Effects.MISALIGNMENT and dtype != "fp32":
        # Rows that start inside a 32-byte sector, or a 128-byte line, touch more of them.
        a_s *= _misalignment(_a_row(gemm) * in_bytes, fit).load_slowdown
        b_s *= _misalignment((k if layout == "nt" else n) * in_bytes, fit).load_slowdown
        c_s *= _misalignment(n * out_bytes, fit).store_slowdown
    if dtype == "tf32" and layout == "nn":  # tensor cores transpose only 16-bit operands
        b_s *= own.transposed_slowdown
    return a_s * in_bytes, b_s * in_bytes * gemm.stored_share, c_s * out_bytes


def _dram_s(gemm: Gemm, card: Card, own: GemmFit) -> float:
    m, n, k, dtype, _, batch, *_ = gemm
    in_bytes = DTYPES[dtype].bytes + DTYPES[dtype].scale_bytes
    a_bytes, b_bytes = m * k * in_bytes, n * k * in_bytes * gemm.stored_share
    c_bytes = m * n * _BYTES[dtype][1]
    # A wave covers a square of tiles. It finds the smaller operand in L2, if that fits.
    waves_bytes = 2 * m * n * k * in_bytes / (_USUAL_TILE * math.sqrt(card.sm_count))
    evicted = 1 / (1 + (card.l2_bytes / 2 / min(a_bytes, b_bytes)) ** 2)
    reread_bytes = own.reread_passes * evicted * waves_bytes
    if card.warm_activations and own.l2_kept_share:
        kept_bytes = own.l2_kept_share * card.l2_bytes
        missed = 1 / (1 + (kept_bytes / (batch * (a_bytes + c_bytes))) ** 3)
        a_bytes, c_bytes = a_bytes * missed, c_bytes * missed
    read_bytes = a_bytes + b_bytes + reread_bytes
    return card.dram_s(batch * read_bytes, batch * c_bytes) / own.bandwidth_share


def _fastest(
    gemm: Gemm, card: Card, name: str, plans: Iterable[Plan], effects: Effects
) -> tuple[Timing, Plan]:
    m, n, k, dtype, _, batch, *_ = gemm
    constants, own, sms = card.constants, _own_fit(gemm, card, name), card.sm_count
    (in_bytes, out_bytes), rate = _BYTES[dtype], constants[f"{dtype}_flops_per_s"]
    traffic_bytes = batch * ((m + n * gemm.stored_share) * k * in_bytes + m * n * out_bytes)
    dram_s, power_s = _dram_s(gemm, card, own), 2 * batch * m * n * k / rate
    a_s, b_s, c_s = _element_times_s(gemm, card, name, effects)
    if effects == Effects.MISALIGNMENT and name in ("flexible", "triton"):
        dram_s *= _misalignment(_a_row(gemm) * in_bytes, card.fit).dram_slowdown
    math_s = 2 * sms / min(rate * own.math_share, card.peak_flops_per_s[dtype])
    tile_s = card.cycles_s(own.tile_cycles)
    merge_s = constants["launch_s"] + card.cycles_s(own.merge_cycles)
    partial_s = 4 * batch * m * n * own.merge_passes / constants["l2_bytes_per_s"]
    step = _STEP_BYTES_OF.get(name, _STEP_BYTES) // in_bytes
    padded, whole = effects >= Effects.PADDING, effects >= Effects.WAVES
    loads_masked_rows = padded and name != "flexible"
    least_load_s = card.cycles_s(own.slice_cycles) / step

    best_s = math.inf
    for plan in plans:
        tile_m, tile_n, split = plan
        rows, cols = min(tile_m, m), min(tile_n, n)
        tiles, depth, area = batch * split * m * n / (rows * cols), k / split, rows * cols
        if padded:
            tiles = batch * split * -(-m // tile_m) * -(-n // tile_n)
            depth, area = -(-k // (split * step)) * step, tile_m * tile_n
        waves = tiles / sms
        if whole:
            waves += -waves % 1 * (own.tail_share if waves > 1 else 1)
        ending_s = waves * (rows * cols * c_s + tile_s)
        if (computing_s := waves * depth * area * math_s + ending_s) >= best_s:
            continue
        load_s = tile_m * a_s + tile_n * b_s if loads_masked_rows else rows * a_s + cols * b_s
        loading_s = waves * depth * max(load_s, least_load_s) + ending_s
        if name in _NARROW:  # the tiles on one SM wait for their next slices together
            resident = min(max(_RESIDENT_ELEMENTS // area, 1), _MOST_RESIDENT)
            loading_s += (
                -(-tiles // (sms * resident)) * card.cycles_s(own.stall_cycles) * depth / step
            )
        paging = 1 + own.paging_share * max(rows, cols) / _USUAL_TILE
        feeding_s = overlapped(loading_s, dram_s * paging, own.dram_overlap)
        work_s = overlapped(computing_s, feeding_s, own.overlap)
        if split > 1:
            work_s += merge_s + split * partial_s
        if work_s < best_s:
            best_s, best = work_s, plan
    ending_s = merge_s if best.split > 1 else 0.0
    launch_s = card.start_s(traffic_bytes) + card.cycles_s(own.latency_cycles)
    # DRAM and the tensor cores draw on one power budget.
    work_s = max(best_s - ending_s, overlapped(power_s * card.sm_share, dram_s, own.power_overlap))
    return Timing(_range_family(gemm, name), launch_s + ending_s, work_s, dram_s > power_s), best


def _untiled_timing(gemm: Gemm, card: Card, effects: Effects) -> Timing:
    m, n, k, *_ = gemm
    rows, cols = gemm.tile or (1, 1)
    blocks = -(-m // rows) * -(-n // cols) if effects >= Effects.PADDING else m * n / (rows * cols)
    turns = -(-blocks // card.sm_count) if effects >= Effects.WAVES else blocks / card.sm_count
    loads_s = card.cycles_s(k * overlapped(turns * _UNTILED_STEP_CYCLES, _UNTILED_WAIT_CYCLES, 4))
    work_s = max(loads_s, _dram_s(gemm, card, GemmFit()))
    return Timing(_range_family(gemm, ""), card.launch_s, work_s, work_s > loads_s)


def planned_rates(gemm: Gemm, card: Card) -> Rates:
    m, n, k, dtype, *_ = gemm
    dram_cycles = card.dram_s(2 * (m + n) * k, 2 * m * n) * card.clock_hz
    per_flop = 1 / (2 * card.sm_count * card.clock_hz)
    best, peak = (rates[dtype] * per_flop for rates in (card.flops_per_s, card.peak_flops_per_s))
    return Rates(card.sm_count, dram_cycles, best, card.sm_share, peak)


def _planned_timing(gemm: Gemm, card: Card, effects: Effects) -> Timing:
    """The estimate that chose the plan, at this card's rates."""
    assert gemm.plan is not None
    rates = planned_rates(gemm, card)
    counted = (effects >= each for each in (Effects.PADDING, Effects.WAVES, Effects.MISALIGNMENT))
    fixed, work = cycles(gemm.plan, gemm[:3], rates, Costs(), *counted)
    math_cycles = math.prod(gemm[:3]) / (rates.sm_count * rates.products_per_cycle)
    memory_bound = rates.dram_cycles > math_cycles
    return Timing(_range_family(gemm, ""), card.cycles_s(fixed), card.cycles_s(work), memory_bound)


def assumed_plan(gemm: Gemm, card: Card) -> Plan:
    name = kernel_family(gemm, card)
    return _fastest(gemm, card, name, _plans(gemm, name, card.sm_count), Effects.MISALIGNMENT)[1]


@lru_cache(maxsize=4096)  # a page predicts the same products at every rerun
def gemm_timing(gemm: Gemm, card: Card, effects: Effects) -> Timing:
    """Short of misalignment, this is the same product in the kernel that aligned rows get."""
    if gemm.untiled:
        return _untiled_timing(gemm, card, effects)
    if gemm.plan:
        return _planned_timing(gemm, card, effects)
    name = kernel_family(gemm, card, aligned=effects < Effects.MISALIGNMENT)
    plans = _plans(gemm, name, card.sm_count)
    if effects < Effects.WAVES:
        plans = [_fastest(gemm, card, name, plans, Effects.WAVES)[1]]
    return _fastest(gemm, card, name, plans, effects)[0]
