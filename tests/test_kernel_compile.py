"""Every kernel compiles for Ampere, Ada and Hopper, and fits that card's shared memory.

`make test` compiles each kernel in its largest blocks, for the card with the least shared memory,
and for Hopper where it has a path of its own. `make test-long` compiles every tile for all three.
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from perfcore.kernels import _nvrtc

# The most that one block may use, from the CUDA programming guide's table of compute capabilities.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
HOPPER_ONLY = {"_matvec_kernel", "_matmul_tma_kernel", "_pad_kernel"}
TESTS = Path(__file__).parent
LONG = bool(os.environ.get("PERFCORE_LONG_TESTS"))
TARGETS = list(SHARED_BYTES) if LONG else [89, 90]


def compile_for(target):
    command = [sys.executable, str(TESTS / "compile_kernels.py"), str(target)]
    command += ["all"] if LONG else []
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def runs():
    with ThreadPoolExecutor() as pool:
        return dict(zip(TARGETS, pool.map(compile_for, TARGETS), strict=True))


@pytest.mark.parametrize("target", TARGETS)
def test_triton_kernels(runs, target):
    assert runs[target].returncode == 0, runs[target].stderr[-3000:]
    compiled = [json.loads(line) for line in runs[target].stdout.splitlines()]
    assert [each for each in compiled if each[2] > SHARED_BYTES[target]] == []
    source = "".join(path.read_text("utf-8") for path in TESTS.parent.glob("kernels/*.py"))
    names = {each[1] for each in compiled}
    if target == 90 and not LONG:
        assert names > HOPPER_ONLY
    else:
        left_out = set(re.findall(r"def (_\w+_kernel)\(", source)) - names
        assert left_out == (set() if target == 90 else HOPPER_ONLY)


@pytest.mark.parametrize("target", SHARED_BYTES)
@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_cuda_kernel(dtype, target):
    name = f"gelu_kernel<{dtype}>"
    cubin = _nvrtc.compiled("gelu.cu", name, divmod(target, 10))
    assert cubin.symbol_mapping[name] in bytes(cubin.code)
