"""One name for an operator, whether a model calls it or a profile shows what it ran."""

import re

_AS_PROFILED = {
    "copy_": "_to_copy clone copy slice_backward select_backward constant_pad_nd repeat",
    "fill_": "zero_ zeros zeros_like new_zeros ones ones_like new_ones full full_like",
    "convolution": "cudnn_convolution cudnn_convolution_transpose _conv_depthwise2d "
    "conv_depthwise3d mkldnn_convolution",
    "native_batch_norm": "cudnn_batch_norm",
    "native_batch_norm_backward": "cudnn_batch_norm_backward",
    "relu": "relu_ clamp_min clamp_min_",
    "clamp": "clamp_ hardtanh hardtanh_",
    "gather": "embedding index_select",
    "index_put_": "index_put _index_put_impl_",
    "addmm": "_addmm_activation",
    "cat": "stack",
}
_NAMES = {other: name for name, others in _AS_PROFILED.items() for other in others.split()}
_ATTENTION = re.compile(r"(flash|cudnn|efficient)_attention")


def operator_name(name: str) -> str:
    name = name.removeprefix("aten::")
    if name.startswith(("triton_poi_", "triton_per_", "triton_red_")):
        return "compiled kernels"
    if _ATTENTION.search(name):
        return "attention_backward" if name.endswith("backward") else "attention"
    return _NAMES.get(name, name)
