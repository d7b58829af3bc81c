"""A pre-norm transformer decoder with a static KV cache, on PyTorch's operators or on our kernels.

The cache is (layers, 2, batch, kv_heads, capacity, head_dim). Unquantized GEMMs are cuBLAS's,
except in `OneTokenDecoder`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from perfcore.kernels._decoder_layer import add_rmsnorm, rotate_and_store, swiglu
from perfcore.kernels._matvec import AddNorm, matvec
from perfcore.kernels.attention import attention
from perfcore.kernels.decode import decode_attention
from perfcore.kernels.linear import linear
from perfcore.kernels.quantize import QuantizedWeight, quantize
from perfcore.kernels.rmsnorm import rmsnorm
from perfcore.llm.blocks import GroupedAttention, Matrix, Mlp
from perfcore.llm.inference.precision import Precision
from perfcore.llm.model import Model
from perfcore.workloads.attention import attend_rows
from perfcore.workloads.base import TORCH_DTYPES

Tensor = torch.Tensor

# cuDNN is left out: it builds a plan for every new length, and decoding has one per token.
_SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
_EPS = 1e-5
_REFERENCE_ROWS = 4096  # of a matrix, widened at a time
_REFERENCE_SCORES = 2**26  # of attention, held at a time
# Sharpens the softmax. Otherwise a long cache averages out, and the check cannot see attention.
_QUERY_GAIN = 2.5


class Linear(NamedTuple):
    weight: Tensor | QuantizedWeight
    bias: Tensor | None = None


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Linear
    qk_norms: Tensor | None  # (2, head_dim)
    output: Linear
    mlp_norm: Tensor
    up: Linear  # where the MLP is gated, the gate's rows and then the up projection's
    down: Linear


@dataclass(frozen=True)
class Weights:
    block: GroupedAttention
    embedding: Tensor
    layers: tuple[Layer, ...]
    final_norm: Tensor
    head: Linear
    turns: Tensor | None  # rotary positions, (capacity, head_dim): the cosines, then the sines
    gated: bool = True  # the MLP is SwiGLU rather than GeLU

    def new_cache(self, batch: int, capacity: int) -> Tensor:
        sizes = (len(self.layers), 2, batch, self.block.kv_heads, capacity, self.block.head_dim)
        return self.embedding.new_zeros(sizes)

    def matrices(self) -> Iterator[Tensor]:
        linears = (part for layer in self.layers for part in layer if isinstance(part, Linear))
        for weight, _ in (*linears, self.head):
            yield weight if isinstance(weight, Tensor) else weight.words


@dataclass(frozen=True)
class Decoder:
    """On PyTorch's own operators, so it runs anywhere."""

    weights: Weights

    def logits(self, tokens: Tensor, cache: Tensor | None = None) -> Tensor:
        """What follows `tokens` (batch, query_len): whole prompts, or one more token of each.

        The tokens are the last that the cache holds, and are written to it.
        """
        layers = self.weights.layers
        next_norms = [*(layer.attention_norm for layer in layers[1:]), self.weights.final_norm]
        stream = self._embed(tokens)
        x = self._norm(stream, layers[0].attention_norm)
        with sdpa_kernel(_SDPA_BACKENDS):
            # One name for every temporary, so that each is freed as soon as it has been read.
            for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
                x = self._linear(x, layer.qkv)
                x = self._attention(x, layer, None if cache is None else cache[index])
                x = self._linear(x, layer.output)
                x = self._add_norm(stream, x, layer.mlp_norm)
                x = self._linear(x, layer.up)
                x = self._activation(x)
                x = self._linear(x, layer.down)
                x = self._add_norm(stream, x, next_norm)
        return self._linear(x[:, -1], self.weights.head)

    def generate(self, prompt: Tensor, count: int, *, cached: bool) -> Tensor:
        """Greedy decoding: the `count` tokens that follow `prompt` (batch, length)."""
        batch, length = prompt.shape
        cache = self.weights.new_cache(batch, length + count).to(self._embed(prompt).dtype)
        tokens = new = prompt
        for seen in range(length, length + count):
            logits = self.logits(new, cache[..., :seen, :]) if cached else self.logits(tokens)
            new = logits.argmax(-1, keepdim=True)
            tokens = torch.cat([tokens, new], dim=1)
        return tokens[:, length:]

    def _embed(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.weights.embedding)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gain.to(x.dtype), _EPS)

    def _add_norm(self, stream: Tensor, branch: Tensor, gain: Tensor) -> Tensor:
        """Add `branch` to the residual stream in place, and return the sum's norm."""
        return self._norm(stream.add_(branch), gain)

    def _linear(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer.weight, Tensor):
            return F.linear(x, layer.weight, layer.bias)
        y = linear(x, layer.weight)
        return y if layer.bias is None else y.add_(layer.bias)

    def _activation(self, x: Tensor) -> Tensor:
        if not self.weights.gated:
            return F.gelu(x)
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up

    def _rotate(self, x: Tensor, context: int) -> Tensor:
        """Queries or keys (batch, heads, query_len, head_dim) of the last of `context` tokens."""
        if self.weights.turns is None:
            return x
        cos, sin = self.weights.turns[context - x.shape[2] : context].to(x.dtype).chunk(2, -1)
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    def _attention(self, qkv: Tensor, layer: Layer, cache: Tensor | None) -> Tensor:
        block, (batch, query_len, _) = self.weights.block, qkv.shape
        context = query_len if cache is None else cache.shape[3]
        heads = qkv.view(batch, query_len, -1, block.head_dim).transpose(1, 2)
        q, k, v = heads.split([block.heads, block.kv_heads, block.kv_heads], dim=1)
        if layer.qk_norms is not None:
            q, k = self._norm(q, layer.qk_norms[0]), self._norm(k, layer.qk_norms[1])
        q, k = self._rotate(q, context), self._rotate(k, context)
        if cache is not None:
            cache[0, :, :, -query_len:], cache[1, :, :, -query_len:] = k, v
            k, v = cache.to(q.dtype)
        group = block.heads // block.kv_heads
        if query_len == 1:  # a group's queries become rows of one head, so its cache is read once
            rows = q.reshape(batch, block.kv_heads, group, -1)
            return self._sdpa(rows, k, v, causal=False).reshape(batch, 1, -1)
        if group > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        return self._sdpa(q, k, v, causal=True).transpose(1, 2).reshape(batch, query_len, -1)


@dataclass(frozen=True)
class ReferenceDecoder(Decoder):
    """In a wider type, with attention by its definition. Weights are widened a piece at a time."""

    dtype: torch.dtype

    def _embed(self, tokens: Tensor) -> Tensor:
        return super()._embed(tokens).to(self.dtype)

    def _linear(self, x: Tensor, layer: Linear) -> Tensor:
        weight = layer.weight
        if isinstance(weight, Tensor):
            pieces = iter(weight.split(_REFERENCE_ROWS))
        else:
            words, scales = (t.split(_REFERENCE_ROWS) for t in (weight.words, weight.scales))
            pairs = zip(words, scales, strict=True)
            pieces = (replace(weight, words=w, scales=s).dequantize() for w, s in pairs)
        y = torch.cat([F.linear(x, rows.to(self.dtype)) for rows in pieces], -1)
        return y if layer.bias is None else y + layer.bias

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
        chunk = max(1, _REFERENCE_SCORES // (k.shape[1] * k.shape[2]))
        chunks = torch.arange(q.shape[2], device=q.device).split(chunk)
        return torch.cat([attend_rows(q[:, :, r], k, v, r if causal else None) for r in chunks], 2)


@dataclass(frozen=True)
class FusedDecoder(Decoder):
    """On this project's kernels, for a model with rotary positions and a gated MLP.

    No step reads a value on the host or changes a shape, so one CUDA graph can replay it for every
    token. For that, the cache may be longer than the sequences.
    """

    lengths: Tensor  # (batch,): each sequence's tokens, the new ones included

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return rmsnorm(x, gain, _EPS)

    def _add_norm(self, stream: Tensor, branch: Tensor, gain: Tensor) -> Tensor:
        return add_rmsnorm(stream, branch, gain, _EPS)

    def _activation(self, x: Tensor) -> Tensor:
        return swiglu(x)

    def _attention(self, qkv: Tensor, layer: Layer, cache: Tensor | None) -> Tensor:
        assert cache is not None and self.weights.turns is not None
        q = rotate_and_store(qkv, cache, self.lengths, self.weights.turns, layer.qk_norms, _EPS)
        batch, _, query_len, _ = q.shape
        if query_len == 1:
            return decode_attention(q[:, :, 0], cache[0], cache[1], self.lengths).view(batch, 1, -1)
        keys, values = cache[:, :, :, :query_len]
        return attention(q, keys, values, causal=True).transpose(1, 2).reshape(batch, query_len, -1)


@dataclass(frozen=True)
class OneTokenDecoder(FusedDecoder):
    """For the next token of one sequence, with unquantized weights, on Hopper.

    The residual sums, the norms and SwiGLU happen inside a layer's four matrix-vector kernels.
    Every kernel starts before the last has ended, so that DRAM idles less between them.
    """

    def logits(self, tokens: Tensor, cache: Tensor | None = None) -> Tensor:
        assert tokens.shape == (1, 1) and cache is not None and self.weights.turns is not None
        weights, lengths, turns = self.weights, self.lengths, self.weights.turns
        stream, x = self._embed(tokens), None
        spare = torch.empty_like(stream)  # the residual stream goes back and forth between the two
        for layer, kept in zip(weights.layers, cache, strict=True):
            x = _matvec(stream, layer.qkv, AddNorm(x, spare, layer.attention_norm, _EPS))
            x = rotate_and_store(x[None], kept, lengths, turns, layer.qk_norms, _EPS, True)
            x = decode_attention(x[:, :, 0], kept[0], kept[1], lengths, dependent=True)
            x = _matvec(x, layer.output)
            x = _matvec(spare, layer.up, AddNorm(x, stream, layer.mlp_norm, _EPS), gated=True)
            x = _matvec(x, layer.down)
        return _matvec(stream, weights.head, AddNorm(x, spare, weights.final_norm, _EPS))


def _matvec(x: Tensor, layer: Linear, norm: AddNorm | None = None, gated: bool = False) -> Tensor:
    assert isinstance(layer.weight, Tensor)
    return matvec(x, layer.weight, layer.bias, norm, gated=gated)


def rotary_turns(capacity: int, head_dim: int, theta: float = 10_000.0) -> Tensor:
    rates = theta ** -(torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
    angles = torch.arange(capacity)[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], 1).float()


def random_weights(
    model: Model, precision: Precision, device: torch.device, positions: int = 0
) -> Weights:
    """The same every time, with a rotary table of `positions` rows, if any.

    All the layers together add about as much to the stream as the embedding does: more would make
    a deep model amplify its own rounding past the check.
    """
    block, mlp = model.layers[0].mixer, model.layers[0].mlp
    assert isinstance(block, GroupedAttention) and isinstance(mlp, Mlp), "only dense models run"
    generator = torch.Generator(device).manual_seed(0)

    def normal(*sizes: int, std: float, mean: float = 0.0) -> Tensor:
        empty = torch.empty(sizes, dtype=TORCH_DTYPES[precision.dtype], device=device)
        return empty.normal_(mean, std, generator=generator)

    def gains(*sizes: int) -> Tensor:
        return normal(*sizes, std=0.1, mean=1.0)

    def projection(matrix: Matrix, gain: float, queries: int) -> Linear:
        weight = normal(matrix.outputs, matrix.inputs, std=gain * matrix.inputs**-0.5)
        weight[:queries] *= _QUERY_GAIN
        bias = normal(matrix.outputs, std=0.1 * gain) if matrix.bias else None
        bits = precision.integer_bits(matrix)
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
    turns = rotary_turns(positions, block.head_dim).to(device) if positions else None
    return Weights(
        block, embedding, tuple(layers), gains(model.width), Linear(head), turns, mlp.gated
    )
