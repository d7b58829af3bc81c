import pytest
import torch
import torch.nn.functional as F
from kernel_helpers import DEVICE, assert_near, dtypes, quiet, randn

from perfcore.kernels.gelu import gelu
from perfcore.kernels.gelu_cuda import gelu_cuda
from perfcore.kernels.rmsnorm import rmsnorm
from perfcore.kernels.sincos import sincos
from perfcore.kernels.softmax import softmax

pytestmark = quiet
gelus = pytest.mark.parametrize("kernel", [gelu, pytest.param(gelu_cuda, marks=pytest.mark.gpu)])
rows = pytest.mark.parametrize("shape", [(1, 1), (7, 1000), (2, 3, 4096)])


@gelus
@dtypes
@pytest.mark.parametrize("count", [1, 1023, 5000])
def test_gelu(count, dtype, kernel):
    both = randn(2 * count, dtype=dtype) * 3
    for x in (both[:count], both[::2], both[1:]):
        assert_near(kernel(x), F.gelu(x.double(), approximate="tanh"))


@gelus
def test_gelu_at_the_extremes(kernel):
    x = torch.tensor([-1e4, -30.0, 0.0, 30.0, 1e4], device=DEVICE)
    assert kernel(x).tolist() == [0, 0, 0, 30, 1e4]


@dtypes
@pytest.mark.parametrize("count", [1, 1023, 5000])
def test_sincos(count, dtype):
    x = randn(count, 2, dtype=dtype)[:, 0] * 3
    assert_near(sincos(x), torch.ones_like(x, dtype=torch.float64))


@dtypes
@rows
def test_softmax_with_large_logits(shape, dtype):
    x = (randn(*shape, 2, dtype=dtype) * 3 + 200)[..., 0]
    assert_near(softmax(x), x.double().softmax(-1))


@dtypes
@rows
def test_rmsnorm_where_squares_would_overflow_fp16(shape, dtype):
    x, weight = (
        (randn(*shape, 2, dtype=dtype) * 1000)[..., 0],
        randn(shape[-1], 2, dtype=dtype)[:, 0],
    )
    assert_near(rmsnorm(x, weight), F.rms_norm(x.double(), shape[-1:], weight.double(), 1e-6))


def test_rmsnorm_adds_its_epsilon():
    x, weight = randn(3, 100), randn(100)
    assert_near(rmsnorm(x, weight, 2), F.rms_norm(x.double(), (100,), weight.double(), 2))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: gelu(randn(2, dtype=torch.int32)), "got torch.int32"),
        (lambda: gelu(randn(2).requires_grad_()), "no backward pass"),
        (lambda: gelu_cuda(torch.ones(2)), "needs a CUDA tensor"),
        (lambda: softmax(randn(1, 40000)), "at most 32768"),
        (lambda: softmax(randn(1, 1).expand(2**31, 1)), "fewer than 2³¹ rows"),
        (lambda: rmsnorm(randn(2, 3), randn(2)), "one weight for each element"),
        (lambda: rmsnorm(randn(2, 3), randn(3, dtype=torch.float16)), "one dtype"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
