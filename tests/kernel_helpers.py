"""What the kernel tests share. They run on a GPU where there is one, else in the interpreter."""

from functools import partial

import fast_interpreter
import pytest
import torch

fast_interpreter.install()

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
ON_GPU = partial(
    pytest.param, marks=pytest.mark.gpu
)  # too slow for the interpreter, or wrong there
BF16 = ON_GPU(torch.bfloat16)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
halves = pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
# The interpreter computes with NumPy, which warns of what masks then discard.
quiet = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def on_hopper(test):
    absent = DEVICE == "cpu" or torch.cuda.get_device_capability() != (9, 0)
    return pytest.mark.gpu(pytest.mark.skipif(absent, reason="needs Hopper")(test))


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.detach().double() - expected).norm() / expected.norm().clamp(min=1e-30))


def assert_near(actual, expected, tolerance=None):
    assert error(actual, expected) <= (tolerance or TOLERANCE[actual.dtype])
