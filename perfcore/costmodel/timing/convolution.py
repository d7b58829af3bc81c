"""A convolution as an implicit GEMM, which gathers its tiles from the image as it goes.

A tile takes the longer of its arithmetic and its loads, one slice of one tap's channels at a time.
Few channels leave most of a slice or a tile empty. cuDNN is assumed to choose the fastest tile.
"""

from perfcore.costmodel.card import Card
from perfcore.costmodel.kernels import Effects, ImplicitGemm, Timing, overlapped
from perfcore.dtypes import DTYPES

_TILES = ((256, 128), (128, 256), (128, 128), (256, 64), (64, 256), (128, 64), (64, 64), (256, 32))
_SLICE_BYTES = 64
_OVERLAP = 8  # of arithmetic and loads, which a deep pipeline hides behind each other
_LEAST_SLICES = 16  # that a program keeps, where K is split


def convolution_timing(
    kernel: ImplicitGemm, unit: str, traffic_bytes: float, card: Card, effects: Effects
) -> Timing:
    kind, m, n, k, taps, groups, splits_k = kernel
    constants, own, sms = card.constants, card.fit.convolution[kind], card.sm_count
    element_bytes, padded = DTYPES[unit].bytes, effects >= Effects.PADDING
    depth = _SLICE_BYTES // element_bytes
    slices = taps * (-(-k // depth) if padded else k / depth)
    math_s = 2 * depth * sms / constants[f"{unit}_flops_per_s"]
    load_s = card.cycles_s(_SLICE_BYTES / (constants["tile_load_bytes_per_cycle"] * own.load_share))

    def tiled_s(tile_m: int, tile_n: int) -> float:
        area = tile_m * tile_n
        tiles = groups * (-(-m // tile_m) * -(-n // tile_n) if padded else m * n / area)
        split = 1.0
        if splits_k:  # into as many parts as fill the last wave, where there are few
            split = max(
                min((sms if 2 * tiles <= sms else 4 * sms) // tiles, slices / _LEAST_SLICES), 1
            )
        waves = -(-tiles * split // sms) if effects >= Effects.WAVES else tiles * split / sms
        feed_s = (tile_m + tile_n) * load_s + card.cycles_s(own.slice_cycles)
        slice_s = overlapped(area * math_s, feed_s, _OVERLAP)
        return waves * (slices / split * slice_s + card.cycles_s(own.tile_cycles))

    sm_s = min(tiled_s(*tile) for tile in _TILES)
    dram_s = traffic_bytes / (constants["dram_bytes_per_s"] * own.bandwidth_share)
    launch_s = card.start_s(traffic_bytes) + card.cycles_s(own.latency_cycles)
    work_s = overlapped(sm_s, dram_s, own.dram_overlap)
    return Timing(kind.partition(":")[0], launch_s, work_s, dram_s > sm_s)
