"""Compiling a sweep's kernels side by side."""

from types import SimpleNamespace

import pytest
import torch
from helpers import point

from perfcore import sources
from perfcore.experiments.matmul import plan_of
from perfcore.experiments.spec import Case
from perfcore.kernels import _nvrtc
from perfcore.kernels._matmul_hopper import kernel_name
from perfcore.measure import compiling

H100 = sources.predicted("h100-sxm").device


@pytest.fixture(autouse=True)
def nothing_compiled(monkeypatch):
    monkeypatch.setattr(compiling, "_compiled", set())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)


def with_cores(monkeypatch, cores):
    monkeypatch.setattr(compiling.host, "cores", lambda: SimpleNamespace(amount=cores))


@pytest.mark.parametrize(("cores", "most_waits"), [(4, 5), (16, 2)])
def test_a_sweep_waits_for_nvrtc_a_few_times(monkeypatch, cores, most_waits):
    names, stages = [], []
    with_cores(monkeypatch, cores)
    monkeypatch.setattr(_nvrtc, "compiled", lambda _, name, __: names.append(name))
    for size in (4096, *range(256, 6657, 128)):
        case = point("matmul", H100, ["cuda"], m=size, n=size, k=size)
        compiling.compile_ahead(case, H100, stages.append)
        assert kernel_name("bf16", plan_of(Case(case.params, "cuda", H100)), True, False) in names
    assert len(stages) <= most_waits and len(names) == len(set(names))


@pytest.mark.parametrize(
    ("experiment", "variants", "given", "count"),
    [
        ("matmul", ("torch", "triton"), {}, 4),
        ("matmul", ("triton",), {"dtype": "tf32"}, 3),
        ("matmul", ("triton",), {"dtype": "fp32"}, 0),
        ("matmul", ("triton_64x64", "triton_pointers"), {"n": 1001}, 1),
        ("attention", ("naive", "cudnn", "triton", "cuda"), {}, 2),
        ("fusion", ("triton", "cuda"), {}, 0),
    ],
)
def test_which_variants_are_compiled_ahead(experiment, variants, given, count):
    case = point(experiment, H100, variants, **given)
    assert len(compiling.wanted(case, H100, 16)) == count


@pytest.mark.parametrize(("cores", "tries"), [(2, 0), (4, 8)])
def test_a_failure_is_left_to_its_variant_and_few_cores_compile_nothing(monkeypatch, cores, tries):
    tried = []
    with_cores(monkeypatch, cores)
    monkeypatch.setattr(_nvrtc, "compiled", lambda *given: tried.append(given) or 1 / 0)
    for _ in range(2):
        compiling.compile_ahead(point("matmul", H100, ["cuda"]), H100, print)
    assert len(tried) == tries
