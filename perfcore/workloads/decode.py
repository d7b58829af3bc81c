"""Decode attention through one of PyTorch's backends, or through our Triton kernel."""

import torch

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.kernels.decode import decode_attention
from perfcore.workloads.attention import attend_rows, backend_attention
from perfcore.workloads.base import Call, Comparison, Tensors, Workload


class DecodeAttention(Workload):
    tolerance_factor = 3.0

    def inputs(self) -> Tensors:
        """Q, K and V; then the lengths and the page table if paged."""
        batch, heads, kv_heads = (self.params[name] for name in ("batch", "heads", "kv_heads"))
        context, head_dim, page_size = (
            self.params[n] for n in ("context", "head_dim", "page_size")
        )
        q = self.random(batch, heads, head_dim)
        if self.variant != "triton_paged":
            return q, *(self.random(batch, kv_heads, context, head_dim) for _ in "kv")
        count = batch * ceil_div(context, page_size)
        pools = (self.random(count, kv_heads, page_size, head_dim) for _ in "kv")
        lengths = torch.full((batch,), context, dtype=torch.int32, device=self.device)
        pages = torch.randperm(count, dtype=torch.int32, device=self.device).view(batch, -1)
        return q, *pools, lengths, pages

    def bind(self, inputs: Tensors) -> Call:
        q, k, v = inputs[:3]
        if self.variant == "triton":
            return lambda: decode_attention(q, k, v)
        if self.variant == "triton_paged":
            return lambda: decode_attention(q, k, v, inputs[3], pages=inputs[4])
        return lambda: backend_attention(self.variant, (q[:, :, None], k, v), False)[:, :, 0]

    def compare(self, inputs: Tensors, output: torch.Tensor) -> list[Comparison]:
        context, comparisons = self.params["context"], []
        for end in (0, -1):  # the first and the last head of the whole batch
            rows = inputs[4][end] if self.variant == "triton_paged" else [end]
            k, v = (
                t[rows, end].flatten(0, 1)[:context].to(self.reference_dtype) for t in inputs[1:3]
            )
            expected = attend_rows(inputs[0][end, end].to(k.dtype), k, v, None)
            comparisons.append(Comparison(output[end, end], expected, context**-0.5))
        return comparisons
