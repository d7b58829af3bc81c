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

    def knows(self, tensors: list[torch.Tensor]) -> bool:
        return all(not t.is_meta or storage_id(t) in self._storages for t in tensors)

    def _real(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.cpu()
        storage, offset = self._storages[storage_id(tensor)], tensor.storage_offset()
        real = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return real.set_(storage, offset, tensor.shape, tensor.stride())

    def keep(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        if not _is_small(tensor) or any(
            s == 0 and n > 1 for s, n in zip(tensor.stride(), tensor.shape, strict=True)
        ):
            return
        if (key := storage_id(tensor)) not in self._storages:
            size_bytes = tensor.untyped_storage().nbytes()
            self._storages[key] = torch.empty(
                size_bytes, dtype=torch.uint8, device="cpu"
            ).untyped_storage()
            weakref.finalize(tensor.untyped_storage(), self._storages.pop, key, None)
        self._real(tensor).copy_(value)

    def forget(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            self._storages.pop(storage_id(tensor), None)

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
        for result, value in zip(results, values, strict=False):
            if result.shape == value.shape:
                self.keep(result, value)
