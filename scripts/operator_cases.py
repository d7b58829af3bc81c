"""Random single operators, at the sizes and layouts that networks give them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Run = Callable[[], Any]
HALF, FULL = torch.bfloat16, torch.float32
_FEW_CHANNELS = (16, 24, 32, 48, 64, 64, 96, 128, 128, 160, 192)
_CHANNELS = (*_FEW_CHANNELS, 256, 256, 320, 384, 512, 640, 768, 1024, 1280, 2048)
_WIDTHS = (64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280, 2048, 3072, 4096, 8192)
_SIDES = (7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256)
_VOCABULARIES = (1000, 8192, 30522, 32000, 32128, 50257, 50304, 51865, 128256)
_LONGEST_LIST = 30  # whose tensors' shapes the profiler records
_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Draw(Random):
    """Each method that gives a `Run` draws one case."""

    most_elements = 2e8

    def between(self, low: float, high: float) -> int:
        return max(1, round(low * (high / low) ** self.random()))

    def elements(self) -> int:
        least = self.most_elements / self.choice((1e4, 200, 200))
        return self.between(least, self.most_elements)

    def dtype(self, fp32_share: float = 0.3) -> torch.dtype:
        return FULL if self.random() < fp32_share else HALF

    def laid_out(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        layout = _LAST.get(tensors[0].ndim) if self.random() < 0.5 else None
        return [t.to(memory_format=layout) if layout else t for t in tensors]

    def image_shape(self, channels: int, axes: int = 2, widest: int = 0) -> tuple[int, ...]:
        """A batch of at most 512 that comes near a drawn number of elements."""
        elements, widest = self.elements(), max(widest, channels)
        sides = _SIDES if axes > 1 else (100, 256, 500, 1024, 1500, 3000, 16000)
        fitting = [s for s in sides if elements / 512 <= widest * s**axes <= elements]
        side = self.choice(fitting or sides[:1])
        return max(1, min(512, elements // (widest * side**axes))), channels, *[side] * axes

    def image(self, dtype: torch.dtype) -> Tensor:
        shape = self.image_shape(self.choice(_CHANNELS), self.choice((2,) * 8 + (1, 3)))
        return self.laid_out([torch.randn(shape, dtype=dtype)])[0]

    def rows(self, dtype: torch.dtype, widths: Sequence[int] = _WIDTHS) -> Tensor:
        width = self.choice(widths)
        return torch.randn(max(1, self.elements() // width), width, dtype=dtype)

    def convolution(self) -> Run:
        kind = self.choice(
            ("plain",) * 7 + ("depthwise",) * 3 + ("grouped", "stem", "patches", "up")
        )
        axes, inputs = self.choice((2,) * 7 + (1, 3)), self.choice(_CHANNELS)
        outputs = self.choice([c for c in _CHANNELS if inputs / 6 <= c <= inputs * 6])
        outputs = self.choice((inputs, outputs, outputs, outputs))
        taps, stride, groups = self.choice((1, 1, 3, 3, 3, 3, 5)), self.choice((1, 1, 1, 2)), 1
        if kind == "depthwise":
            outputs, groups, taps = (
                inputs,
                inputs,
                self.choice((3, 3, 5, 7) if axes > 1 else (3, 31)),
            )
        elif kind == "grouped":
            outputs, taps = inputs, 3
            groups = inputs // self.choice([w for w in (4, 8, 16, 32, 64) if inputs % w == 0])
        elif kind == "stem":  # and a head, which has as few channels going out
            inputs, outputs = self.choice((1, 3, 3, 3, 4)), self.choice((32, 64, 96, 128, 320))
            taps, stride = self.choice((3, 3, 7)), self.choice((1, 2))
            if self.random() < 0.25:
                inputs, outputs, taps, stride = outputs, inputs, self.choice((1, 3)), 1
        elif kind == "patches":
            taps = stride = self.choice((2, 4, 8, 14, 16, 32)[: 6 if axes < 3 else 2])
            inputs = self.choice((3, 4, 96, 192) if taps < 8 else (3,))
            outputs = self.choice((96, 192, 384, 768, 1024))
        elif kind == "up":
            taps, stride = self.choice((2, 3, 4)), 2
        grows = stride**axes if kind == "up" else 1 / stride**axes
        shape = self.image_shape(inputs, axes, math.ceil(outputs * grows))
        if (
            min(shape[2:]) < stride
            or math.prod(shape) * outputs // groups * taps**axes > 1e12 * stride**axes
        ):
            return self.convolution()
        dtype, sides = self.dtype(0.15), [taps] * axes
        channels = (inputs, outputs) if kind == "up" else (outputs, inputs // groups)
        x, weight = self.laid_out(
            [torch.randn(s, dtype=dtype) for s in (shape, (*channels, *sides))]
        )
        padding = 0 if taps == stride else (taps - 1) // 2
        settings = [stride] * axes, [padding] * axes, [1] * axes, kind == "up", [0] * axes, groups
        return convolved(x, weight, *settings)

    def batch_norm(self) -> Run:
        x, training = self.image(self.dtype(0.2)), self.random() < 0.65
        kept = FULL if training else self.choice((x.dtype, x.dtype, FULL))
        weight, bias, mean, variance = torch.rand(4, x.shape[1], dtype=kept).unbind()
        return both(
            lambda x, w, b: F.batch_norm(x, mean, variance, w, b, training), x, weight, bias
        )

    def layer_norm(self) -> Run:
        x = self.rows(self.dtype(0.5))
        shape, weight = x.shape[1:], x[0].clone()
        plain = partial(F.layer_norm, normalized_shape=shape)
        return self.choice(
            [
                *[both(lambda x, w, b: F.layer_norm(x, shape, w, b), x, weight, weight)] * 4,
                both(lambda x, w: F.rms_norm(x, shape, w), x, weight),
                both(plain, x),
            ]
        )

    def group_norm(self) -> Run:
        x = self.image(self.dtype(0.5))
        groups = self.choice([g for g in (1, 8, 32, 32, 32, x.shape[1]) if x.shape[1] % g == 0])
        weight = torch.rand(x.shape[1], dtype=x.dtype)
        return both(lambda x, w, b: F.group_norm(x, groups, w, b), x, weight, weight)

    def pooling(self) -> Run:
        shape = self.image_shape(channels := self.choice(_CHANNELS), 2, 2 * channels)
        (x,) = self.laid_out([torch.randn(shape, dtype=self.dtype())])
        window = self.choice(((2, 2, 0), (3, 2, 1), (3, 1, 1)))
        functions: list[Callable[..., Tensor]] = [
            lambda x: F.max_pool2d(x, *window),
            lambda x: F.max_pool2d(x, *window),
            lambda x: F.avg_pool2d(x, *window),
            partial(F.adaptive_avg_pool2d, output_size=self.choice((1, 1, 7))),
            partial(F.interpolate, scale_factor=2),
            partial(F.interpolate, scale_factor=2, mode="bilinear"),
        ]
        return both(self.choice(functions), x)

    def reduction(self) -> Run:
        x = self.choice((self.rows, self.rows, self.image))(self.dtype())
        spatial = tuple(range(2, x.ndim)) or (1,)
        axes = self.choice(((0,), (0,), (-1,), (-1,), spatial, (0, *spatial), tuple(range(x.ndim))))
        functions = (torch.sum, torch.sum, torch.mean, torch.mean, torch.amax, torch.var)
        return partial(self.choice((*functions, torch.linalg.vector_norm)), x, dim=axes)

    def softmax(self) -> Run:
        if self.random() < 0.4:
            x = self.rows(self.dtype(0.6), _VOCABULARIES)
            labels = torch.randint(x.shape[1], x.shape[:1])
            return both(lambda x: F.cross_entropy(x, labels), x)
        x = self.rows(
            self.dtype(0.5), (49, 64, 77, 128, 197, 256, 512, 577, 1024, 1500, 2048, 4096)
        )
        return both(partial(F.softmax, dim=-1, dtype=self.choice((None, None, FULL))), x)

    def lookup(self) -> Run:
        width, count = self.choice(_WIDTHS[:14]), self.choice((2, 32, 512, *_VOCABULARIES))
        table = torch.randn(
            min(count, int(self.most_elements) // width), width, dtype=self.dtype(0.6)
        )
        rows = torch.randint(len(table), (max(1, self.elements() // width // 4),))
        spread = rows[:, None].expand(-1, width)
        functions: list[Callable[..., Tensor]] = [lambda t: F.embedding(rows, t)] * 3
        functions += [
            lambda t: t[rows],
            lambda t: t.index_select(0, rows),
            lambda t: t.gather(0, spread),
        ]
        return both(self.choice(functions), table)

    def copy(self) -> Run:
        x, image = self.rows(dtype := self.dtype()), self.image(dtype)
        other, head = HALF if dtype == FULL else FULL, self.choice((32, 64))
        heads = x[: len(x) // 128 * 128].view(-1, 128, x.shape[1] // 32, 32)
        runs: list[Run] = [
            lambda: x.to(other),
            lambda: x.to(other),
            lambda: x.T.contiguous(),
            lambda: x.T.to(other, memory_format=torch.contiguous_format),
            lambda: heads.transpose(1, 2).contiguous(),
            lambda: image.movedim(1, -1).contiguous(),
            lambda: image.movedim(1, -1).clone().movedim(-1, 1).contiguous(),
            lambda: x[:, : x.shape[1] // 2].contiguous(),
            lambda: x[:1].expand_as(x).contiguous(),
            lambda: (x.clone(), torch.zeros_like(x)),
            lambda: (
                torch.cat([x, x], 0),
                torch.cat([x, x[:, :head]], 1),
                torch.cat([x[:, 1:], x], 1),
            ),
            lambda: torch.cat([image, image], 1),
            lambda: F.pad(image, (1, 1)),
            lambda: (image.roll(3, -1), image.flip(-1)),
        ]
        return self.choice(runs)

    def pointwise(self) -> Run:
        x = self.choice((self.rows, self.image))(dtype := self.dtype(0.35))
        y, mask = torch.randn_like(x), torch.rand_like(x) < 0.5
        mixed = y.to(HALF if dtype == FULL else FULL)
        across = torch.randn(x.shape[::-1], dtype=dtype).permute(*range(x.ndim)[::-1])
        channel = torch.randn(x.shape[1], *[1] * (x.ndim - 2), dtype=dtype)
        unary: list[Callable[..., Tensor]] = [F.relu, F.gelu, F.silu, torch.tanh, torch.sigmoid]
        unary += [partial(F.gelu, approximate="tanh"), F.hardswish, F.relu6, F.leaky_relu, F.mish]
        unary += [torch.exp, torch.rsqrt, torch.square, lambda x: x**3, partial(F.dropout, p=0.1)]
        runs: list[Run] = [
            *[both(self.choice(unary), x)] * 7,
            lambda: (x + y, x * 0.5, x / y, y.add_(x)),
            lambda: (x + mixed, mixed * x),
            lambda: (x * channel, y.add_(channel), x * mixed[..., :1]),
            lambda: x + across,
            lambda: (torch.where(mask, x, y), x.masked_fill(mask, 0), x > 0),
            both(F.mse_loss, x, y),
        ]
        return self.choice(runs)

    def optimizer(self) -> Run:
        largest = self.elements() // 8 + 64
        weights = [
            torch.randn(self.between(64, largest)) for _ in range(self.between(8, _LONGEST_LIST))
        ]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        kind = self.choice(
            (torch.optim.AdamW, torch.optim.AdamW, partial(torch.optim.SGD, momentum=0.9))
        )
        options: dict[str, Any] = {self.choice(("fused", "fused", "foreach")): True}
        optimizer = kind(weights, **options)
        optimizer.step()  # which makes its state
        return optimizer.step

    def linear(self) -> Run:
        dtype, width = self.dtype(0.08), self.choice(_WIDTHS)
        out = self.choice((*_WIDTHS, width, 3 * width, 4 * width, 4 * width, *_VOCABULARIES[::2]))
        rows = max(1, min(self.elements() // max(width, out), int(2e11 / (width * out))))
        rows = self.choice((rows, -(-rows // 128) * 128, -(-rows // 128) * 128))
        shapes = [(rows, width), (out, width), (out,)][: self.choice((2, 3, 3))]
        return both(F.linear, *(torch.randn(shape, dtype=dtype) for shape in shapes))

    def attention(self) -> Run:
        lengths = (49, 64, 77, 128, 197, 256, 384, 512, 577, 1024, 1500, 2048, 4096)
        queries, size = self.choice(lengths), self.choice((32, 40, 64, 64, 64, 64, 72, 80, 128))
        keys, heads = (
            self.choice((queries,) * 3 + (self.choice(lengths),)),
            self.choice((4, 8, 12, 16)),
        )
        batch = max(
            1, self.elements() // (heads * max(queries, keys) * max(4 * size, queries // 4))
        )
        dtype = self.dtype(0.1)
        q, k, v = (
            torch.randn(batch, n, heads, size, dtype=dtype).transpose(1, 2)
            for n in (queries, keys, keys)
        )
        kind = self.choice(
            ("plain", "plain", "causal", "mask", "bias", "trained bias", "written out")
        )
        fused = partial(F.scaled_dot_product_attention, dropout_p=self.choice((0.0, 0.0, 0.1)))
        if kind == "written out":
            return both(lambda q, k, v: (q @ k.mT) @ v, q, k, v)
        if kind in ("plain", "causal"):
            return both(partial(fused, is_causal=kind == "causal" and keys == queries), q, k, v)
        bias = torch.randn(
            *((batch, 1) if kind == "mask" else (1, heads)), queries, keys, dtype=dtype
        )
        if kind == "trained bias":
            return both(fused, q, k, v, bias)
        return both(partial(fused, attn_mask=bias), q, k, v)


def both(function: Callable[..., Tensor], *tensors: Tensor) -> Run:
    """The forward pass, and the gradient of every tensor."""

    def run() -> None:
        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        output = function(*inputs)
        torch.autograd.grad(output, inputs, output.detach())

    return run


def convolved(x: Tensor, weight: Tensor, *settings: Any) -> Run:
    """Each gradient is a call of its own, so that it is timed by itself."""

    def run() -> None:
        y = torch.ops.aten.convolution(x, weight, None, *settings)
        for wanted in ([True, False, False], [False, True, False]):
            torch.ops.aten.convolution_backward(y, x, weight, None, *settings, wanted)

    return run
