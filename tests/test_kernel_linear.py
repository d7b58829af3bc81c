from dataclasses import replace

import pytest
import torch
from kernel_helpers import assert_near, dtypes, quiet, randn

from perfcore.kernels.linear import linear
from perfcore.kernels.quantize import quantize

pytestmark = quiet
widths = pytest.mark.parametrize("bits", [4, 8])


@widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_weight_moves_by_at_most_half_a_step(dtype, bits):
    weight = randn(5, 300, dtype=dtype)
    weight[0], weight[1] = 0, weight[1] / 1e5
    packed = quantize(weight, bits)
    steps = packed.scales.float().repeat_interleave(128, dim=1)[:, :300]
    assert ((packed.dequantize() - weight).abs() <= 0.501 * steps).all()
    assert steps[2, 0].item() == pytest.approx(
        weight[2, :128].abs().max().item() / (2 ** (bits - 1) - 1), rel=0.02
    )
    assert packed.words.nbytes == 5 * 384 * bits // 8


@widths
@dtypes
@pytest.mark.parametrize(
    ("tokens", "n", "k"), [(1, 1, 1), (1, 37, 4500), (3, 16, 256), (5, 37, 300), (40, 20, 256)]
)
def test_linear(tokens, n, k, dtype, bits):
    x, weight = (
        randn(1, tokens, k, 2, dtype=dtype)[..., 0],
        quantize(randn(k, n, dtype=dtype).T, bits),
    )
    expected = x.double() @ weight.dequantize().double().T
    # The interpreter has only the simple kernel.
    for simple in (False, True) if x.is_cuda else [False]:
        assert_near(linear(x, weight, simple=simple), expected)


@widths
@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(14336, 4096), (4096, 14336), (8195, 1000)])
def test_a_models_layers(n, k, bits):
    x, weight = randn(k, dtype=torch.bfloat16), quantize(randn(n, k, dtype=torch.bfloat16), bits)
    assert_near(linear(x, weight), weight.dequantize().double() @ x.double())


@widths
@pytest.mark.parametrize("size", [1e-15, 1e12])
def test_tiny_and_huge_values(size, bits):
    x, weight = randn(1, 256) * size, quantize(randn(8, 256) * size, bits)
    assert_near(linear(x, weight) / size**2, x.double() @ weight.dequantize().double().T / size**2)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quantize(randn(2, 2), 3), "4 or 8 bits"),
        (lambda: quantize(randn(2), 4), "needs a matrix"),
        (lambda: quantize(randn(2, 2) / 0, 4), "finite weights"),
        (lambda: replace(quantize(randn(2, 2), 4), bits=8), "not what quantize makes"),
        (lambda: linear(randn(2), randn(2, 2)), "a weight from quantize"),
        (lambda: linear(randn(3), quantize(randn(2, 2), 4)), r"x as \(..., 2\)"),
        (lambda: linear(randn(2).half(), quantize(randn(2, 2), 4)), "one dtype"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
