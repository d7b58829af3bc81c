"""The kernels that PyTorch and cuDNN run for one pass of a convolution.

Tensor cores want the channels innermost, so cuDNN transposes NCHW tensors on the way in and out. A
1 × 1 filter is a plain matmul in either layout. A depthwise filter has no sum over channels to give
to tensor cores, and runs on CUDA cores.
"""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import Literal, NamedTuple

from perfcore.costmodel.aten.call import Sizes, launch
from perfcore.costmodel.counts.matmul import round_up
from perfcore.costmodel.kernels import Gemm, ImplicitGemm, KernelCall

Direction = Literal["forward", "input gradient", "weight gradient"]

_ALIGNED_BYTES = 16  # of a pixel's channels, for tensor cores' loads
_MERGED_CHANNELS = 64  # narrow groups are joined up to this, with zeros off the diagonal
_TRANSPOSE_TILE = 32
_LONGEST_FILTER = 32  # taps along one axis, that cuDNN's tensor-core kernels can mask
_WIDE_STEM = 768  # filters, from which an image's few channels are padded for tensor cores


class Plan(NamedTuple):
    kernels: list[KernelCall]  # the one with the FLOPs comes first
    workspace_bytes: int = 0


@dataclass(frozen=True)
class Convolution:
    x: Sizes  # (batch, channels, *image)
    weight: Sizes  # (filters, channels of a group, *taps)
    y: Sizes
    dtype: str
    element_bytes: int
    channels_last: bool
    dilated: bool = False

    @property
    def groups(self) -> int:
        return self.x[1] // self.weight[1]

    @property
    def taps(self) -> int:
        return prod(self.weight[2:])

    @property
    def is_strided(self) -> bool:
        return any(3 * out <= 2 * size for size, out in zip(self.x[2:], self.y[2:], strict=True))

    @property
    def traffic_bytes(self) -> int:
        return self.element_bytes * (prod(self.x) + prod(self.weight) + prod(self.y))

    def plan(self, direction: Direction) -> Plan:
        if self.weight[1] == 1 and self.groups > 1:
            plan = Plan([self._depthwise(direction)])
        elif self._is_matmul(direction):
            plan = self._matmul(direction)
        elif direction == "forward" and self._lacks_tensor_core_kernel:
            plan = self._scalar_gemms()
        elif self._is_direct(direction):
            plan = Plan([self._direct()])
        else:
            plan = self._implicit_gemm(direction)
        flops = 2 * prod(self.y) * self.weight[1] * self.taps
        plan.kernels[0] = replace(plan.kernels[0], name=direction, flops=flops, unit=self.dtype)
        return plan

    def _depthwise(self, direction: Direction) -> KernelCall:
        """A thread makes an element. For the weight's gradient in NCHW, a block makes a tap."""
        made = self.x if direction == "input gradient" else self.y
        layout = "NHWC" if self.channels_last else "NCHW"
        kind = f"depthwise: {direction} {layout}"
        elements, blocks = prod(made), 0
        if len(self.x) == 5:
            kind = f"rare convolution: depthwise 3D {direction} {layout}"
        elif self.channels_last and self.dilated:  # cuDNN's general kernels
            kind = f"rare convolution: dilated depthwise {direction}"
        elif self.channels_last:
            kind += " strided" if self.is_strided and direction != "input gradient" else ""
            if direction == "forward" and (made[0] < 8 or self.element_bytes > 2):
                kind = "depthwise: forward NHWC general"
            if direction == "weight gradient" and self.element_bytes > 2 and self.taps > 25:
                kind = "rare convolution: depthwise fp32 weight gradient"
            elif direction == "weight gradient":  # a block walks over one image
                blocks = made[0] * -(-made[1] // 32) * -(-made[2] // 32)
        elif direction == "weight gradient":
            elements = made[0] * made[1] * round_up(prod(made[2:]), 32) * self.taps
            # A warp takes an image, so a small batch makes a small block.
            steps = elements / min(made[0], 32)
            return launch(kind, elements, self.traffic_bytes, blocks=prod(self.weight), steps=steps)
        else:
            kind += "" if self.weight[2:] in ((3, 3), (5, 5), (1, 1)) else " any size"
            kind += " strided" if self.is_strided and direction == "input gradient" else ""
        return launch(kind, elements, self.traffic_bytes, blocks=blocks, steps=elements * self.taps)

    def _is_matmul(self, direction: Direction) -> bool:
        if self.taps > 1 or self.groups > 1 or self.x[2:] != self.y[2:]:
            return False
        # In NCHW each image gives a whole gradient of its own, which is dear for small images.
        pixels, (filters, channels) = prod(self.x[2:]), self.weight[:2]
        dear = 1 < pixels < 2 * filters * channels / (filters + channels)
        return self.channels_last or direction != "weight gradient" or not dear

    def _matmul(self, direction: Direction) -> Plan:
        (batch, channels), filters, pixels = self.x[:2], self.y[1], prod(self.x[2:])
        if direction == "input gradient":
            channels, filters = filters, channels
        if self.channels_last or pixels == 1:
            gemm = Gemm(batch * pixels, filters, channels, self.dtype)
            if direction == "weight gradient":
                gemm = Gemm(filters, channels, batch * pixels, self.dtype, "tn")
        elif direction != "weight gradient":
            layout = "nn" if direction == "forward" else "tn"  # going back, of transposed filters
            gemm = Gemm(filters, pixels, channels, self.dtype, layout, batch)
        else:
            gemm, parts = (
                Gemm(filters, channels, pixels, self.dtype, "nt", batch),
                batch * filters * channels,
            )
            summing = launch("convolution: sum of images", parts, 4 * parts)
            return Plan([KernelCall("", 0, self.traffic_bytes, kernel=gemm), summing], 4 * parts)
        return Plan([KernelCall("", 0, self.traffic_bytes, kernel=gemm)])

    @property
    def _lacks_tensor_core_kernel(self) -> bool:
        misaligned = self.weight[1] * self.element_bytes % _ALIGNED_BYTES > 0
        narrow_groups = len(self.x) == 5 and self.groups > 1 and misaligned
        return narrow_groups or max(self.weight[2:]) > _LONGEST_FILTER

    def _scalar_gemms(self) -> Plan:
        """cuDNN's last resort runs on CUDA cores, a group at a time, in tiles of 64 by 128.

        Under a long filter, each padded end of the image is a launch of its own.
        """
        has_ends = self.weight[-1] > _LONGEST_FILTER and self.y[-1] >= self.x[-1]
        launches = self.groups * (3 if has_ends else 1)
        blocks = -(-prod(self.y) // self.y[1] // 64) * -(-self.y[1] // self.groups // 128)
        terms, moved_bytes = blocks * self.weight[1] * self.taps, self.traffic_bytes / launches
        # Its time goes into an index for each axis. A 1D convolution runs as a 2D one.
        elements = 256 * terms * max(len(self.x) - 2, 2) / 3
        each = launch("rare convolution: scalar GEMM", elements, moved_bytes, blocks=blocks)
        return Plan([each] * launches)

    def _is_direct(self, direction: Direction) -> bool:
        """An image's few channels are seldom worth padding, so CUDA cores do a network's stem."""
        if direction != "forward" or self.x[1] > 3 or self.element_bytes > 2:
            return False
        if len(self.x) == 5:
            return self.y[1] < _WIDE_STEM / 2
        if self.channels_last:
            return self.y[1] <= 32
        large_filter = self.taps >= 32 * 32 or (self.taps == 7 * 7 and self.y[1] > 32)
        return self.y[1] < _WIDE_STEM and not large_filter

    def _direct(self) -> KernelCall:
        name = "3D" if len(self.x) == 5 else "NHWC" if self.channels_last else "NCHW"
        elements = prod(self.y) // self.y[1] * round_up(self.y[1], 32)
        steps = elements * round_up(self.weight[1] * self.taps, 8)
        return launch(f"rare convolution: direct {name}", elements, self.traffic_bytes, steps=steps)

    def _implicit_gemm(self, direction: Direction) -> Plan:
        groups, aligned = self.groups, max(_ALIGNED_BYTES // self.element_bytes, 1)
        filters, channels = max(self.y[1] // groups, 1), self.weight[1]
        merged = gcd(groups, _MERGED_CHANNELS // channels) if channels < 32 else 1
        filters, channels = (round_up(merged * size, aligned) for size in (filters, channels))
        x_pixels, y_pixels = prod(self.x) // self.x[1], prod(self.y) // self.y[1]
        sizes: tuple[int, int, int, float] = y_pixels, filters, channels, self.taps
        if direction == "input gradient":  # under a stride, each pixel meets only some taps
            sizes = x_pixels, channels, filters, self.taps * min(y_pixels / x_pixels, 1)
        elif direction == "weight gradient":
            sizes = filters, channels * self.taps, y_pixels, 1
        kind = f"convolution: {direction}"
        if min(self.x[1], self.y[1]) < 8:
            kind = f"rare convolution: {'stem' if self.x[1] < 8 else 'head'} {direction}"
        elif groups > 1:
            kind = f"rare convolution: grouped {direction}"
        elif self.is_strided and direction == "input gradient":
            kind += " strided"
        elif self.element_bytes > 2:
            kind += " fp32"
        elif self.dilated:
            kind += " dilated"
        kernel = ImplicitGemm(kind, *sizes, groups // merged, direction == "weight gradient")

        copies, moved_bytes, workspace_bytes = [], 0, 0
        written = {"forward": self.y, "input gradient": self.x}.get(direction, self.weight)
        for tensor in (self.x, self.weight, self.y):
            count, width, pixels = tensor[0], tensor[1], prod(tensor[2:])
            wide = round_up(width, aligned) if groups == 1 else width
            held_bytes = count * wide * pixels * self.element_bytes
            moved_bytes += held_bytes
            both_bytes = held_bytes + prod(tensor) * self.element_bytes
            if not self.channels_last and pixels > 1:
                tiled = count * round_up(width, _TRANSPOSE_TILE) * round_up(pixels, _TRANSPOSE_TILE)
                name = "to NCHW" if tensor is written else "to NHWC"
                copies.append(launch(f"convolution: {name}", tiled, both_bytes))
            elif wide != width:
                copies.append(
                    launch("rare convolution: padding", count * wide * pixels, both_bytes)
                )
            else:
                continue
            workspace_bytes += held_bytes
        if direction != "input gradient":  # a stride above the filter's size skips pixels
            skipped = max(x_pixels - y_pixels * self.taps, 0)
            moved_bytes -= skipped * self.x[1] * self.element_bytes
        return Plan([KernelCall("", 0, moved_bytes, kernel=kernel), *copies], workspace_bytes)
