"""Convolutions and norms over a batch of images, in the variant's layout."""

import math

import torch
import torch.nn.functional as F

from perfcore.dtypes import DTYPES
from perfcore.experiments import convolution, normalisation
from perfcore.experiments.images import image_sizes
from perfcore.workloads.base import Call, Comparison, Tensors, Workload

_CHECKED_CHANNELS = 4


class _Images(Workload):
    def _laid_out(self, sizes: tuple[int, ...]) -> torch.Tensor:
        last = self.variant == "channels_last"
        layout = torch.channels_last if last else torch.contiguous_format
        return self.random(*sizes).to(memory_format=layout)


class Convolution(_Images):
    def inputs(self) -> Tensors:
        """x and the weight, and going back the output's gradient."""
        count = 2 if self.params["direction"] == "forward" else 3
        return (*map(self._laid_out, convolution.sizes_of(self.case)[:count]),)

    def _run(
        self, groups: int, x: torch.Tensor, weight: torch.Tensor, *dy: torch.Tensor
    ) -> torch.Tensor:
        settings = *convolution.settings_of(self.params)[:-1], groups
        of_input = self.params["direction"] == "input_gradient"
        result: torch.Tensor
        if dy:
            wanted = [of_input, not of_input, False]
            result = torch.ops.aten.convolution_backward(*dy, x, weight, None, *settings, wanted)[
                not of_input
            ]
        else:
            result = torch.convolution(x, weight, None, *settings)
        return result

    def bind(self, inputs: Tensors) -> Call:
        return lambda: self._run(convolution.groups_of(self.params), *inputs)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """The first image's result, or for a weight's gradient a corner of the first group's."""
        unit, (x, weight, *dy) = convolution.unit_of(self.case), inputs
        self.tolerance_factor = DTYPES[unit].tolerance / DTYPES[self.dtype_name].tolerance
        groups = convolution.groups_of(self.params)
        if self.params["direction"] == "weight_gradient":
            filters = min(len(weight) // groups, _CHECKED_CHANNELS)
            channels, groups = min(weight.shape[1], _CHECKED_CHANNELS), 1
            parts = [x[:, :channels], weight[:filters, :channels], dy[0][:, :filters]]
            output, terms = output[:filters, :channels], dy[0][:, 0].numel()
        else:
            parts = [x[:1], weight, *(each[:1] for each in dy)]
            output, terms = output[:1], weight[0].numel()
        expected = self._run(groups, *(part.double().contiguous() for part in parts))
        return [Comparison(output, expected, math.sqrt(terms) / self.params["stride"])]


class Normalisation(_Images):
    tolerance_factor = 2.0

    def inputs(self) -> Tensors:
        """x, the weight and the bias, and going back the output's gradient."""
        sizes, both = image_sizes(self.case), self.params["direction"] == "both"
        # Under autocast, batch norm keeps fp32 weights beside 16-bit activations.
        dtype = torch.float32 if self.params["norm"] == "batch" else self.dtype
        weight, bias = (self.random(sizes[1]).to(dtype) for _ in range(2))
        return self._laid_out(sizes), weight, bias, *[self._laid_out(sizes) for _ in range(both)]

    def _normalised(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        if self.params["norm"] == "batch":
            return F.batch_norm(x, None, None, weight, bias, training=True)
        if self.params["norm"] == "group":
            return F.group_norm(x, normalisation.groups_of(self.params), weight, bias)
        return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias).movedim(-1, 1)

    def _run(self, inputs: Tensors) -> Tensors:
        """The output, and going back the input's gradient."""
        if len(inputs) == 3:
            return (self._normalised(*inputs),)
        with torch.enable_grad():
            leaves = [tensor.detach().requires_grad_() for tensor in inputs[:3]]
            y = self._normalised(*leaves)
            return y.detach(), torch.autograd.grad(y, leaves, inputs[3])[0]

    def bind(self, inputs: Tensors) -> Call:
        return lambda: self._run(inputs)

    def compare(self, inputs: Tensors, output: Tensors) -> list[Comparison]:
        """Batch norm's channels are independent of each other, as the other norms' images are."""
        by_channel = self.params["norm"] == "batch"
        channels = slice(_CHECKED_CHANNELS if by_channel else None)
        part = slice(None if by_channel else 1), channels
        parts = (tensor[part if tensor.ndim > 1 else channels] for tensor in inputs)
        expected = self._run(tuple(tensor.double().contiguous() for tensor in parts))
        return [
            Comparison(own[part], exact, 1.0) for own, exact in zip(output, expected, strict=True)
        ]
