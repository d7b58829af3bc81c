"""The changes that are made to a model itself. The same code is followed and measured."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfcore.costmodel.steps.changes import ALIGNMENT
from perfcore.errors import InputError
from perfcore.modules.attention import with_fused_attention

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    layout = _FORMATS.get(tensor.ndim) if tensor.is_floating_point() else None
    return tensor.to(memory_format=layout) if layout else tensor


def _lay_out(model: nn.Module) -> None:
    """`Module.to` takes one format, and fails on a model with both 4-D and 5-D weights."""
    model._apply(channels_last)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists of layers."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.Sequential):
        blocks = [each for each in children if any(True for _ in each.children())]
        if len(blocks) > 1 and not any(isinstance(each, nn.ModuleList) for each in blocks):
            yield from blocks
            return
    for child in children:
        yield from _blocks(child)


def _checkpoint(model: nn.Module) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers' own way
        model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
        return
    if not (blocks := list(_blocks(model))):
        raise InputError("checkpointing needs a ModuleList or Sequential of blocks")
    for block in blocks:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _padded_linear(layer: nn.Linear, x: torch.Tensor) -> torch.Tensor:
    rows, columns = -layer.out_features % ALIGNMENT, -layer.in_features % ALIGNMENT
    weight, bias = F.pad(layer.weight, (0, columns, 0, rows)), layer.bias
    y = F.linear(
        F.pad(x, (0, columns)) if columns else x,
        weight,
        bias if bias is None else F.pad(bias, (0, rows)),
    )
    return y[..., : layer.out_features].contiguous()


def _pad(model: nn.Module) -> None:
    """With zeros, as it runs: the weights keep their shapes, and stay tied."""
    layers = [
        each
        for each in model.modules()
        if type(each) is nn.Linear
        and any(size % ALIGNMENT and size > ALIGNMENT for size in each.weight.shape)
    ]
    if not layers:
        raise InputError(
            f"padding needs an nn.Linear with a size that is no multiple of {ALIGNMENT}"
        )
    for layer in layers:
        layer.forward = partial(_padded_linear, layer)  # type: ignore[method-assign]


def _fuse_attention(model: nn.Module) -> None:
    if getattr(model, "_supports_sdpa", False):  # transformers' own way
        model.set_attn_implementation("sdpa")  # type: ignore[operator]
    model.forward = partial(with_fused_attention, model.forward)


TO_MODEL: dict[str, Callable[[nn.Module], None]] = {
    "channels_last": _lay_out,
    "fused_attention": _fuse_attention,
    "checkpointing": _checkpoint,
    "padding": _pad,
}
