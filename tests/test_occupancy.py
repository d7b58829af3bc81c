import json
import shutil
import subprocess
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import pytest

from perfcore.costmodel.occupancy import SM_LIMITS, occupancy
from perfcore.hardware import catalogue, local
from perfcore.sources import RecordedSource

KIB = 1024
FOLDERS = [Path("/usr/local/cuda"), Path(find_spec("triton").origin).parent / "backends/nvidia"]
HEADERS = [path for each in FOLDERS if (path := each / "include/cuda_occupancy.h").is_file()]
# It reads a case a line, and prints its blocks, or -1 for an architecture that it does not know.
CALCULATOR = """
#include <cstdio>
#include HEADER
int main() {
  cudaOccDeviceProp card; cudaOccFuncAttributes kernel; cudaOccDeviceState state; int threads;
  size_t shared;
  while (scanf("%d %d %d %zu %zu %d %d %zu", &card.computeMajor, &card.computeMinor,
               &card.maxThreadsPerMultiprocessor, &card.sharedMemPerMultiprocessor,
               &card.reservedSharedMemPerBlock, &threads, &kernel.numRegs, &shared) == 8) {
    card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = 32, card.numSms = 1, card.sharedMemPerBlock = 48 * 1024;
    card.sharedMemPerBlockOptin = card.sharedMemPerMultiprocessor - card.reservedSharedMemPerBlock;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN, kernel.maxDynamicSharedSizeBytes = shared;
    kernel.numBlockBarriers = 1;
    cudaOccResult result;
    if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, shared))
      puts("-1 0");
    else
      printf("%d %u\\n", result.activeBlocksPerMultiprocessor, result.limitingFactors & 15);
  }
}
"""
FACTORS = {"warps": 1, "registers": 2, "shared memory": 4, "blocks": 8}


@pytest.mark.parametrize(
    ("capability", "block", "blocks", "share", "limits"),
    [
        ((9, 0), (128, 32, 0), 16, 1, ["warps", "registers"]),
        ((9, 0), (128, 33, 0), 12, 0.75, ["registers"]),  # 33 are allocated as 40
        ((9, 0), (32, 16, 0), 32, 0.5, ["blocks"]),
        ((9, 0), (256, 168, 227 * KIB), 1, 0.125, ["registers", "shared memory"]),
        ((9, 0), (128, 32, 227 * KIB + 1), 0, 0, ["shared memory"]),
        ((8, 0), (96, 168, 0), 4, 0.1875, ["registers"]),  # three warps for each scheduler
        ((8, 0), (128, 32, 82 * KIB), 1, 0.0625, ["shared memory"]),  # 1 KiB more is the driver's
        ((8, 6), (1024, 32, 0), 1, 2 / 3, ["warps"]),
        ((8, 9), (32, 16, 0), 24, 0.5, ["blocks"]),
        ((7, 5), (256, 64, 32 * KIB), 2, 0.5, ["shared memory"]),
        ((7, 0), (1024, 65, 0), 0, 0, ["registers"]),
    ],
)
def test_worked_cases(capability, block, blocks, share, limits):
    found = occupancy(capability, *block)
    assert (found.blocks_per_sm, found.share, found.limited_by) == (blocks, share, limits)
    assert found.waves(3 * 108, 108) == (3 / blocks if blocks else None)


def test_every_catalogued_card_has_limits_and_no_other_borrows_them():
    assert {sheet.capability for sheet in catalogue.catalogue().values()} <= SM_LIMITS.keys()
    assert occupancy((13, 0), 128, 32, 0) is None


@pytest.mark.skipif(not (HEADERS and shutil.which("g++")), reason="needs cuda_occupancy.h and g++")
def test_it_agrees_with_nvidias_calculator(tmp_path):
    program = tmp_path / "calculator"
    build = ["g++", f'-DHEADER="{HEADERS[0]}"', "-xc++", "-", "-o", program]
    subprocess.run(build, input=CALCULATOR, text=True, check=True)
    threads = (1, 32, 33, 64, 96, 128, 160, 256, 384, 640, 1024, 1025)
    registers = (0, 16, 32, 33, 41, 64, 65, 80, 128, 129, 168, 169, 255)
    shared = [size * KIB + more for size in (0, 3, 7, 32, 49, 64, 99, 163, 227) for more in (0, 1)]
    cases = list(product(SM_LIMITS, threads, registers, shared))
    lines = [
        (*card, 32 * sm.warps, sm.shared_bytes, sm.reserved_bytes, *block)
        for card, *block in cases
        for sm in [SM_LIMITS[card]]
    ]
    given = "\n".join(" ".join(map(str, line)) for line in lines)
    printed = subprocess.run(program, input=given, text=True, capture_output=True, check=True)
    compared = set()
    for case, line in zip(cases, printed.stdout.splitlines(), strict=True):
        if not line.startswith("-1"):
            own = occupancy(*case)
            assert f"{own.blocks_per_sm} {sum(map(FACTORS.get, own.limited_by))}" == line, case
            compared.add(case[0])
    assert compared >= {card for card in SM_LIMITS if card <= (10, 0)}


@pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])
def test_it_agrees_with_the_profiler_on_a_card(gpu):
    """Kineto does not opt in to over 48 KiB of shared memory, and gives such kernels 0."""
    source, compared = RecordedSource(gpu), 0
    for profile in source.profiles("profiler").values():
        for event in json.loads(profile.trace)["traceEvents"]:
            if event.get("cat") == "kernel" and (seen := event["args"])["shared memory"] < 48 * KIB:
                x, y, z = seen["block"]
                block = x * y * z, seen["registers per thread"], seen["shared memory"]
                own = occupancy(source.device.capability, *block)
                filled = min(1, seen["blocks per SM"] / own.blocks_per_sm)
                expected = pytest.approx(100 * own.share * filled, abs=0.51)
                assert seen["est. achieved occupancy %"] == expected
                compared += 1
    assert compared > 50


@pytest.mark.gpu
def test_it_agrees_with_the_driver():
    import torch
    from cuda.bindings import driver

    from perfcore.kernels import _nvrtc
    from perfcore.measure.code import launches

    def answer(returned):
        assert returned[0] == driver.CUresult.CUDA_SUCCESS
        return returned[-1]

    device, attribute = local.find(), driver.CUfunction_attribute
    torch.zeros(1, device=device.address)  # makes the context current
    sm = SM_LIMITS[device.capability]
    tiles = [("_tiling.cu", f"tiled_kernel<fp32, {edge}, {edge}>") for edge in (1, 4, 8)]
    for file, name in [("_memory.cu", "chase_shared_kernel"), *tiles]:
        cubin = _nvrtc.compiled(file, name, device.capability)
        module = answer(driver.cuModuleLoadData(bytes(cubin.code)))
        function = answer(driver.cuModuleGetFunction(module, cubin.symbol_mapping[name]))
        read = launches.cuda_facts(file, name, device.capability)
        registers, static = read["registers"], read["shared_bytes"]
        for own, which in ((registers, "NUM_REGS"), (static, "SHARED_SIZE_BYTES")):
            asked = getattr(attribute, f"CU_FUNC_ATTRIBUTE_{which}")
            assert own == answer(driver.cuFuncGetAttribute(asked, function))
        most = sm.shared_bytes - sm.reserved_bytes - static
        opt_in = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        answer(driver.cuFuncSetAttribute(function, opt_in, most))
        for threads, dynamic in product((32, 96, 128, 256), (0, 5000, 20 * KIB, most // 2, most)):
            asked = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, dynamic)
            own = occupancy(device.capability, threads, registers, static + dynamic)
            assert own.blocks_per_sm == answer(asked), (name, threads, dynamic)
