"""What a model keeps in memory while it generates, and how much of that a card holds."""

from bisect import bisect_right
from dataclasses import dataclass

from perfcore.costmodel.roofline import DTYPE_BYTES
from perfcore.llm.model import Model, reach

RUNTIME_BYTES = 2**30  # the CUDA context, loaded kernels and library workspaces


@dataclass(frozen=True)
class CachedLayer:
    elements_per_token: int
    window: int | None


@dataclass(frozen=True)
class Cache:
    """What one sequence holds: keys and values that grow with it, and a state that does not."""

    layers: tuple[CachedLayer, ...]
    state_bytes: int = 0

    def kv_bytes(
        self, context: int, batch: int = 1, dtype: str = "bf16", *, capped: bool = True
    ) -> int:
        """With `capped`, a windowed layer keeps only its window. Nothing is rounded to pages."""
        elements = sum(
            layer.elements_per_token * (reach(layer.window, context) if capped else context)
            for layer in self.layers
        )
        return elements * batch * DTYPE_BYTES[dtype]

    def total_bytes(self, context: int, batch: int = 1, dtype: str = "bf16") -> int:
        return self.kv_bytes(context, batch, dtype) + batch * self.state_bytes


def cache_of(model: Model) -> Cache:
    """A recurrent layer keeps its state, and in bf16 the inputs that its convolution needs."""
    return Cache(
        tuple(CachedLayer(a.cache_elements_per_token, a.window) for a in model.attentions),
        sum(
            block.state_elements * DTYPE_BYTES[block.state_dtype]
            + block.conv_state_elements * DTYPE_BYTES["bf16"]
            for block in model.recurrences
        ),
    )


def largest_batch(cache: Cache, free_bytes: int, context: int, dtype: str = "bf16") -> int:
    """The most sequences of `context` tokens that `free_bytes` hold."""
    return max(0, free_bytes) // cache.total_bytes(context, 1, dtype)


def largest_context(
    cache: Cache, free_bytes: int, batch: int, limit: int, dtype: str = "bf16"
) -> int:
    """The longest `batch` sequences that `free_bytes` hold, up to `limit` tokens."""
    contexts = range(1, limit + 1)
    return bisect_right(contexts, free_bytes, key=lambda n: cache.total_bytes(n, batch, dtype))
