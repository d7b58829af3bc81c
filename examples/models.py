"""The models that the Your model page opens with. They need only torch.

Each function returns a module and its inputs, and its whole-number arguments become sliders. A
plain default such as `batch=32` is enough: `perfcore.param` only adds limits, help and a size for
CPUs. Try `perfcore module examples/models.py:vision batch=64,128 --train --advise`.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from perfcore import param

HEAD_DIM = 64


def _split_heads(x):
    """(batch, tokens, width) to (batch, heads, tokens, HEAD_DIM)."""
    return x.unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)


def _merge_heads(x):
    return x.transpose(1, 2).flatten(2)


def _conv_norm(channels_in, channels_out, size=1, stride=1, groups=1):
    conv = nn.Conv2d(channels_in, channels_out, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(channels_out))


class InvertedResidual(nn.Module):
    """Widen, filter each channel by itself, weigh the channels, and narrow again."""

    def __init__(self, channels_in, channels_out, stride):
        super().__init__()
        wide = 4 * channels_in
        self.expand = _conv_norm(channels_in, wide)
        self.depthwise = _conv_norm(wide, wide, 3, stride, groups=wide)
        self.excite = nn.Sequential(
            nn.Linear(wide, channels_in), nn.SiLU(), nn.Linear(channels_in, wide), nn.Sigmoid()
        )
        self.project = _conv_norm(wide, channels_out)

    def forward(self, x):
        y = F.silu(self.depthwise(F.silu(self.expand(x))))
        y = self.project(y * self.excite(y.mean((2, 3)))[:, :, None, None])
        return x + y if x.shape == y.shape else y


class MobileClassifier(nn.Module):
    def __init__(self, channels, blocks):
        super().__init__()
        self.stem = nn.Sequential(_conv_norm(3, channels, 3, stride=2), nn.SiLU())
        self.stages = nn.Sequential()
        for _ in range(4):
            first = InvertedResidual(channels, 2 * channels, stride=2)
            channels *= 2
            rest = [InvertedResidual(channels, channels, stride=1) for _ in range(blocks - 1)]
            self.stages.append(nn.Sequential(first, *rest))
        self.head = nn.Linear(channels, 1000)

    def forward(self, images):
        return self.head(self.stages(self.stem(images)).mean((2, 3)))


def vision(
    batch=param(128, cpu_default=2, help="Images in one step"),
    side=param(224, low=64, high=4096, cpu_default=64, help="An image's height and width"),
    channels=param(32, high=512, cpu_default=8, help="Of the stem. Each stage doubles them"),
    blocks=param(2, high=8, cpu_default=1, help="Blocks in each of the four stages"),
):
    """An image classifier of depthwise convolutions, in the style of EfficientNet."""
    return MobileClassifier(channels, blocks), torch.randn(batch, 3, side, side)


class WrittenOutAttention(nn.Module):
    """As in the textbook, so every score is written to memory and read back."""

    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = map(_split_heads, self.qkv(x).chunk(3, -1))
        scores = q @ k.transpose(-2, -1) / math.sqrt(HEAD_DIM)
        return self.out(_merge_heads(scores.softmax(-1) @ v))


class GatedMLP(nn.Module):
    def __init__(self, width, hidden, activation):
        super().__init__()
        self.gate_up = nn.Linear(width, 2 * hidden, bias=False)
        self.activation = activation
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(self.activation(gate) * up)


class Block(nn.Module):
    def __init__(self, width, norm, attention, mlp):
        super().__init__()
        self.attention_norm, self.attention = norm(width), attention
        self.mlp_norm, self.mlp = norm(width), mlp

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class TextEncoder(nn.Module):
    def __init__(self, vocabulary, positions, width, layers):
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.Sequential()
        for _ in range(layers):
            mlp = GatedMLP(width, 2 * width, nn.GELU())
            self.blocks.append(Block(width, nn.LayerNorm, WrittenOutAttention(width), mlp))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.norm(self.blocks(self.words(tokens) + self.positions(positions))).mean(1)


def encoder(
    batch=param(32, cpu_default=2, help="Passages in one step"),
    seq=param(1024, high=65536, cpu_default=32, help="Tokens in each passage"),
    heads=param(12, high=128, cpu_default=1, help="Attention heads, each 64 wide"),
    layers=param(6, high=64, cpu_default=2, help="Transformer blocks"),
):
    """A text encoder for retrieval, whose attention is written out by hand."""
    model = TextEncoder(8192, seq, heads * HEAD_DIM, layers)
    return model, torch.randint(8192, (batch, seq))


class CrossAttention(nn.Module):
    """Each pixel attends to the prompt."""

    def __init__(self, channels, prompt_width):
        super().__init__()
        self.norm, self.q = nn.LayerNorm(channels), nn.Linear(channels, channels)
        self.kv, self.out = nn.Linear(prompt_width, 2 * channels), nn.Linear(channels, channels)

    def forward(self, x, prompt):
        q = self.q(self.norm(x.flatten(2).transpose(1, 2)))
        q, k, v = map(_split_heads, (q, *self.kv(prompt).chunk(2, -1)))
        mixed = self.out(_merge_heads(F.scaled_dot_product_attention(q, k, v)))
        return x + mixed.transpose(1, 2).reshape(x.shape)


class DenoisingBlock(nn.Module):
    def __init__(self, channels, prompt_width):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(16, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, 1, 1)
            )
            for _ in range(2)
        )
        self.noise_level = nn.Linear(prompt_width, channels)
        self.attention = CrossAttention(channels, prompt_width)

    def forward(self, x, noise_level, prompt):
        y = self.first(x) + self.noise_level(noise_level)[:, :, None, None]
        return self.attention(x + self.second(y), prompt)


class Denoiser(nn.Module):
    """Three resolutions, which trade pixels for channels on the way down and back on the way up."""

    def __init__(self, channels, prompt_width):
        super().__init__()
        widths = [channels, 2 * channels]
        self.noise_level = nn.Sequential(nn.Linear(1, prompt_width), nn.SiLU())
        self.stem, self.head = nn.Conv2d(4, channels, 3, 1, 1), nn.Conv2d(channels, 4, 3, 1, 1)
        self.down = nn.ModuleList(DenoisingBlock(width, prompt_width) for width in widths)
        self.shrink = nn.ModuleList(nn.Conv2d(width, 2 * width, 3, 2, 1) for width in widths)
        self.middle = DenoisingBlock(4 * channels, prompt_width)
        self.grow = nn.ModuleList(nn.Conv2d(2 * width, width, 1) for width in widths[::-1])
        self.up = nn.ModuleList(DenoisingBlock(width, prompt_width) for width in widths[::-1])

    def forward(self, latents, noise_level, prompt):
        x, skips, conditions = self.stem(latents), [], (self.noise_level(noise_level), prompt)
        for block, shrink in zip(self.down, self.shrink, strict=True):
            skips.append(block(x, *conditions))
            x = shrink(skips[-1])
        x = self.middle(x, *conditions)
        for grow, block, skip in zip(self.grow, self.up, skips[::-1], strict=True):
            x = block(skip + F.interpolate(grow(x), skip.shape[2:]), *conditions)
        return self.head(x)


def diffusion(
    batch=param(32, cpu_default=1, help="Latent images in one step"),
    side=param(64, low=8, high=1024, cpu_default=8, help="A latent's height and width"),
    heads=param(4, high=32, cpu_default=1, help="At full resolution, each with 64 channels"),
):
    """One denoising step of a latent diffusion model, which attends to a prompt of 77 tokens."""
    inputs = {
        "latents": torch.randn(batch, 4, side, side),
        "noise_level": torch.rand(batch, 1),
        "prompt": torch.randn(batch, 77, 512),
    }
    return Denoiser(heads * HEAD_DIM, 512), inputs


class CausalAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = map(_split_heads, self.qkv(x).chunk(3, -1))
        return self.out(_merge_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True)))


class Scored(NamedTuple):
    loss: torch.Tensor  # a training step descends an output's `loss`, where it has one


class Decoder(nn.Module):
    def __init__(self, vocabulary, width, layers):
        super().__init__()
        self.words, self.blocks = nn.Embedding(vocabulary, width), nn.Sequential()
        for _ in range(layers):
            mlp = GatedMLP(width, 3 * width, nn.SiLU())
            self.blocks.append(Block(width, nn.RMSNorm, CausalAttention(width), mlp))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens, labels):
        logits = self.head(self.norm(self.blocks(self.words(tokens))))
        return Scored(F.cross_entropy(logits.flatten(0, 1), labels.flatten()))


def decoder(
    batch=param(16, cpu_default=2, help="Sequences in one step"),
    seq=param(1024, high=65536, cpu_default=32, help="Tokens in each sequence"),
    heads=param(16, high=128, cpu_default=1, help="Attention heads, each 64 wide"),
    layers=param(8, high=64, cpu_default=2, help="Transformer blocks"),
    vocabulary=param(32001, high=2**20, cpu_default=251, help="32,000 words and a padding token"),
):
    """A small language model that scores each next token. Its vocabulary is misaligned."""
    tokens, labels = torch.randint(vocabulary, (2, batch, seq))
    return Decoder(vocabulary, heads * HEAD_DIM, layers), (tokens, labels)
