"""A Llama-style decoder on this project's kernels, with a static cache.

No step reads a value on the host or changes a shape, so one CUDA graph can replay it for every
token. Unquantised products are cuBLAS's.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F

from perfcore.kernels._decoder_layer import add_rmsnorm, rotate_and_store, swiglu
from perfcore.kernels.attention import attention
from perfcore.kernels.decode import decode_attention
from perfcore.kernels.linear import linear
from perfcore.kernels.quantize import QuantizedWeight, quantize
from perfcore.kernels.rmsnorm import rmsnorm
from perfcore.llm.blocks import GroupedAttention, Matrix
from perfcore.llm.model import Model

_REFERENCE_ROWS = 4096  # of a matrix, widened to fp32 at a time
# Sharpens the softmax. Otherwise a long cache averages out, and the check cannot see attention.
_QUERY_GAIN = 2.5


class Linear(NamedTuple):
    weight: torch.Tensor | QuantizedWeight
    bias: torch.Tensor | None = None

    def apply(self, x: torch.Tensor) -> torch.Tensor:
        if isinstance(self.weight, torch.Tensor):
            return F.linear(x, self.weight, self.bias)
        y = linear(x, self.weight)
        return y if self.bias is None else y.add_(self.bias)

    def in_fp32(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight
        if isinstance(weight, torch.Tensor):
            blocks = (rows.float() for rows in weight.split(_REFERENCE_ROWS))
        else:
            words, scales = (t.split(_REFERENCE_ROWS) for t in (weight.words, weight.scales))
            pairs = zip(words, scales, strict=True)
            blocks = (replace(weight, words=w, scales=s).dequantize() for w, s in pairs)
        y = torch.cat([rows @ x for rows in blocks])
        return y if self.bias is None else y + self.bias


class Layer(NamedTuple):
    attention_norm: torch.Tensor
    qkv: Linear
    qk_norms: torch.Tensor | None  # (2, head_dim)
    output: Linear
    mlp_norm: torch.Tensor
    up: Linear  # the gate's rows, then the up projection's
    down: Linear


@dataclass(frozen=True)
class Llama:
    block: GroupedAttention
    embedding: torch.Tensor
    layers: tuple[Layer, ...]
    final_norm: torch.Tensor
    head: Linear
    turns: torch.Tensor  # (capacity, head_dim): each position's cosines, then its sines
    eps: float = 1e-5

    def new_cache(self, batch: int) -> torch.Tensor:
        sizes = (len(self.layers), 2, batch, self.block.kv_heads, *self.turns.shape)
        return self.embedding.new_zeros(sizes)

    def matrices(self) -> Iterator[torch.Tensor]:
        linears = (part for layer in self.layers for part in layer if isinstance(part, Linear))
        for weight, _ in (*linears, self.head):
            yield weight if isinstance(weight, torch.Tensor) else weight.words

    def _attend(
        self, qkv: torch.Tensor, layer: Layer, cache: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        q = rotate_and_store(qkv, cache, lengths, self.turns, layer.qk_norms, self.eps)
        batch, _, fed, _ = q.shape
        if fed == 1:
            return decode_attention(q[:, :, 0], cache[0], cache[1], lengths).view(batch, 1, -1)
        keys, values = cache[:, :, :, :fed]
        return attention(q, keys, values, causal=True).transpose(1, 2).reshape(batch, fed, -1)

    def logits(
        self, tokens: torch.Tensor, cache: torch.Tensor, lengths: torch.Tensor
    ) -> torch.Tensor:
        """What follows `tokens` (batch, fed): whole prompts, or one more token of each sequence.

        `lengths` (batch,) counts each sequence's tokens, these included.
        """
        stream = F.embedding(tokens, self.embedding)
        x = rmsnorm(stream, self.layers[0].attention_norm, self.eps)
        next_norms = [*(layer.attention_norm for layer in self.layers[1:]), self.final_norm]
        for layer, held, next_norm in zip(self.layers, cache, next_norms, strict=True):
            x = layer.output.apply(self._attend(layer.qkv.apply(x), layer, held, lengths))
            x = add_rmsnorm(stream, x, layer.mlp_norm, self.eps)
            x = layer.down.apply(swiglu(layer.up.apply(x)))
            x = add_rmsnorm(stream, x, next_norm, self.eps)
        return self.head.apply(x[:, -1])

    def reference_logits(self, token: torch.Tensor, earlier: torch.Tensor) -> torch.Tensor:
        """One token after a sequence's cached ones, by plain operators in fp32."""
        heads, kv_heads, head_dim = self.block.heads, self.block.kv_heads, self.block.head_dim
        cos, sin = self.turns[earlier.shape[3]].chunk(2)

        def norm(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
            return F.rms_norm(x, x.shape[-1:], gain.float(), self.eps)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        x = self.embedding[token].float()
        for layer, (keys, values) in zip(self.layers, earlier, strict=True):
            qkv = layer.qkv.in_fp32(norm(x, layer.attention_norm)).view(-1, 1, head_dim)
            q, k, v = qkv.split([heads, kv_heads, kv_heads])
            if layer.qk_norms is not None:
                q, k = norm(q, layer.qk_norms[0]), norm(k, layer.qk_norms[1])
            k, v = torch.cat([keys.float(), rotate(k)], 1), torch.cat([values.float(), v], 1)
            scores = rotate(q).view(kv_heads, -1, head_dim) @ k.mT * head_dim**-0.5
            x = x + layer.output.in_fp32((scores.softmax(-1) @ v).flatten())
            gate, up = layer.up.in_fp32(norm(x, layer.mlp_norm)).chunk(2)
            x = x + layer.down.in_fp32(F.silu(gate) * up)
        return self.head.in_fp32(norm(x, self.final_norm))


def rotary_turns(capacity: int, head_dim: int, theta: float = 10_000.0) -> torch.Tensor:
    rates = theta ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    angles = torch.arange(capacity)[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def random_llama(
    model: Model, capacity: int, dtype: torch.dtype, device: torch.device, bits: int | None = None
) -> Llama:
    """`bits` quantises the layers. All of them together add about as much to the stream as the
    embedding does: more would make a deep model amplify its own rounding past the check."""
    block = model.layers[0].mixer
    assert isinstance(block, GroupedAttention), "the experiment admits only Llama-style models"

    def normal(*sizes: int, std: float, mean: float = 0.0) -> torch.Tensor:
        return torch.empty(sizes, dtype=dtype, device=device).normal_(mean, std)

    def gains(*sizes: int) -> torch.Tensor:
        return normal(*sizes, std=0.1, mean=1.0)

    def projection(matrix: Matrix, gain: float, queries: int) -> Linear:
        weight = normal(matrix.outputs, matrix.inputs, std=gain * matrix.inputs**-0.5)
        weight[:queries] *= _QUERY_GAIN
        bias = normal(matrix.outputs, std=0.1 * gain) if matrix.bias else None
        return Linear(quantize(weight, bits) if bits else weight, bias)

    layers, share = [], len(model.layers) ** -0.5
    for layer in model.layers:
        queries = (block.heads * block.head_dim, 0, 0, 0)
        qkv, output, up, down = map(projection, layer.matrices, (1, share, 1, share), queries)
        qk_norms = _QUERY_GAIN**0.5 * gains(2, block.head_dim) if block.qk_norm else None
        layers.append(
            Layer(gains(model.width), qkv, qk_norms, output, gains(model.width), up, down)
        )
    embedding = normal(model.vocabulary, model.width, std=1)
    head = embedding if model.tied else normal(*embedding.shape, std=model.width**-0.5)
    turns = rotary_turns(capacity, block.head_dim).to(device)
    return Llama(block, embedding, tuple(layers), gains(model.width), Linear(head), turns)
