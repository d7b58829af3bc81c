"""The thread-level CUDA C++ kernels without a GPU: their results, and their machine code."""

import re
import shutil
import subprocess
from collections import Counter
from dataclasses import replace

import pytest
import triton
from cuda_on_host import OnHost
from helpers import point

from perfcore.experiments import latency, working_set
from perfcore.experiments.spec import Case
from perfcore.hardware import local
from perfcore.kernels import _nvrtc
from perfcore.kernels._thread_shapes import LOADS_IN_FLIGHT, PATHS
from perfcore.measure.check import check
from perfcore.workloads import factory
from perfcore.workloads.base import WrongResultError

HOST = replace(local.cpu(), sm_count=2, l2_bytes=2**16)
AMPERE = pytest.param((8, 0), marks=pytest.mark.long)
cards = pytest.mark.parametrize("capability", [AMPERE, (9, 0)], ids=str)


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_nvrtc, "launch", OnHost(tmp_path_factory.mktemp("kernels")))
        patch.setattr(working_set, "_LEAST_READ_BYTES", 2**20)
        yield


@pytest.mark.parametrize(
    ("experiment", "given"),
    [
        ("working_set", {"size_bytes": 4100}),
        ("working_set", {"size_bytes": 300_001}),
        ("latency", {"size_bytes": 1300}),
        ("latency", {"size_bytes": 32_700}),
        ("coalescing", {"elements": 2**20 + 1, "stride": 3}),
        ("tiling", {"size": 1, "tile": 3, "dtype": "fp32"}),
        ("tiling", {"size": 53, "tile": 3, "dtype": "fp32"}),
        ("divergence", {"threads": 1025, "steps": 33, "branches": 32}),
        ("divergence", {"threads": 1100, "steps": 4000, "branches": 3}),
    ],
)
def test_each_variant_passes_its_check_and_a_wrong_result_would_not(on_host, experiment, given):
    where = point(experiment, HOST, **given)
    for variant in where.variants:
        workload = factory.build(experiment, Case(where.params, variant, HOST))
        call = workload.bind(inputs := workload.inputs())
        for _ in range(2):
            output = call()
            assert (check(workload, inputs, output) or 0) < 2e-5
        output[1 if experiment == "latency" else 0] += 128
        with pytest.raises(WrongResultError):
            check(workload, inputs, output)


def test_a_chase_goes_on_from_where_the_last_one_stopped(on_host):
    params = point("latency", HOST, size_bytes=128 * (latency.HOPS + 5)).params
    workload = factory.build("latency", Case(params, "skip_l1", HOST))
    call = workload.bind(workload.inputs())
    first, second = call(), call()
    assert first[0] != first[1] == second[0] != second[1]
    assert workload.details() == {"latency_cycles": 2**20 / latency.HOPS}  # the stand-in's tick


def machine_code(file, name, capability, tmp_path):
    """Each instruction's name and operands, in order."""
    cubin, path = _nvrtc.compiled(file, name, capability), tmp_path / "kernel.cubin"
    path.write_bytes(bytes(cubin.code))
    command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", str(path)]
    text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    own = text.partition(f"\n.text.{cubin.symbol_mapping[name].decode()}:")[2].split(".section")[0]
    return re.findall(r"\*/\s+(?:@!?U?P\d )?([A-Z][\w.]*)([^;]*);", own)


def counts(code):
    return Counter(name.partition(".")[0] for name, _ in code)


@cards
def test_the_compiler_keeps_every_branch_apart(capability, tmp_path):
    found = counts(machine_code("_branching.cu", "branching_kernel", capability, tmp_path))
    assert found["CALL"] == found["RET"] == PATHS
    assert found["FFMA"] >= 32 * PATHS


@cards
@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("chase_shared_kernel", "LDS"),
        ("chase_kernel<false>", "LDG.E.64.STRONG.SM"),
        ("chase_kernel<true>", "LDG.E.64.STRONG.GPU"),
    ],
)
def test_each_hop_is_one_load_between_the_two_clock_readings(name, load, capability, tmp_path):
    code = machine_code("_memory.cu", name, capability, tmp_path)
    start, stop = (index for index, (_, operands) in enumerate(code) if "SR_CLOCKLO" in operands)
    timed = [name for name, _ in code[start:stop]]
    assert timed.count(load) >= 16
    assert not {name for name in timed if re.match("LDG|LDS|LD$|ST", name)} - {load}
    assert len(timed) < 3 * timed.count(load)  # no address arithmetic for each hop


@cards
def test_reads_are_as_wide_and_as_many_as_the_models_take_them_to_be(capability, tmp_path):
    def loads(name):
        code = machine_code("_memory.cu", name, capability, tmp_path)
        return [name for name, _ in code if name.startswith("LDG")]

    assert set(loads("reread_kernel")) == {"LDG.E.128.STRONG.GPU"}  # past L1
    assert loads("strided_kernel") == LOADS_IN_FLIGHT * ["LDG.E.CONSTANT"]


@cards
@pytest.mark.parametrize(
    ("dtype", "rows", "cols"), [("fp16", 1, 1), ("bf16", 1, 4), ("fp32", 4, 4), ("fp16", 8, 8)]
)
@pytest.mark.grid
def test_a_tile_stays_in_registers_and_loads_what_its_formula_says(
    dtype, rows, cols, capability, tmp_path
):
    name = f"tiled_kernel<{dtype}, {rows}, {cols}>"
    found = counts(machine_code("_tiling.cu", name, capability, tmp_path))
    assert found["LDG"] * rows * cols == found["FFMA"] * (rows + cols) > 0
    assert not found["LDL"] and not found["STL"]
