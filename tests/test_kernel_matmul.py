import pytest
import torch
from kernel_helpers import assert_near, dtypes, halves, randn

from perfcore.kernels.matmul import matmul
from perfcore.kernels.plans import MATMUL_RULES, Plan, best_plan, most_parts, plans
from perfcore.kernels.tiles import TILE_SPEEDS


@dtypes
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (128, 256, 64), (257, 131, 77), (1100, 72, 8)]
)
def test_matmul(m, n, k, layout, dtype):
    a = randn(m, k, dtype=dtype)
    b = randn(n, k, dtype=dtype).T if layout == "nt" else randn(k, n, dtype=dtype)
    product = matmul(a, b)
    assert product.is_contiguous()
    assert_near(product, a.double() @ b.double())


def test_matmul_takes_any_strides():
    wide = randn(80, 200, dtype=torch.float16)
    for a in (wide[:, ::2], wide[:, 1:101], wide[:1, :100].expand(80, 100), wide[:, :100].T[:80].T):
        b = randn(a.shape[1], 48, dtype=torch.float16)
        assert_near(matmul(a, b), a.double() @ b.double())


@halves
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (200, 170, 150), (256, 256, 128)])
def test_matmul_as_on_a_card_without_tma(m, n, k, dtype):
    a, b = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype).T
    assert_near(matmul(a, b, tma=False), a.double() @ b.double())


@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize("n", [520, 515])
@pytest.mark.parametrize("tile", TILE_SPEEDS, ids=str)
@pytest.mark.grid
def test_every_tile_shape(tile, n, tma):
    a, b = randn(300, 130, dtype=torch.float16), randn(n, 130, dtype=torch.float16).T
    assert_near(matmul(a, b, tile=tile, tma=tma), a.double() @ b.double())


@halves
@pytest.mark.parametrize(
    ("layout", "n", "split"), [("nt", 392, 1), ("nn", 203, 1), ("nt", 67, 3), ("nn", 80, 4)]
)
@pytest.mark.parametrize("tile", MATMUL_RULES["fitted"], ids=lambda tile: f"{tile.m}x{tile.n}")
@pytest.mark.grid
def test_every_plan(tile, layout, n, split, dtype):
    """With several tiles for each program, and a last part that is short or empty."""
    m, k = tile.m + 5, 300
    a = randn(m, k, dtype=dtype)
    b = randn(n, k, dtype=dtype).T if layout == "nt" else randn(k, n, dtype=dtype)
    plan = Plan(tile, min(split, most_parts(tile)))
    assert_near(matmul(a, b, plan=plan), a.double() @ b.double())


@halves
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (3, 50, 4001)])
def test_a_rule_gives_the_same_bits_every_time(m, n, k, dtype):
    a, b = randn(m, k, dtype=dtype), randn(n, k, dtype=dtype).T
    product = matmul(a, b, plan="fitted")
    assert_near(product, a.double() @ b.double())
    assert torch.equal(product, matmul(a, b, plan="fitted"))


@pytest.mark.gpu
def test_split_products_in_graphs_on_two_streams_keep_their_own_sums():
    a, b = randn(2, 8, 8192, dtype=torch.bfloat16), randn(512, 8192, dtype=torch.bfloat16).T
    expected = [matmul(each, b, plan="fitted") for each in a]
    graphs, products = [torch.cuda.CUDAGraph() for _ in a], []
    for graph, each in zip(graphs, a, strict=True):
        with torch.cuda.graph(graph):
            products.append(matmul(each, b, plan="fitted"))
    streams = [torch.cuda.Stream() for _ in a]
    for _ in range(20):
        a.neg_()  # so that a sum of the last replay's parts would be wrong
        expected = [-each for each in expected]
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for product, right in zip(products, expected, strict=True):
            assert_near(product, right.double())


@pytest.mark.parametrize(
    ("rule", "shape", "tile", "splits"),
    [
        ("split_k", (128, 1024, 7168), (64, 64), True),
        ("narrow", (8, 2560, 12288), (16, 64), True),
        ("narrow", (8, 4096, 768), (16, 64), False),
        ("fitted", (1536, 1536, 1536), (128, 160), False),  # 120 tiles on 132 SMs
        ("fitted", (4096, 4096, 4096), (128, 256), False),
    ],
)
def test_the_rules_fill_an_h100(rule, shape, tile, splits):
    plan = best_plan(rule, *shape, 132)
    assert (plan.tile[:2], plan.split > 1) == (tile, splits)


def test_no_part_of_a_split_is_empty():
    for k in range(1, 3000, 61):
        for tile, split in plans("fitted", 8, 64, k, 132):
            assert (split - 1) * -(-k // (split * tile.k)) * tile.k < k


def test_matmul_tf32():
    a, b = randn(130, 70), randn(90, 70).T
    assert_near(matmul(a, b, tf32=True), a.double() @ b.double(), 3e-3)


@pytest.mark.gpu
def test_matmul_fp8_gives_bf16():
    a, b = randn(300, 200, dtype=torch.float8_e4m3fn), randn(150, 200, dtype=torch.float8_e4m3fn).T
    product = matmul(a, b)
    assert product.dtype == torch.bfloat16
    assert_near(product, a.double() @ b.double())


def test_an_empty_sum_is_zero():
    assert matmul(randn(3, 0), randn(0, 2)).tolist() == [[0, 0]] * 3


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: matmul(randn(2, 3), randn(4, 2)), r"\(m, k\) and \(k, n\)"),
        (lambda: matmul(randn(2, 2), randn(2, 2, dtype=torch.float16)), "one dtype"),
        (lambda: matmul(randn(1, 1).expand(2**31, 1), randn(1, 1)), "at most 2,147,483,392"),
        (lambda: matmul(randn(2, 2), randn(2, 2), tile=128), "tile must be one of"),
        (lambda: matmul(randn(2, 2), randn(2, 2), tile=(64, 64)), "has one tile"),
        (lambda: matmul(randn(2, 2), randn(2, 2), tf32=True, tile=(128, 256)), "shared memory"),
        (lambda: matmul(randn(2, 2), randn(2, 2), plan="best"), "plan must be split_k, narrow"),
        (lambda: matmul(randn(2, 2), randn(2, 2), plan="fitted"), "fp16 and bf16, not fp32"),
        (lambda: matmul(*[randn(2, 2).half()] * 2, plan="fitted", tma=False), "Hopper only"),
        (lambda: matmul(randn(2, 2), randn(2, 2), plan="fitted", tile=(64, 64)), "tile or a plan"),
        (lambda: matmul(*[randn(2, 2)] * 2, plan=Plan(MATMUL_RULES["fitted"][0], 2)), "1 to 1"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
