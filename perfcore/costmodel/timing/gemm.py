"""Matrix products: tiles, waves, split-K and alignment.

A tile takes the longer of its arithmetic and its loads from L2, and then stores its result. The
kernel takes that times its waves, unless DRAM or the card's power-limited rate is slower. cuBLAS is
assumed to choose the tile and split that this makes fastest.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Effects, Gemm, Timing, overlapped
from perfcore.dtypes import DTYPES

_BYTES = {name: (each.bytes, DTYPES[each.result].bytes) for name, each in DTYPES.items()}  # in, out
_STEP_BYTES = 128  # of each row, in one step along K
_LARGEST_TILE = 40_000  # elements whose fp32 sums fit in an SM's registers
_ALWAYS_SPLIT_STEPS = 112  # from this length of K, cuBLAS splits a thin product however wide
_FIXED_TILES = ((256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64))
# With 2-byte loads, cuBLAS's wider tiles are no faster than 128 × 128.
_TILES_OF = {"fp32": (*_FIXED_TILES, (32, 32), (32, 128)), "load2": _FIXED_TILES[2:]}
_NARROW = ("load4", "load2")
_FAMILIES = {"flexible": "aligned matmul", **dict.fromkeys(_NARROW, "ragged matmul")}


class Plan(NamedTuple):
    tile_m: int
    tile_n: int
    split: int  # programs that share a tile's K


def _alignment(row_bytes: int) -> int:
    return min(row_bytes & -row_bytes, 128)


def path(product: Gemm, card: Card, *, aligned: bool = False) -> str:
    """Which family of kernels runs it: a key of `Traits.paths`."""
    m, n, k, dtype, _, _, tile, tma, _ = product
    if tile and tma:
        return "ours"
    if min(m, n) == 1 and dtype in ("fp32", "tf32") and not tile:
        return "vector"
    if dtype == "fp32":
        return "our fp32" if tile else "fp32"
    in_bytes, out_bytes = _BYTES[dtype]
    row_bytes = min(_alignment(k * in_bytes), _alignment(n * out_bytes))
    if row_bytes < 16 and not aligned:
        return "load4" if row_bytes >= 4 and not tile else "load2"
    return "flexible" if card.has_tma and dtype != "tf32" and not tile else "fixed"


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
        if side >= short or (waves == 1 and other < side):
            break


def _fixed_plans(m: int, n: int, k_steps: int, batch: int, sms: int, name: str) -> Iterator[Plan]:
    for tile_m, tile_n in _TILES_OF.get(name, _FIXED_TILES):
        tiles = batch * -(-m // tile_m) * -(-n // tile_n)
        yield Plan(tile_m, tile_n, 1)
        if tiles < 3 * sms and batch == 1:
            most = sms // tiles if 2 * tiles <= sms else 3
            if (split := min(most, k_steps // 2)) > 1:
                yield Plan(tile_m, tile_n, split)


def _plans(product: Gemm, name: str, sms: int) -> Iterable[Plan]:
    m, n, k, dtype, _, batch, tile, *_ = product
    if tile:
        return [Plan(*tile, 1)]
    if name == "vector":
        return [Plan(min(m, 8), min(n, 8), 1)]
    k_steps = -(-k * _BYTES[dtype][0] // _STEP_BYTES)
    if name == "flexible":
        return _flexible_plans(m, n, k_steps, batch, sms)
    return _fixed_plans(m, n, k_steps, batch, sms, name)


def _element_times_s(
    product: Gemm, card: Card, name: str, effects: Effects
) -> tuple[float, float, float]:
    """For one SM to load an element of A and of B, and to store one of C."""
    _, n, k, dtype, layout, *_ = product
    constants, traits, (in_bytes, out_bytes) = card.constants, card.traits, _BYTES[dtype]
    own = traits.paths[name]
    a_s = b_s = card.cycles_s(1 / (constants["tile_load_bytes_per_cycle"] * own.load_share))
    c_s = card.cycles_s(1 / (constants["tile_store_bytes_per_cycle"] * own.store_share))
    if name in _NARROW:
        a_s = b_s = card.cycles_s(1 / constants[f"{name}_bytes_per_cycle"])
        if name == "load2" and _alignment(k * in_bytes) >= 16:
            a_s = b_s = a_s * traits.slower_odd_n
    elif effects == Effects.MISALIGNMENT and dtype != "fp32":
        # Rows that start inside a 32-byte sector, or a 128-byte line, touch more of them.
        a_s *= traits.slower_loads.get(_alignment(k * in_bytes), 1.0)
        b_s *= traits.slower_loads.get(_alignment((k if layout == "nt" else n) * in_bytes), 1.0)
        c_s *= traits.slower_stores.get(max(_alignment(n * out_bytes), 8), 1.0)
    return a_s * in_bytes, b_s * in_bytes * product.stored_share, c_s * out_bytes


def _fastest(
    product: Gemm, card: Card, name: str, plans: Iterable[Plan], effects: Effects
) -> tuple[Timing, Plan]:
    m, n, k, dtype, _, batch, *_ = product
    constants, own, sms = card.constants, card.traits.paths[name], card.sm_count
    (in_bytes, out_bytes), rate = _BYTES[dtype], constants[f"{dtype}_flops_per_s"]
    read_bytes = batch * (m + n * product.stored_share) * k * in_bytes
    written_bytes = batch * m * n * out_bytes
    dram_s, power_s = card.dram_s(read_bytes, written_bytes), 2 * batch * m * n * k / rate
    a_s, b_s, c_s = _element_times_s(product, card, name, effects)
    math_s, tile_s = 2 * sms / (rate * own.math_share), card.cycles_s(own.tile_cycles)
    merge_s = constants["launch_s"] + card.cycles_s(own.merge_cycles)
    partial_s = 4 * batch * m * n * own.merge_passes / constants["l2_bytes_per_s"]
    step, padded, whole = (
        _STEP_BYTES // in_bytes,
        effects >= Effects.PADDING,
        effects >= Effects.WAVES,
    )
    loads_masked_rows = padded and name != "flexible"

    best_s = math.inf
    for plan in plans:
        tile_m, tile_n, split = plan
        rows, cols = min(tile_m, m), min(tile_n, n)
        tiles, depth, area = batch * split * m * n / (rows * cols), k / split, rows * cols
        if padded:
            tiles = batch * split * -(-m // tile_m) * -(-n // tile_n)
            depth, area = -(-k // (split * step)) * step, tile_m * tile_n
        load_s = tile_m * a_s + tile_n * b_s if loads_masked_rows else rows * a_s + cols * b_s
        waves = -(-tiles // sms) if whole else tiles / sms
        ending_s = waves * (rows * cols * c_s + tile_s)
        feeding_s = overlapped(waves * depth * load_s + ending_s, dram_s, own.dram_overlap)
        work_s = overlapped(waves * depth * area * math_s + ending_s, feeding_s, own.overlap)
        if split > 1:
            work_s += merge_s + split * partial_s
        if work_s < best_s:
            best_s, best = work_s, plan
    ending_s = merge_s if best.split > 1 else 0.0
    launch_s = card.start_s(read_bytes + written_bytes) + card.cycles_s(own.latency_cycles)
    work_s = max(best_s - ending_s, power_s)
    family = _FAMILIES.get(name, "other matmul") if product.stored_share == 1 else "unmodelled"
    return Timing(family, launch_s + ending_s, work_s, dram_s > power_s), best


def assumed_plan(product: Gemm, card: Card) -> Plan:
    name = path(product, card)
    return _fastest(
        product, card, name, _plans(product, name, card.sm_count), Effects.MISALIGNMENT
    )[1]


@lru_cache(maxsize=4096)  # a page predicts the same products at every rerun
def gemm_timing(product: Gemm, card: Card, effects: Effects) -> Timing:
    """Short of misalignment, this is the same product in the kernel that aligned rows get."""
    name = path(product, card, aligned=effects < Effects.MISALIGNMENT)
    plans = _plans(product, name, card.sm_count)
    if effects < Effects.WAVES:
        plans = [_fastest(product, card, name, plans, Effects.WAVES)[1]]
    return _fastest(product, card, name, plans, effects)[0]
