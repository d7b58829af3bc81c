"""What `perfcore doctor` tries in a child process, where a broken library can do no harm.

Each returns what worked, or raises.
"""

from perfcore.errors import PerfcoreError
from perfcore.hardware import toolchain
from perfcore.hardware.device import Device
from perfcore.processes.child import Report


def torch_loads(report: Report) -> str:
    import torch

    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{torch.__version__}, built {build}"


def torch_computes(report: Report, device: Device, may_run: bool) -> str:
    """`may_run` is false while someone else is timing on the card, or may be holding it."""
    import torch

    if not torch.version.cuda:
        raise PerfcoreError("this torch is a build without CUDA")
    torch.cuda.init()
    if not may_run:
        return "torch starts CUDA. No kernel was tried, as the card may be in use"
    torch.cuda.set_device(device.index)
    ones = torch.ones(8, 8, device=device.address)
    if (total := (ones @ ones).sum().item()) != 512:
        raise PerfcoreError(f"a sum that should be 512 came out as {total}")
    return f"torch ran a matmul on {device.address}"


def triton_loads(report: Report) -> str:
    import triton

    return str(triton.__version__)


def nvrtc_compiles(report: Report, device: Device) -> str:
    try:
        from cuda.bindings import nvrtc
        from cuda.core import Program, ProgramOptions

        _, major, minor = nvrtc.nvrtcVersion()
    except ImportError as error:
        raise PerfcoreError(
            "the cuda-bindings and cuda-core packages are not both installed"
        ) from error
    except RuntimeError as error:  # its text lists every place that was searched
        raise PerfcoreError(toolchain.NO_NVRTC) from error
    capability = device.capability if device.is_gpu else (9, 0)
    arch = "{}{}".format(*capability)
    if int(arch) not in nvrtc.nvrtcGetSupportedArchs()[1]:
        raise PerfcoreError(f"version {major}.{minor} cannot compile for this card's sm_{arch}")
    options = ProgramOptions(arch=f"sm_{arch}")
    Program("__global__ void nothing() {}", "c++", options).compile("cubin")
    return f"{major}.{minor} compiled a kernel for sm_{arch}"
