"""A pre-norm transformer decoder with random weights and an optional KV cache.

It has no position encoding: the causal mask alone tells tokens their order.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from perfcore.llm.decoder import MLP_RATIO, VOCABULARY, DecoderShape
from perfcore.workloads.base import TORCH_DTYPES, Tensors

# Takes (batch, heads, tokens, head_dim) queries, keys and values, and whether to mask causally.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], torch.Tensor]

# cuDNN is left out: it builds a plan for every new length, and decoding has one per token.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def _fused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool
) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def random_weights(shape: DecoderShape, device: torch.device) -> Tensors:
    """The same weights every time, scaled so that activations stay near 1. See `Decoder`."""
    generator = torch.Generator(device).manual_seed(0)
    width, hidden = shape.width, MLP_RATIO * shape.width

    def normal(*size: int, std: float) -> torch.Tensor:
        empty = torch.empty(size, dtype=TORCH_DTYPES[shape.dtype], device=device)
        return empty.normal_(std=std, generator=generator)

    return (
        normal(VOCABULARY, width, std=1),
        normal(shape.layers, width + 2 * shape.kv_width, width, std=width**-0.5),
        normal(shape.layers, width, width, std=width**-0.5),
        normal(shape.layers, hidden, width, std=width**-0.5),
        normal(shape.layers, width, hidden, std=hidden**-0.5),
        normal(VOCABULARY, width, std=width**-0.5),
    )


@dataclass(frozen=True)
class Decoder:
    shape: DecoderShape
    weights: Tensors  # embedding; per layer QKV, output, MLP up and down; head
    dtype: torch.dtype  # of the arithmetic: a reference casts each weight up as it is used
    attend: Attend = _fused_attention

    def cache_size(self, batch: int, context: int) -> tuple[int, ...]:
        return self.shape.layers, 2, batch, self.shape.kv_heads, context, self.shape.head_dim

    def logits(
        self, tokens: torch.Tensor, cache: torch.Tensor | None = None, start: int = 0
    ) -> torch.Tensor:
        """Next-token logits after `tokens` (batch, count): a prompt, or one token at `start`."""
        embedding, qkv, output, up, down, head = self.weights
        x = F.embedding(tokens, embedding).to(self.dtype)
        with sdpa_kernel(_BACKENDS):
            for layer in range(self.shape.layers):
                layer_cache = None if cache is None else cache[layer]
                x = x + self._linear(self._mix(x, qkv[layer], layer_cache, start), output[layer])
                x = x + self._linear(F.gelu(self._linear(self._norm(x), up[layer])), down[layer])
        return self._linear(self._norm(x[:, -1]), head)

    def _linear(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight.to(self.dtype))

    def _norm(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, (self.shape.width,), eps=1e-5)

    def _mix(
        self, x: torch.Tensor, weight: torch.Tensor, cache: torch.Tensor | None, start: int
    ) -> torch.Tensor:
        shape, (batch, count, _) = self.shape, x.shape
        group = shape.heads // shape.kv_heads
        projected = self._linear(self._norm(x), weight).view(batch, count, -1, shape.head_dim)
        q, k, v = projected.transpose(1, 2).split([shape.heads, *[shape.kv_heads] * 2], dim=1)
        if cache is not None:
            end = start + count
            cache[0, :, :, start:end], cache[1, :, :, start:end] = k, v
            if start:
                k, v = cache[:, :, :, :end].to(self.dtype)
        if count == 1:  # a group's queries become rows of one head, so its cache is read once
            mixed = self.attend(q.reshape(batch, shape.kv_heads, group, -1), k, v, False)
            return mixed.reshape(batch, 1, shape.width)
        if group > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return self.attend(q, k, v, True).transpose(1, 2).reshape(batch, count, shape.width)

    def generate(self, prompt: torch.Tensor, count: int, *, cached: bool) -> torch.Tensor:
        """Greedy decoding: the `count` tokens that follow `prompt` (batch, length)."""
        batch, length = prompt.shape
        size = self.cache_size(batch, length + count)
        cache = prompt.new_empty(size, dtype=self.dtype) if cached else None
        tokens, start = prompt, 0
        for _ in range(count):
            following = self.logits(tokens[:, start:], cache, start).argmax(-1, keepdim=True)
            start = tokens.shape[1] if cached else 0
            tokens = torch.cat([tokens, following], dim=1)
        return tokens[:, length:]
