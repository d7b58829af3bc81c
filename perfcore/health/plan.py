"""What a health check measures. On a GPU, the shipped recordings hold every one of these points."""

from perfcore.calibration import probes
from perfcore.experiments import registry
from perfcore.hardware.device import Device
from perfcore.results.types import Point

SOAK_ROUNDS = 12  # of about two and a half seconds each
OUR_VARIANTS = ("triton", "cuda")

# At each experiment's defaults. torch.compile is left out, as it alone can take half a minute.
_ON_GPU = {
    "ceilings": None,
    "matmul": ("torch", "triton"),
    "fusion": ("eager", "builtin", "triton", "cuda"),
    "attention": ("flash", "cudnn", "triton"),
    "decode": ("flash", "cudnn", "triton"),
}
_ON_CPU = {
    "ceilings": ("copy", "launch", "fp32"),
    "matmul": ("torch",),
    "fusion": ("eager", "builtin"),
    "attention": ("naive", "flash"),
}


def bursts(device: Device) -> list[Point]:
    points = []
    for name, wanted in (_ON_GPU if device.is_gpu else _ON_CPU).items():
        experiment = registry.find(name)
        params, variants = experiment.resolve({}, device), experiment.choose_variants(wanted)
        points.append(Point(name, params, variants))
    return points


def soak(device: Device) -> list[Point]:
    """One large matmul without rests, many times over. It comes last, as it heats the card."""
    return [probes.sustained_point(device)] * SOAK_ROUNDS if device.is_gpu else []
