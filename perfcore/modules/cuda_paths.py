"""The operators that take another path on CUDA than on meta tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F

from perfcore.costmodel.aten.call import Call
from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.hardware import catalogue
from perfcore.hardware.device import Device
from perfcore.modules import recurrent
from perfcore.modules.tensors import dtype_name

aten = torch.ops.aten
Tensor = torch.Tensor
_BACKENDS = ("cudnn", "flash", "efficient", "math")
_BUS_BITS = 5120  # nominal: code multiplies it by the clock, to find the bandwidth


def _backend(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
) -> str:
    if q.ndim != 4 or any(t.stride(-1) != 1 for t in (q, k, v, mask) if t is not None):
        return "math"
    backend = "efficient"  # a CPU has one fused kernel, for every dtype
    if device.is_gpu:
        backend = sdpa_backend(
            device.capability,
            dtype_name(q.dtype),
            q.shape[-1],
            value_dim=v.shape[-1],
            grouped=q.shape[1] != k.shape[1],
            masked=mask is not None,
            causal_rectangle=causal and q.shape[2] != k.shape[2],
            one_key=k.shape[2] == 1,
            training=q.requires_grad,
            dropout=dropout > 0,
        )
    cuda = torch.backends.cuda
    allowed = {
        "cudnn": cuda.cudnn_sdp_enabled() and not (mask is not None and mask.requires_grad),
        "flash": cuda.flash_sdp_enabled() and mask is None,
        "efficient": cuda.mem_efficient_sdp_enabled(),
        "math": cuda.math_sdp_enabled(),
    }
    at = _BACKENDS.index(backend)
    return next(filter(allowed.get, _BACKENDS[at:] + _BACKENDS[:at]), "math")


def _attention(
    device: Device,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Any:
    """On meta tensors torch would always store the S × S scores."""
    backend = _backend(device, q, k, v, mask, dropout, causal)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, q.new_full((), -torch.inf))
    if backend == "math":
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout, causal, **options)[0]
    if backend == "flash":
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]
    fused = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2])
    return fused(q, k, v, mask, q.requires_grad, dropout, causal)[0]


def _dropout(x: Tensor, p: float, train: bool) -> Any:
    if train and 0 < p < 1 and x.numel():
        return aten.native_dropout(x, p, train)[0]
    return x * 0 if train and p else x


def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    rows = x.shape[: x.ndim - len(shape)]
    return x.new_empty(x.shape), x.new_empty(*rows, *[1] * len(shape), dtype=torch.float32)


def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all masked gives zeros. It takes four kernels."""
    scores = aten._softmax(x, dim, False)
    return torch.where(x.isneginf().all(dim, keepdim=True), x.new_zeros(()), scores)


def composites(device: Device) -> dict[Any, Callable[..., Any]]:
    """What is taken apart before autograd sees it, and how."""
    on_gpu = {aten.dropout.default: _dropout, **recurrent.NETWORKS} if device.is_gpu else {}
    return {aten.scaled_dot_product_attention.default: partial(_attention, device), **on_gpu}


def _self_attention(x: Tensor, heads: int, weights: Any, mask: Any, stored: bool) -> Any:
    """nn.MultiheadAttention's fast path. With a mask, or to return them, it stores the scores."""
    qkv = F.linear(x, *weights[:2]).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    scores = None
    if stored or mask is not None or qkv.shape[-1] % 8:
        q, k, v = qkv.contiguous()
        scores = (q @ k.mT).softmax(-1)
        mixed = scores @ v
    else:
        mixed = F.scaled_dot_product_attention(*qkv)
    return F.linear(mixed.transpose(1, 2).flatten(2), *weights[2:4]), scores


def _multi_head_attention(
    x: Tensor, _k: Tensor, _v: Tensor, _width: int, heads: int, *rest: Any
) -> Any:
    mask, stored, averaged, *_ = rest[4:] + (None, True, True)[len(rest[4:]) :]
    y, scores = _self_attention(x, heads, rest[:4], mask, stored)
    return y, (scores.mean(1) if averaged else scores) if stored else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """nn.TransformerEncoderLayer's fast path, whose activation is its GEMM's epilogue."""
    norm_first, (w1, b1, w2, b2), mask = rest[5], rest[11:15], (*rest, None)[15]

    def attend(x: Tensor) -> Any:
        return _self_attention(x, heads, rest[:4], mask, False)[0]

    def feed_forward(x: Tensor) -> Any:
        hidden = aten._addmm_activation(b1, x.flatten(0, 1), w1.t())
        return F.linear(hidden, w2, b2).view(x.shape)

    for block, affine in ((attend, rest[7:9]), (feed_forward, rest[9:11])):
        norm = partial(F.layer_norm, normalized_shape=[width], weight=affine[0], bias=affine[1])
        x = block(norm(x)).add_(x) if norm_first else norm(block(x).add_(x))
    return x


def _by_masks(x: Tensor, indices: list[Tensor | None]) -> Any:
    """Indexing waits for each mask's true positions, and then looks those up."""
    positions: list[Tensor | None] = []
    for each in indices:
        positions += each.nonzero().unbind(1) if _is_mask(each) else [each]  # type: ignore[union-attr]
    return aten.index(x, positions)


def _affine_grid(theta: Tensor, size: list[int], align_corners: bool) -> Any:
    batch, _, *sides = size
    points = theta.new_ones(batch, *sides, len(sides) + 1).flatten(1, -2)
    return points.bmm(theta.mT).unflatten(1, sides)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """cdist as one GEMM, with each point's squared norm and a 1 as two more coordinates."""
    a, b = (torch.cat([t, *[t.square().sum(-1, keepdim=True)] * 2], -1) for t in (a, b))
    return (a @ b.mT).clamp_min_(0).sqrt_()


def _masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = torch.broadcast_tensors(x, mask)
    return _by_masks(x, [mask])


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


# What is taken apart after autograd has seen it.
_WRITTEN_OUT: dict[Any, Callable[..., Any]] = {
    aten._safe_softmax.default: _safe_softmax,
    aten._native_multi_head_attention.default: _multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._pack_padded_sequence.default: recurrent.pack,
    aten.masked_select.default: _masked_select,
    aten.affine_grid_generator.default: _affine_grid,
    aten._euclidean_dist.default: _distances,
}


# transformers' own operators for experts that are compiled, and not in bf16.
_EXPERTS: dict[str, Callable[..., Any]] = {
    "transformers::grouped_mm_fallback": aten._grouped_mm,
    "transformers::grouped_mm_fallback_backward": lambda x, weight, offsets, gradient: (
        aten._grouped_mm(gradient, weight.mT, offsets),
        aten._grouped_mm(x.T, gradient, offsets),
    ),
}


def written_out(func: Any, args: Any) -> Callable[..., Any] | None:
    is_masked = func is aten.index.Tensor and any(map(_is_mask, args[1]))
    return _by_masks if is_masked else _WRITTEN_OUT.get(func) or _EXPERTS.get(func.name())


def waits(call: Call) -> bool:
    """Other than in bf16, a grouped GEMM is a loop on the host, which first reads the offsets."""
    return call.name == "aten::_grouped_mm" and call.tensor(0).dtype != "bf16"


def _format(*tensors: Tensor) -> torch.memory_format:
    """cuDNN's rule: channels last if any of them is."""
    formats = [torch._prims_common.suggest_memory_format(tensor) for tensor in tensors]
    return next((f for f in formats if f != torch.contiguous_format), torch.contiguous_format)


def cuda_result(func: Any, args: Any, kwargs: Any) -> Any:
    """The result on meta tensors, with the strides that CUDA's kernel gives it."""
    if func.name() == "aten::_grouped_mm":  # its meta kernel takes bf16 alone, unlike CUDA's
        return func(*(t.bfloat16() for t in args[:2]), *args[2:], **kwargs).to(args[0].dtype)
    if func.name() == "aten::_weight_int4pack_mm":  # its meta kernel takes fake tensors alone
        return args[0].new_empty(len(args[0]), args[3].shape[1])
    if func is aten._ctc_loss.Tensor:  # its targets are taken to be of equal length
        (frames, batch, _), new = args[0].shape, args[0].new_empty
        return new(batch), new(batch, frames, 2 * args[1].numel() // batch + 1)
    if func.name().startswith("aten::_ctc_loss_backward"):  # it has no meta kernel
        return torch.empty_like(args[1])
    if func.name().startswith("aten::_cudnn_rnn"):
        return (recurrent.gradients if "backward" in func.name() else recurrent.results)(args)
    result = func(*args, **kwargs)

    def laid_out(tensor: Tensor | None, layout: torch.memory_format) -> Tensor | None:
        if tensor is None or tensor.ndim not in (4, 5):
            return tensor if tensor is None else tensor.contiguous()
        return torch.empty_like(tensor, memory_format=layout)

    if func is aten.convolution.default:
        return laid_out(result, _format(args[0], args[1]))
    if func is aten.convolution_backward.default:
        gradients = (laid_out(each, _format(args[1], args[2])) for each in result)
        return (
            *(each if wanted else None for each, wanted in zip(gradients, args[10], strict=True)),
        )
    if func in (aten.native_batch_norm.default, aten.native_batch_norm_backward.default):
        x = args[func is aten.native_batch_norm_backward.default]
        return laid_out(result[0], _format(x)), *result[1:]
    if func.overloadpacket.__name__.startswith(("native_layer_norm", "native_group_norm")):
        return laid_out(result[0], torch.contiguous_format), *result[1:]
    return result


def _answers(device: Device) -> dict[str, Any]:
    """What code asks torch.cuda before it chooses a kernel."""
    (major, minor), sheet = device.capability, catalogue.by_key(catalogue.DEFAULT_GPU)
    properties = SimpleNamespace(
        name=device.name,
        major=major,
        minor=minor,
        multi_processor_count=device.sm_count,
        total_memory=device.memory_bytes,
        L2_cache_size=device.l2_bytes,
        memory_bus_width=_BUS_BITS,
        memory_clock_rate=sheet.bandwidth_bytes_per_s * 8 / _BUS_BITS / 2e3,  # in kHz
    )
    answers = {"synchronize": None, "current_device": 0, "get_device_properties": properties}
    return {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}


@contextmanager
def cuda_paths(device: Device) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    try:
        for operator, kernel in composites(device).items():
            library.impl(operator, kernel, "AutogradMeta")
        if device.is_gpu:  # with a kernel of its own, it is no longer taken apart
            library.m.impl("_fused_rms_norm", "Meta", _rms_norm, False)  # type: ignore[union-attr]
        with (
            patch.multiple(torch.cuda, **_answers(device)),
            patch.multiple(torch.cuda.device, __enter__=lambda _: None, __exit__=lambda *_: False),
            # Or torch.nn would take our modes for tensor subclasses, and leave its fast paths.
            patch.object(torch.overrides, "has_torch_function", lambda _: False),
        ):
            yield
    finally:
        library._destroy()
