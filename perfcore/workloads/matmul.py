"""Matmul through torch or through our kernels."""

import math

import torch

from perfcore.experiments.matmul import PLAN_VARIANTS, TILE_VARIANTS
from perfcore.kernels._untiled import untiled_matmul
from perfcore.kernels.matmul import matmul
from perfcore.workloads.base import Call, Comparison, Tensors, Workload


def _mm_tf32(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    settings = torch.backends.cuda.matmul
    previous, settings.fp32_precision = settings.fp32_precision, "tf32"
    try:
        return a @ b
    finally:
        settings.fp32_precision = previous


class Matmul(Workload):
    def inputs(self) -> Tensors:
        m, n, k = (self.params[name] for name in "mnk")
        b = self.random(n, k).T if self.params["layout"] == "nt" else self.random(k, n)
        return self.random(m, k), b

    def bind(self, inputs: Tensors) -> Call:
        a, b = inputs
        if self.variant == "untiled":
            return lambda: untiled_matmul(a, b)
        if self.variant != "torch":
            tile, tma = TILE_VARIANTS.get(self.variant), self.variant != "triton_pointers"
            tf32, sms = self.dtype_name == "tf32", self.params.get("sms")
            plan = PLAN_VARIANTS.get(self.variant, "triton")
            return lambda: matmul(a, b, tf32=tf32, tile=tile, tma=tma, sms=sms, plan=plan)
        if self.dtype_name == "fp8":
            one = torch.ones((), device=self.device)
            return lambda: torch._scaled_mm(a, b, one, one, out_dtype=torch.bfloat16)
        if self.dtype_name == "tf32":
            return lambda: _mm_tf32(a, b)
        return lambda: torch.mm(a, b)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """A grid of up to 256 × 256 results: several in every tile, up to 8192 a side."""
        a, b = inputs
        most = min(256, max(8, 2**22 // len(b)))
        rows, cols = self.spread(a.shape[0], most), self.spread(b.shape[1], most)
        expected = a[rows].double() @ b[:, cols].double()
        return [Comparison(output[rows[:, None], cols], expected, math.sqrt(len(b)))]


class BatchedMatmul(Matmul):
    def inputs(self) -> Tensors:
        batch, m, n, k = (self.params[name] for name in ("batch", *"mnk"))
        nt = self.params["layout"] == "nt"
        b = self.random(batch, n, k).mT if nt else self.random(batch, k, n)
        return self.random(batch, m, k), b

    def bind(self, inputs: Tensors) -> Call:
        return lambda: (_mm_tf32 if self.dtype_name == "tf32" else torch.bmm)(*inputs)

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        """The first and the last product."""
        one = super().compare
        return [one(tuple(t[end] for t in inputs), output[end])[0] for end in (0, -1)]
