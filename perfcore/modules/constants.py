"""The values of small tensors, kept beside their meta stand-ins.

Models ask questions of masks and position ids, and the answers choose their path.
"""

import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from perfcore.modules.tensors import storage_id, tensors_in

_MOST_INTEGERS, _MOST_FLOATS = 2**22, 2**17


def _is_small(tensor: torch.Tensor) -> bool:
    elements = max(tensor.untyped_storage().nbytes() // tensor.element_size(), tensor.numel())
    return elements <= (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)


class Constants:
    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}  # on the host, by the meta one's id
        self._guessed: set[int] = set()  # those of them that stand in for data

    def knows(self, tensors: list[torch.Tensor]) -> bool:
        return all(not t.is_meta or storage_id(t) in self._storages for t in tensors)

    def is_guess(self, tensors: list[torch.Tensor]) -> bool:
        return any(storage_id(tensor) in self._guessed for tensor in tensors)

    def guess(self, func: Any, args: Any, results: list[torch.Tensor]) -> None:
        """A check passes, and a router spreads its tokens evenly over the experts."""
        if func in (torch.ops.aten.all.default, torch.ops.aten._is_all_true.default):
            self.keep(results[0], torch.ones((), dtype=torch.bool, device="cpu"), guessed=True)
        elif func is torch.ops.aten.topk.default and args[0].numel() and _is_small(results[1]):
            axis, indices = args[2] if args[2:] else -1, results[1]
            turns = torch.arange(indices.numel(), device="cpu") % args[0].shape[axis]
            turns = turns.view(indices.movedim(axis, -1).shape).movedim(-1, axis)
            self.keep(indices, turns, guessed=True)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        storage, offset = self._storages[storage_id(tensor)], tensor.storage_offset()
        real = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return real.set_(storage, offset, tensor.shape, tensor.stride())

    def keep(self, tensor: torch.Tensor, value: torch.Tensor, *, guessed: bool = False) -> None:
        if not _is_small(tensor) or any(
            s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            return
        if (key := storage_id(tensor)) not in self._storages:
            size_bytes = tensor.untyped_storage().nbytes()
            self._storages[key] = torch.empty(
                size_bytes, dtype=torch.uint8, device="cpu"
            ).untyped_storage()
            weakref.finalize(tensor.untyped_storage(), self._drop, key)
        if guessed:
            self._guessed.add(key)
        self._real(tensor).copy_(value)

    def _drop(self, key: int) -> None:
        self._storages.pop(key, None)
        self._guessed.discard(key)

    def forget(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._drop(storage_id(tensor))

    def compute(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The real result of a call whose tensors are all known."""
        args, kwargs = tree_map_only(torch.Tensor, self._real, (args, kwargs))
        return func(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    def propagate(self, func: Any, args: Any, kwargs: Any, results: list[torch.Tensor]) -> None:
        if not all(map(_is_small, results)):
            return
        try:
            values = tensors_in(self.compute(func, args, kwargs))
        except (RuntimeError, IndexError):  # the CPU has no kernel for it
            self.forget(results)
            return
        guessed = self.is_guess(tensors_in([args, kwargs]))
        for result, value in zip(results, values, strict=False):
            if result.shape == value.shape:
                self.keep(result, value, guessed=guessed)
