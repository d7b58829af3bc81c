"""One name for an operator, whether a model calls it or a profile shows what it ran."""

import re
from collections.abc import Collection, Sequence

_ATTENTION = re.compile(r"(flash|cudnn|efficient)_attention")
_NAMES = {
    "cudnn_batch_norm": "native_batch_norm",
    "cudnn_batch_norm_backward": "native_batch_norm_backward",
    "cudnn_grid_sampler": "grid_sampler_2d",
    "cudnn_grid_sampler_backward": "grid_sampler_2d_backward",
    **dict.fromkeys(("_to_copy", "clone"), "copy_"),
    "add_": "add",  # autograd sums gradients in place where it can
}


def operator_name(name: str) -> str:
    name = name.removeprefix("aten::")
    if name.startswith(("triton_poi_", "triton_per_", "triton_red_")):
        return "compiled kernels"
    if _ATTENTION.search(name):
        return "attention_backward" if name.endswith("backward") else "attention"
    return _NAMES.get(name, name)


def profiled_name(callers: Sequence[str], predicted: Collection[str]) -> str:
    """Of the operators around a kernel, outermost first, the one whose prediction includes it."""
    names = [operator_name(name) for name in callers]
    return next((name for name in names if name in predicted), names[-1])
