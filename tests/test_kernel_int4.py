"""The int4 layer's CUDA C++ kernels: their rule, their machine code and their results."""

from random import Random

import pytest
import torch
from kernel_helpers import assert_near, on_hopper, randn
from test_thread_kernels import machine_code

from perfcore.kernels import _nvrtc
from perfcore.kernels._linear_int4 import launch_int4
from perfcore.kernels.int4_plans import STEP, TILES, Int4Plan, Int4Tile, int4_plan
from perfcore.kernels.linear import linear
from perfcore.kernels.quantize import quantize

SM_SHARED_BYTES, RESERVED_BYTES = 228 * 1024, 1024  # the second for each block


def layer(m, n, k, dtype=torch.bfloat16):
    """Each group of weights has a size of its own, so that a wrong scale shows."""
    sizes = (randn(n, -(-k // 128)) / 2).exp().repeat_interleave(128, dim=1)[:, :k]
    return randn(m, k, dtype=dtype), quantize((randn(n, k) * sizes / 50).to(dtype), 4)


def exact(x, weight):
    return x.double() @ weight.dequantize().double().T


@pytest.mark.parametrize(
    ("shape", "plan"),
    [
        ((1, 14336, 4096), Int4Plan(Int4Tile(4, 16, 4, 0, 8))),  # 7 blocks on each SM
        ((4, 1024, 18944), Int4Plan(Int4Tile(4, 16, 25, 0, 1))),  # 32 warps would take 3 steps too
        ((16, 4096, 14336), Int4Plan(TILES[0], 2)),  # 32 clusters of 4 would not fit at once
        ((64, 11008, 12288), Int4Plan(TILES[8], 2)),
    ],
)
def test_the_plans_of_known_layers(shape, plan):
    assert int4_plan(*shape, 132) == plan


def test_any_shape_gets_a_plan_that_its_kernel_can_run():
    rng = Random(0)
    for _ in range(500):
        m, n, k = (round(2 ** rng.uniform(0, top)) for top in (8, 20, 16))
        k *= rng.choice((1, 128))
        tile, split = int4_plan(m, n, k, rng.choice((8, 114, 132)))
        assert split <= -(-k // STEP)
        if tile in TILES:
            assert split > 1 or tile.ways == 1
        else:
            assert m <= tile.tokens and n >= tile.rows and k % 128 == 0 and 1 <= tile.warps <= 32


def test_tma_can_address_a_single_row_of_weights_with_any_stride(monkeypatch):
    launched = []
    monkeypatch.setattr(_nvrtc, "launch", lambda *arguments, **_: launched.extend(arguments))
    x, weight = layer(8, 1, 128)
    words = weight.words.as_strided((1, 16), (1, 1))
    launch_int4(x, words, weight.scales, x.new_empty(8, 1), int4_plan(8, 1, 128, 132))
    maps = [each for each in launched if isinstance(each, _nvrtc.TensorMap)]
    assert [each.tensor.stride() for each in maps] == [(128, 1), (16, 1)]


@pytest.mark.parametrize("tile", TILES, ids=str)
def test_a_tiles_blocks_fit_on_an_sm(tile):
    assert tile.blocks_per_sm * (tile.shared_bytes + RESERVED_BYTES) <= SM_SHARED_BYTES


@pytest.mark.parametrize(
    ("dtype", "tile"),
    [
        ("bf16", TILES[8]),  # which has the fewest registers to spare
        *(pytest.param(d, t, marks=pytest.mark.long) for d in ("fp16", "bf16") for t in TILES),
    ],
)
def test_wgmma_is_waited_for_once_a_group_and_nothing_spills(dtype, tile, tmp_path):
    name = f"int4_many_tokens_kernel<{dtype}, {', '.join(map(str, tile))}>"
    code = "\n".join(map(str, machine_code("_int4_many_tokens.cu", name, (9, 0), tmp_path)))
    assert [code.count(each) for each in ("HGMMA", "WARPGROUP.DEPBAR", "STL")] == [16, 2, 0]


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_a_steps_loads_are_all_in_flight_together(dtype, tmp_path):
    name = f"int4_few_tokens_kernel<{dtype}>"
    code = [str(line) for line in machine_code("_int4_few_tokens.cu", name, (9, 0), tmp_path)]
    products = [at for at, line in enumerate(code) if "HMMA" in line]
    assert len(products) == 16
    assert not any("LDG" in line for line in code[products[0] : products[-1]])
    assert not any("STL" in line for line in code)


@on_hopper
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_each_tile_and_split_on_a_ragged_layer(tile):
    dtype = torch.float16 if TILES.index(tile) % 3 == 1 else torch.bfloat16
    cases = [(tile.ways, 3, 301, 3203), (4, -5, 450, 2688), (8, 0, 77, 1500)]  # 6 steps for 8 parts
    for split, more_tokens, n, k in cases:
        x, weight = layer(tile.tokens + more_tokens, n, k, dtype)
        y = x.new_full((len(x) + 1, n), torch.nan)
        launch_int4(x, weight.words, weight.scales, y, Int4Plan(tile, split))
        assert_near(y[:-1], exact(x, weight))
        assert y[-1].isnan().all()


@on_hopper
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 16, 128), (2, 17, 384), (3, 1001, 11136), (4, 70001, 640), (4, 4096, 14336)]
)
def test_few_tokens(shape, dtype):
    x, weight = layer(*shape, dtype)
    assert_near(linear(x, weight), exact(x, weight))


@on_hopper
@pytest.mark.parametrize("tokens", [1, 16])
def test_a_graph_repeats_its_bits_and_waits_for_the_kernel_that_writes_its_weights(tokens):
    """One call's result is the next one's input, or its words."""
    n = k = 4096
    x, weight = layer(tokens, n, k)
    source, target = layer(512, 8192, 512)

    def chain(between):
        words = linear(source, target)  # as many bytes as `weight.words`
        between()
        written = type(weight)(words.view(torch.int32).view(n, -1), weight.scales, 4, k)
        y = linear(x, written)
        between()
        return linear(y, weight)

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = chain(lambda: None)
    for _ in range(10):
        source.neg_()
        graph.replay()
    assert torch.equal(replayed, expected)


@on_hopper
@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("size", [1e-15, 1e12])
def test_tiny_and_huge_values(size, tokens):
    x, weight = (randn(rows, 256, dtype=torch.bfloat16) * size for rows in (tokens, 32))
    weight = quantize(weight, 4)
    assert_near(linear(x, weight).double() / size**2, exact(x, weight) / size**2, 8e-3)
