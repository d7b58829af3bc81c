"""What the experiments on batches of images share: their sizes, their layouts and their pricing."""

from collections.abc import Sequence

from perfcore.costmodel.aten.call import Call, Tensor, Work
from perfcore.costmodel.aten.table import work_of
from perfcore.costmodel.kernels import Cost, KernelCall
from perfcore.experiments.spec import Case, Param, Variant
from perfcore.experiments.sweeps import doublings

PAGE = "Convolution"
SIZES = (
    Param("batch", "Batch", 64, "Images", 2**12, cpu_default=2),
    Param("channels", "Channels", 128, "Of each input pixel", 2**13, cpu_default=32),
    Param("side", "Image size", 56, "Height and width of the input", 2**12, cpu_default=28),
)
LAYOUTS = (
    Variant("nchw", "PyTorch's default layout: each channel is one plane of pixels"),
    Variant("channels_last", "NHWC: each pixel's channels lie together"),
)
AXES = {
    "channels": (doublings(16, 1024), doublings(8, 128)),
    "batch": (doublings(1, 256), doublings(1, 8)),
    "side": (doublings(7, 224), doublings(7, 56)),
}
MOST_ELEMENTS = 2**31 - 1  # beyond which PyTorch and cuDNN take other kernels


def image_sizes(case: Case) -> tuple[int, int, int, int]:
    batch, channels, side = (case.params[name] for name in ("batch", "channels", "side"))
    return batch, channels, side, side


def laid_out(case: Case, sizes: tuple[int, ...]) -> Tensor:
    return Tensor(sizes, case.params["dtype"]).in_layout(case.variant == "channels_last")


def cost_of(case: Case, calls: Sequence[Call], unit: str, held: Sequence[Tensor]) -> Cost:
    """The kernels that the ATen table gives a user's own model for the same calls."""
    works: list[Work] = [work_of(call) for call in calls]
    kernels: list[KernelCall] = []
    for call, work in zip(calls, works, strict=True):
        name = call.name.removeprefix("aten::")
        least = KernelCall(name, work.flops, work.traffic_bytes, unit)
        kernels += work.kernel_calls(name, unit) if case.device.is_gpu else [least]
    made_bytes = sum(tensor.dense_bytes for call in calls for tensor in call.results or ())
    made_bytes += max(work.workspace_bytes for work in works)
    held_bytes = sum(tensor.dense_bytes for tensor in held)
    return Cost(sum(work.flops for work in works), unit, tuple(kernels), held_bytes, made_bytes)
