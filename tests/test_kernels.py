"""Kernels against fp64 references: on the GPU where there is one, else in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F

from perfcore.kernels import matmul as matmul_module
from perfcore.kernels.attention import attention
from perfcore.kernels.gelu import gelu
from perfcore.kernels.matmul import matmul
from perfcore.kernels.sincos import sincos
from perfcore.kernels.softmax import softmax

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")  # exp, in the interpreter
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
dtypes = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def assert_near(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    error = (actual.double() - expected).norm() / expected.norm()
    assert error <= (tolerance or TOLERANCE[actual.dtype])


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


def test_matmul_on_a_card_without_tma(monkeypatch):
    monkeypatch.setattr(matmul_module, "hardware", lambda tensor: (108, (8, 0)))
    a, b = randn(200, 150, dtype=torch.float16), randn(170, 150, dtype=torch.float16).T
    assert_near(matmul(a, b), a.double() @ b.double())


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


@dtypes
@pytest.mark.parametrize("count", [1, 1023, 5000])
def test_pointwise(count, dtype):
    x = randn(count, 2, dtype=dtype)[:, 0] * 3
    assert_near(gelu(x), F.gelu(x.double(), approximate="tanh"))
    assert_near(sincos(x), torch.ones_like(x, dtype=torch.float64))


def test_gelu_at_the_extremes():
    x = torch.tensor([-1e4, -30.0, 0.0, 30.0, 1e4], device=DEVICE)
    assert gelu(x).tolist() == [0, 0, 0, 30, 1e4]


@pytest.mark.gpu
def test_gelu_reaches_past_two_to_the_31():
    x = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=DEVICE)
    assert gelu(x)[-8:].tolist() == pytest.approx([0.8412] * 8, abs=4e-3)


@dtypes
@pytest.mark.parametrize("shape", [(1, 1), (7, 1000), (2, 3, 4096)])
def test_softmax_with_large_logits(shape, dtype):
    x = randn(*shape, dtype=dtype) * 3 + 200
    assert_near(softmax(x), x.double().softmax(-1))


@dtypes
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "seq", "head_dim"), [(1, 1, 1, 64), (4, 2, 131, 64), (2, 1, 256, 40)]
)
def test_attention(heads, kv_heads, seq, head_dim, causal, dtype):
    q = randn(2, seq, heads, head_dim, dtype=dtype).transpose(1, 2) * 4
    k, v = (randn(2, kv_heads, seq, head_dim, dtype=dtype) for _ in "kv")
    expected = F.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=causal, enable_gqa=True
    )
    assert_near(attention(q, k, v, causal=causal), expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: matmul(randn(2, 3), randn(4, 2)), r"\(m, k\) and \(k, n\)"),
        (lambda: matmul(randn(2, 2), randn(2, 2, dtype=torch.float16)), "one dtype"),
        (lambda: gelu(randn(2, dtype=torch.int32)), "got torch.int32"),
        (lambda: gelu(randn(2).requires_grad_()), "no backward pass"),
        (lambda: softmax(randn(1, 40000)), "at most 32768"),
        (lambda: attention(randn(1, 3, 4, 16), *[randn(1, 2, 4, 16)] * 2), "divide heads"),
        (lambda: attention(randn(1, 1, 4, 16), *[randn(1, 1, 5, 16)] * 2), "kv_heads, seq"),
        (lambda: attention(*[randn(1, 1, 4, 512)] * 3), "head_dim ≤ 256"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
