"""torch's process-wide switches. A plugin's must not reach the experiments that follow it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

Settings = dict[int, Any]  # by position in `_SWITCHES`
_Switch = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(owner: object, name: str) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name)


def _default_device() -> torch.device | None:
    return device if (device := torch.get_default_device()).type != "cpu" else None


_cuda, _cudnn = torch.backends.cuda, torch.backends.cudnn
# The older spelling of a precision comes first, since setting it also sets the newer one.
_SWITCHES: list[_Switch] = [
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    _attribute(_cudnn, "allow_tf32"),
    *(
        _attribute(owner, "fp32_precision")
        for owner in (torch.backends, _cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    ),
    _attribute(_cudnn, "benchmark"),
    _attribute(_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    _attribute(_cuda.matmul, "allow_fp16_accumulation"),
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    (torch.get_default_dtype, torch.set_default_dtype),
    (_default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
]


def current() -> Settings:
    settings = {}
    for index, (read, _) in enumerate(_SWITCHES):
        with suppress(RuntimeError):  # the older spellings refuse once the newer have been used
            settings[index] = read()
    return settings


def apply(settings: Settings) -> None:
    for index, value in settings.items():
        read, write = _SWITCHES[index]
        with suppress(RuntimeError):
            if read() == value:
                continue
        write(value)
