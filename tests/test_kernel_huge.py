"""Tensors of more than 2³¹ elements, checked at their far end, where 32-bit offsets would wrap."""

import pytest
import torch
import torch.nn.functional as F
from kernel_helpers import assert_near

from perfcore.kernels.attention import attention
from perfcore.kernels.decode import decode_attention
from perfcore.kernels.gelu import gelu
from perfcore.kernels.gelu_cuda import gelu_cuda
from perfcore.kernels.linear import linear
from perfcore.kernels.matmul import matmul
from perfcore.kernels.quantize import QuantizedWeight
from perfcore.kernels.rmsnorm import rmsnorm
from perfcore.kernels.softmax import softmax

pytestmark = [pytest.mark.gpu, pytest.mark.alone]
paths = pytest.mark.parametrize("tma", [True, False])


@pytest.fixture(autouse=True)
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 32 * 2**30:
        pytest.skip("needs 32 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def test_pointwise_and_rows():
    x, weight = randn(2**19 + 3, 4096), randn(4096)
    last = x[-4:].double()
    for kernel in (gelu, gelu_cuda):
        assert_near(kernel(x)[-4:], F.gelu(last, approximate="tanh"))
    assert_near(softmax(x)[-4:], last.softmax(-1))
    assert_near(rmsnorm(x, weight)[-4:], F.rms_norm(last, (4096,), weight.double(), 1e-6))


@pytest.mark.parametrize("path", [{}, {"plan": "triton"}, {"tma": False}], ids=str)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(50000, 50000, 64), (50001, 50001, 64), (50001, 64, 50001)]
)
def test_matmul(m, n, k, path):
    a, b = randn(m, k), randn(n, k).T
    assert_near(matmul(a, b, **path)[-4:], a[-4:].double() @ b.double())


@paths
def test_attention_and_its_gradients(tma):
    x = randn(2**14 + 1, 4, 256, 128).requires_grad_()
    last = x[-1:].detach().double().requires_grad_()
    q, last_q = x * 0.25, last * 0.25
    out = attention(q, x, x, True, tma=tma)
    expected = F.scaled_dot_product_attention(last_q, last, last, is_causal=True)
    assert_near(out[-1:], expected.detach())
    exact = torch.autograd.grad(expected, (last_q, last), last.detach())
    for own, gradient in zip(torch.autograd.grad(out, (q, x), x.detach()), exact, strict=True):
        assert_near(own[-1:], gradient, 0.05)


def test_decode_attention():
    q, cache = randn(65, 32, 128), randn(65, 8, 2**15, 128)
    last = cache[-1:].double()
    expected = F.scaled_dot_product_attention(q[-1:, :, None].double(), last, last, enable_gqa=True)
    assert_near(decode_attention(q, cache, cache)[-1], expected[0, :, 0])
    pages = torch.tensor([[64]], device="cuda")
    assert_near(decode_attention(q[-1:], cache, cache, pages=pages), expected[:, :, 0])


@pytest.mark.parametrize("tokens", [1, 5])
def test_linear(tokens):
    n, k = 2**19 + 8, 2**14
    words = torch.randint(-(2**31), 2**31, (n, k // 4), dtype=torch.int32, device="cuda")
    scales, x = randn(n, k // 128), randn(tokens, k)
    last = QuantizedWeight(words[-16:], scales[-16:], 8, k).dequantize().double()
    assert_near(linear(x, QuantizedWeight(words, scales, 8, k))[:, -16:], x.double() @ last.T)
