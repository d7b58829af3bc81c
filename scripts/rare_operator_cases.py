"""Random single operators of the kinds that only some families of networks have."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from operator_cases import FULL, HALF, Draw, Run, both, convolved
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

Functions = list[Callable[..., Tensor]]
_WIDTHS = (32, 64, 128, 256, 256, 512, 768, 1024, 2048)


class RareDraw(Draw):
    def fewer(self) -> int:
        """Elements, for an operator that is far slower than a copy."""
        return self.between(self.most_elements / 2e4, self.most_elements / 5)

    def table(self, dtype: torch.dtype, narrowest: int = 4, widest: int = 200_000) -> Tensor:
        elements = self.fewer()
        width = self.between(narrowest, widest)
        width = self.choice((width, 1 << width.bit_length() - 1))
        return torch.randn(max(elements // width, 1), width).mul_(1000).to(dtype)

    def pictures(self, axes: int = 2, growth: float = 1) -> Tensor:
        channels = self.choice((3, 19, 32, 64, 128, 256, 256, 512))
        shape = self.image_shape(channels, axes, math.ceil(4 * channels * growth))
        return self.laid_out([torch.randn(shape, dtype=self.dtype(0.5))])[0]

    def other_convolution(self) -> Run:
        """Dilated, video, oblong, of a mobile network's widths, or a detector's head."""
        kind = self.choice(("dilated", "video", "mobile") * 3 + ("oblong", "head", "misaligned"))
        axes = 3 if kind == "video" else self.choice((1, 2, 2, 2)) if kind == "dilated" else 2
        inputs, outputs = self.choice(_WIDTHS[: 6 if axes == 3 else 9]), self.choice(_WIDTHS[:6])
        taps, strides, dilation, groups = [3] * axes, [1] * axes, 1, 1
        if kind == "dilated":
            dilation = self.choice((2, 2, 4, 6, 12, 18, 24, 36) if axes > 1 else (2, 3, 9, 64))
            if self.random() < 0.2:
                outputs = groups = inputs
        elif kind == "video":
            taps = self.choice((taps, taps, taps, [1, 3, 3], [3, 1, 1], [1, 1, 1]))
            strides = self.choice((strides, strides, strides, [2, 2, 2], [1, 2, 2]))
            if self.random() < 0.15:
                inputs, outputs, taps, strides = 3, 64, [self.choice((1, 3, 5)), 7, 7], [1, 2, 2]
        elif kind == "mobile":
            inputs, outputs = 8 * self.between(2, 200), 8 * self.between(2, 64)
            taps = [self.choice((1, 1, 3, 5))] * 2
            if taps[0] > 1:
                outputs, groups, strides = inputs, inputs, [self.choice((1, 1, 2))] * 2
            elif self.random() < 0.5:
                inputs, outputs = outputs, inputs
        elif kind == "oblong":
            taps = self.sample((1, self.choice((3, 7))), 2)
        else:
            outputs, taps = self.between(9, 900), [self.choice((1, 3))] * 2
            inputs = 256 if kind == "head" else self.between(12, 500)
        batch, _, *sides = self.image_shape(inputs, min(axes, 2), outputs * (axes - 1 or 1) ** 4)
        sides = [self.choice((2, 4, 8, 16)), *sides] if axes == 3 else sides
        shapes = (batch, inputs, *sides), (outputs, inputs // groups, *taps)
        if batch * math.prod(sides) * math.prod(shapes[1]) > 1500 * self.most_elements:
            return self.other_convolution()
        dtype = self.dtype(0.08)
        x, weight = self.laid_out([torch.randn(shape, dtype=dtype) for shape in shapes])
        padding = [dilation * (each // 2) for each in taps]
        return convolved(x, weight, strides, padding, [dilation] * axes, False, [0] * axes, groups)

    def recurrent(self) -> Run:
        kind: Any = self.choice((nn.LSTM, nn.LSTM, nn.LSTM, nn.GRU, nn.GRU, nn.RNN))
        dtype, hidden = self.choice((FULL, HALF, torch.float16)), self.choice(_WIDTHS[1:])
        sizes = self.between(8, 64), 2 ** self.randrange(10), self.choice((80, hidden, hidden))
        settings = {"num_layers": self.choice((1, 1, 2, 3)), "bidirectional": self.random() < 0.4}
        network = kind(sizes[2], hidden, **settings, dtype=dtype)
        x = torch.randn(sizes, dtype=dtype, requires_grad=True)
        if self.random() < 0.4:
            return partial(torch.no_grad()(network.eval()), x)
        return lambda: network(x)[0].sum().backward()

    def sorting(self) -> Run:
        x = self.table(self.choice((FULL, FULL, HALF, torch.int64)), 4, 2_000_000)
        if self.random() < 0.45:
            return partial(torch.sort, x, stable=self.random() < 0.3)
        x = x if x.is_floating_point() else x.float()
        k = min(self.choice((1, 2, 2, 8, 8, 50, 300, 2000)), x.shape[1] // 2)
        return partial(torch.topk, x, k, sorted=self.random() < 0.8)

    def scan(self) -> Run:
        x = self.table(self.choice((FULL, FULL, HALF, torch.int64)), 8, 20_000)
        runs: list[Run] = [lambda: x.cumsum(-1)] * 3 + [lambda: x.flatten().cumsum(0)]
        runs += [lambda: x[:4096].cumsum(0), lambda: x.cumprod(-1)]
        runs += [lambda: x[: len(x) // 32 * 32].view(-1, 32, x.shape[1]).cumsum(1)]
        return self.choice(runs)

    def fourier(self) -> Run:
        axes = self.choice((1, 1, 2, 2, 3))
        sides = [(256, 400, 512, 768, 1024, 4096, 16384, 65536), (14, 32, 56, 64, 128, 256, 512)]
        shape = [self.choice([*sides, (16, 32, 64)][axes - 1])] * axes
        x = torch.randn(max(self.fewer() // math.prod(shape), 1), *shape)
        along = tuple(range(1, axes + 1))
        if self.random() < 0.35:
            return partial(torch.fft.fftn, torch.complex(x, x), dim=along)
        return lambda: torch.fft.irfftn(torch.fft.rfftn(x, dim=along), dim=along)

    def resampling(self) -> Run:
        kind = self.choice(("grid", "grid", "resize", "resize", "resize", "pool", "pool"))
        axes = self.choice((2, 2, 2, 3) if kind == "grid" else (1, 2, 2, 2, 2, 3))
        if kind == "grid":
            x = self.pictures(axes)
            corners = torch.eye(axes, axes + 1).expand(len(x), -1, -1)
            grid = F.affine_grid(corners, [*x.shape], align_corners=False)
            grid += self.choice((0.02, 0.1, 0.5)) * torch.randn_like(grid)
            return both(partial(F.grid_sample, align_corners=False), x.float(), grid)
        if kind == "pool":
            name = self.choice(("max", "avg", "adaptive_avg", "adaptive_max"))
            windows = [(2, 2), (3, 2, 1), (3, 1, 1), *[(5, 1, 2), (7, 7)] * (axes < 3)]
            settings = (self.choice((1, 2, 3, 6)),) if "_" in name else self.choice(windows)
            return both(
                lambda x: getattr(F, f"{name}_pool{axes}d")(x, *settings), self.pictures(axes)
            )
        scale = self.choice((0.5, 2, 2, 4, 8, 16) if axes < 3 else (2,))
        smooth = (("linear",), ("bilinear",) * 3 + ("bicubic",), ("trilinear",))[axes - 1]
        resize = partial(F.interpolate, mode=self.choice(("nearest", *smooth)))
        x = self.pictures(axes, max(scale, 1) ** axes)
        x = x.float() if scale > 4 else x  # in 16 bits, one such gradient can take a minute
        if axes == 2 and self.random() < 0.2:  # a pooled image is spread out again
            pooled = x[:8, :, :1, :1].float().expand(-1, -1, *[self.choice((1, 1, 2, 6))] * 2)
            sides = [self.choice((16, 32, 64))] * 2
            return both(partial(F.interpolate, size=sides, mode="bilinear"), pooled.contiguous())
        return both(partial(resize, scale_factor=scale), x)

    def scattering(self) -> Run:
        x = self.table(self.dtype(0.6), 8, 4096)
        targets = max(len(x) // self.choice((1, 2, 8, 32)), 1)
        rows, columns = torch.randint(targets, x.shape[:1]), torch.randint(x.shape[1], x.shape)
        spread, into = rows[:, None].expand_as(x), torch.zeros_like(x[:targets])
        sliding = (torch.arange(x.shape[1]) + rows[:, None]) % x.shape[1]
        bags, mode = (
            torch.arange(0, len(x), self.choice((1, 4, 20, 80))),
            self.choice(("sum", "mean")),
        )
        runs: list[Run] = [
            both(lambda x: x.gather(1, columns), x),
            both(lambda x: x.gather(1, sliding), x),
            both(lambda x: x.index_select(1, columns[0]), x),
            lambda: (x[:, columns[0]], x[rows[:, None], columns]),
            lambda: torch.empty_like(x).scatter_(1, sliding, x),
            lambda: into.scatter_add_(0, spread, x),
            lambda: into.scatter_reduce_(0, spread, x, "amax"),
            lambda: into.index_add_(0, rows, x),
            lambda: (into.index_put_((rows,), x), into.index_copy_(0, rows, x)),
            *[both(lambda table: F.embedding_bag(rows, table, bags, mode=mode), into.float())] * 2,
        ]
        return self.choice(runs)

    def one_pass(self) -> Run:
        x = self.pictures()
        labels = torch.randint(x.shape[1], x[:, 0].shape)
        slopes, rows = torch.rand(x.shape[1], dtype=x.dtype), self.table(x.dtype, 64, 8192)
        functions: Functions = [
            partial(
                F.pad, pad=[self.choice((1, 3))] * 4, mode=self.choice(("reflect", "replicate"))
            ),
            lambda x: F.pad(x.flatten(2), (3, 3), "reflect"),
            lambda x: F.unfold(x[:8], 3, padding=1),
            lambda x: x.flatten(2).unfold(2, 8, 4).contiguous(),
            lambda x: F.glu(torch.cat([x, x], 1), 1),
            lambda x: F.prelu(x, slopes),
            lambda x: x.softmax(1),
            lambda x: F.cross_entropy(x, labels),
            torch.tril,
        ]
        edges, counted = (
            rows[0].sort()[0],
            torch.randint(self.choice((8, 64, 256)), (len(rows) * 8,)),
        )
        runs: list[Run] = [both(self.choice(functions), x)] * 11
        runs += [both(lambda v, g: torch._weight_norm(v, g, 0), rows, rows[:, :1].clone())]
        runs += [lambda: (torch.histc(counted.float(), 256, 0, 256), torch.bucketize(rows, edges))]
        return self.choice(runs)

    def joining(self) -> Run:
        """Many parts of unequal size, and sums over a part of the whole."""
        widths = [
            self.choice((64, 128, 256, 512)),
            *[self.choice((16, 32, 48))] * self.between(1, 32),
        ]
        (batch, _, *sides), dtype = self.image_shape(sum(widths)), self.dtype(0.2)
        parts = self.laid_out([torch.randn(batch, n, *sides, dtype=dtype) for n in widths[:29]])
        return lambda: [torch.cat(parts, 1)[:, -widths[1] :].add(parts[-1])]

    def batched(self) -> Run:
        """The products of windows, of experts, and of spectral layers."""
        kind = self.choice(("windows", "windows", "experts", "experts", "complex"))
        if kind == "experts":
            count, k, n = self.choice((8, 16, 64, 128)), *self.choices(_WIDTHS[4:], k=2)
            tokens = max(self.fewer() // k // 16, count)
            ends = torch.randint(count, (tokens,)).bincount(minlength=count).cumsum(0).mul(16).int()
            x, weight = (
                torch.randn(16 * tokens, k, dtype=HALF),
                torch.randn(count, n, k, dtype=HALF),
            )
            return both(lambda x, weight: torch._grouped_mm(x, weight.mT, ends), x, weight)
        m, k = self.choice((16, 49, 64, 100, 144, 196, 256)), self.choice((16, 32, 32, 64))
        dtype = torch.complex64 if kind == "complex" else self.dtype(0.2)
        a = torch.randn(max(self.fewer() // (m * max(m, k)), 1), m, k, dtype=dtype)
        return both(lambda q, k, v: (q @ k.mT) @ v, a, a.clone(), a.clone())

    def flash_dropout(self) -> Run:
        length, size = self.choice((128, 256, 512, 1024, 2048)), self.choice((64, 64, 128))
        q = torch.randn(max(self.fewer() // (8 * length * size), 1), 8, length, size, dtype=HALF)
        attend = partial(
            F.scaled_dot_product_attention, dropout_p=0.1, is_causal=self.random() < 0.5
        )
        return sdpa_kernel(SDPBackend.FLASH_ATTENTION)(both(attend, q, q.clone(), q.clone()))

    def detection(self) -> Run:
        from torchvision import ops  # type: ignore[import-not-found]

        side, count = self.choice((25, 50, 100, 200)), self.between(30, 8000)
        boxes = (torch.rand(count, 2, 2) * torch.tensor([[side - 20], [20]])).cumsum(1).flatten(1)
        if self.random() < 0.3:
            return partial(ops.nms, boxes, torch.rand(count), 0.7)
        regions = torch.cat([torch.randint(2, (count, 1)), boxes], 1)[:2000]
        align = partial(ops.roi_align, output_size=self.choice((7, 14)), sampling_ratio=2)
        return both(lambda x: align(x, regions), torch.randn(2, self.choice((64, 256)), side, side))
