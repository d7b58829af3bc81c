"""What `perfcore doctor` tries in a child process, where a broken library can do no harm.

Each returns what worked, or raises.
"""

from collections.abc import Callable

from perfcore.errors import PerfcoreError
from perfcore.hardware.device import Device

Report = Callable[[str], None]


def torch_loads(report: Report) -> str:
    import torch

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, built {build}"


def torch_computes(report: Report, device: Device, may_run: bool) -> str:
    """`may_run` is false while someone else is timing on the card."""
    import torch

    if not torch.version.cuda:
        raise PerfcoreError("this torch is a build without CUDA")
    torch.cuda.init()
    if not may_run:
        return "torch starts CUDA. No kernel was tried, as the card is busy with a timing"
    torch.cuda.set_device(device.index)
    ones = torch.ones(8, 8, device=device.address)
    if (total := (ones @ ones).sum().item()) != 512:
        raise PerfcoreError(f"a sum that should be 512 came out as {total}")
    return f"torch ran a matmul on {device.address}"


def triton_loads(report: Report) -> str:
    import triton

    return str(triton.__version__)


def nvrtc_compiles(report: Report, device: Device) -> str:
    from cuda.bindings import nvrtc
    from cuda.core import Program, ProgramOptions

    arch = "sm_{}{}".format(*(device.capability if device.is_gpu else (9, 0)))
    Program("__global__ void nothing() {}", "c++", ProgramOptions(arch=arch)).compile("cubin")
    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor} compiled a kernel for {arch}"
