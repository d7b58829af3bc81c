import pytest
import torch
from kernel_helpers import ON_GPU, assert_near, dtypes, halves, randn

from perfcore.kernels.matmul import matmul
from perfcore.kernels.tiles import TILE_SPEEDS

# The default is the Triton kernel too, except on a Hopper card.
either_kernel = pytest.mark.parametrize("plan", [None, ON_GPU("triton")])


@dtypes
@pytest.mark.parametrize("layout", ["nt", "nn"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (128, 256, 64), (257, 131, 77), (1100, 72, 8)]
)
@either_kernel
def test_matmul(m, n, k, layout, dtype, plan):
    a = randn(m, k, dtype=dtype)
    b = randn(n, k, dtype=dtype).T if layout == "nt" else randn(k, n, dtype=dtype)
    product = matmul(a, b, plan=plan)
    assert product.is_contiguous()
    assert_near(product, a.double() @ b.double())


@either_kernel
def test_matmul_takes_any_strides(plan):
    wide = randn(80, 200, dtype=torch.float16)
    for a in (wide[:, ::2], wide[:, 1:101], wide[:1, :100].expand(80, 100), wide[:, :100].T[:80].T):
        b = randn(a.shape[1], 48, dtype=torch.float16)
        assert_near(matmul(a, b, plan=plan), a.double() @ b.double())
        assert_near(matmul(b.T, a.T, plan=plan), b.double().T @ a.double().T)


@halves
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (200, 170, 150), (200, 168, 152), (256, 256, 128)]
)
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
        (lambda: matmul(randn(2, 2), randn(2, 2), plan="best"), "plan must be triton, special"),
        (lambda: matmul(randn(2, 2), randn(2, 2), plan="fitted"), "fp16 and bf16, not fp32"),
        (lambda: matmul(*[randn(2, 2).half()] * 2, plan="fitted", tma=False), "needs TMA"),
        (lambda: matmul(*[randn(2, 2).half()] * 2, plan="fitted", tile=(64, 64)), "tile or a plan"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
