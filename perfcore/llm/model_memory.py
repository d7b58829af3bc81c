"""What a model keeps in memory while it generates: its KV cache and recurrent state."""

from dataclasses import dataclass

from perfcore.dtypes import DTYPE_BYTES
from perfcore.llm.model import Model, reach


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
