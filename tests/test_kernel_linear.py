from dataclasses import replace

import pytest
import torch
from kernel_helpers import assert_near, dtypes, halves, quiet, randn

from perfcore.kernels._linear_int4 import POWERS
from perfcore.kernels.linear import linear
from perfcore.kernels.plans import INT4_RULE, RULES, Plan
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
    assert_near(linear(x, weight), x.double() @ weight.dequantize().double().T)


@halves
@pytest.mark.parametrize(
    ("tokens", "n", "k", "plan"),
    [
        (1, 1, 1, INT4_RULE),
        (3, 70, 2000, INT4_RULE),
        (70, 130, 256, INT4_RULE),
        (20, 64, 640, Plan(RULES[INT4_RULE][1], 4)),  # parts of 2, 2, 1 and no groups
    ],
)
def test_int4_on_tensor_cores(tokens, n, k, plan, dtype):
    x = randn(1, tokens, k, 2, dtype=dtype)[..., 0]
    weight = quantize(randn(n, k, dtype=dtype), 4)
    assert_near(linear(x, weight, plan=plan), x.double() @ weight.dequantize().double().T)


@pytest.mark.parametrize("dtype", POWERS, ids=str)
@pytest.mark.parametrize("place", [1, 16])
def test_a_field_read_as_a_float_unpacks_exactly(place, dtype):
    """The interpreter has no bf16, so torch does the kernel's multiply-add."""
    fields, (gain, unit) = torch.arange(16, dtype=torch.int16), POWERS[dtype]
    unpacked = (fields * place).view(dtype) * (gain / place) - 8 * unit
    assert (unpacked.double() / unit).tolist() == [*range(-8, 8)]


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
        (lambda: linear(randn(2), quantize(randn(2, 2), 8), plan=INT4_RULE), "4-bit weights"),
        (lambda: linear(randn(2), quantize(randn(2, 2), 4), plan=INT4_RULE), "not fp32"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
