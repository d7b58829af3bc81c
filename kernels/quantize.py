"""Weights as 8-bit or 4-bit integers, with one scale for every 128 of a row.

Each is stored as round(weight / scale) + 2^(bits − 1), in a field of a 32-bit word. A group's 128
weights take W words, and field j of word i holds weight j·W + i. One shift of neighbouring words
then gives neighbouring weights, which multiply neighbouring activations.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from perfcore.kernels._launch import FLOATS
from perfcore.kernels.groups import GROUP

_CHUNK_ELEMENTS = 2**24  # quantised at once, so that the fp32 temporaries stay small


@dataclass(frozen=True)
class QuantizedWeight:
    words: torch.Tensor  # int32, (out_features, groups · 4 · bits)
    scales: torch.Tensor  # in the weight's dtype, (out_features, groups)
    bits: int
    in_features: int

    def __post_init__(self) -> None:
        _check_bits(self.bits)
        rows, groups = self.words.shape[:1], -(-self.in_features // GROUP)
        if (
            (self.words.dtype, self.words.device) != (torch.int32, self.scales.device)
            or self.words.shape != (*rows, groups * GROUP * self.bits // 32)
            or self.scales.shape != (*rows, groups)
        ):
            raise ValueError(
                f"these words and scales are not what quantize makes of {self.in_features} input "
                f"features at {self.bits} bits"
            )

    def dequantize(self) -> torch.Tensor:
        """The values that the integers stand for, in fp32."""
        words = self.words.unflatten(1, (self.scales.shape[1], 1, GROUP * self.bits // 32))
        fields = (words >> _shifts(self.bits, words.device)) & (2**self.bits - 1)
        values: torch.Tensor = self.scales.float()[..., None] * (
            fields.flatten(2) - (1 << (self.bits - 1))
        )
        return values.flatten(1)[:, : self.in_features]


def _check_bits(bits: int) -> None:
    if not isinstance(bits, int) or bits not in (4, 8):
        raise ValueError(f"weights are quantised to 4 or 8 bits, got {bits!r}")


def _shifts(bits: int, device: torch.device) -> torch.Tensor:
    return torch.arange(0, 32, bits, dtype=torch.int32, device=device)[:, None]


def _pack(rows: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    top, groups = 2 ** (bits - 1) - 1, -(-rows.shape[1] // GROUP)
    values = F.pad(rows.float(), (0, -rows.shape[1] % GROUP)).unflatten(1, (groups, GROUP))
    # One step up from the nearest scale: never zero, and never so small that a weight is clipped.
    scales = (values.abs().amax(-1) / top).to(rows.dtype)
    scales = scales.nextafter(torch.full_like(scales, torch.inf))
    fields = (values / scales.float()[..., None]).round().clamp(-top, top).int() + top + 1
    shifted = fields.unflatten(2, (32 // bits, -1)) << _shifts(bits, rows.device)
    return shifted.sum(2, dtype=torch.int32).flatten(1), scales


def quantize(weight: torch.Tensor, bits: int) -> QuantizedWeight:
    """Round a linear layer's (out_features, in_features) weight to the nearest 4 or 8-bit value."""
    _check_bits(bits)
    if weight.ndim != 2 or weight.dtype not in FLOATS or not weight.numel():
        raise ValueError(
            "quantize needs a matrix of fp32, fp16 or bf16 that is not empty, "
            f"got {tuple(weight.shape)} of {weight.dtype}"
        )
    chunks = weight.detach().split(max(1, _CHUNK_ELEMENTS // weight.shape[1]))
    words, scales = map(torch.cat, zip(*(_pack(rows, bits) for rows in chunks), strict=True))
    if not scales.isfinite().all():
        raise ValueError("quantize needs finite weights, got NaN or infinity")
    return QuantizedWeight(words, scales, bits, weight.shape[1])
