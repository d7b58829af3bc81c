"""Peak memory of one eager call."""

from collections.abc import Callable
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def _requested_bytes(when: str) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"][when])


def with_peak_bytes(call: Callable[[], _Result], on_gpu: bool) -> tuple[_Result, int | None]:
    """The call's result, and the allocator's peak beyond what was already held.

    This counts the bytes requested. The blocks handed out can each be up to 1 MiB larger,
    depending on what ran before. PyTorch's CPU allocator keeps no such count.
    """
    if not on_gpu:
        return call(), None
    torch.cuda.reset_peak_memory_stats()
    before_bytes = _requested_bytes("current")
    result = call()
    return result, _requested_bytes("peak") - before_bytes
