"""Attention: naive, through one of PyTorch's backends, or through our kernels."""

import math
import warnings
from contextlib import nullcontext, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from perfcore.kernels.attention import attention
from perfcore.workloads.base import Call, Comparison, Tensors, UnsupportedError, Workload

_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
_REFERENCE_SCORES = 2**24  # the most that a reference holds at once


def _naive(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, future: torch.Tensor | None = None
) -> torch.Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    scores = (q / math.sqrt(q.shape[-1])) @ k.transpose(-1, -2)
    if future is not None:
        scores.masked_fill_(future, -math.inf)
    return scores.softmax(-1) @ v


def attend_rows(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, positions: torch.Tensor | None
) -> torch.Tensor:
    """The definition, for some query rows. With their `positions`, it is causal."""
    scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
    if positions is not None:
        keys = torch.arange(k.shape[-2], device=k.device)
        scores = scores.masked_fill(keys > positions[:, None], -math.inf)
    return scores.softmax(-1) @ v


def _through_backend(variant: str, operands: Tensors, causal: bool) -> torch.Tensor:
    q, k, v = operands
    with nullcontext() if variant == "sdpa" else sdpa_kernel(_BACKENDS[variant]):
        grouped = k.shape[1] < q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def _why_refused(variant: str, operands: Tensors, causal: bool) -> str:
    """PyTorch's error only says "No available kernel". The reasons come as warnings."""
    with warnings.catch_warnings(record=True) as caught, suppress(RuntimeError):
        warnings.simplefilter("always")
        _through_backend(variant, operands, causal)
    texts = [str(warning.message).split(" (Triggered")[0] for warning in caught]
    reasons = [text for text in texts if "not used because" not in text and "disabled" not in text]
    return f"PyTorch's {variant} backend refuses this case. {' '.join(reasons)}".strip()


def backend_attention(variant: str, operands: Tensors, causal: bool) -> torch.Tensor:
    """Through the flash or cuDNN backend and no other, or as `sdpa` chooses."""
    try:
        return _through_backend(variant, operands, causal)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
    raise UnsupportedError(_why_refused(variant, operands, causal))


class Attention(Workload):
    tolerance_factor = 3.0

    @property
    def _backward(self) -> bool:
        return bool(self.params["direction"] == "backward")

    def inputs(self) -> Tensors:
        """Q, K and V; then the output's gradient if backward, and the mask if naive and causal."""
        batch, seq, head_dim = (self.params[name] for name in ("batch", "seq", "head_dim"))
        tensors = [
            self.random(batch, self.params[heads], seq, head_dim).requires_grad_(self._backward)
            for heads in ("heads", "kv_heads", "kv_heads")
        ]
        if self._backward:
            tensors.append(self.random(*tensors[0].shape))
        if self.variant == "naive" and self.params["causal"]:
            tensors.append(torch.ones(seq, seq, dtype=torch.bool, device=self.device).triu_(1))
        return tuple(tensors)

    def _forward(self, inputs: Tensors) -> torch.Tensor:
        (q, k, v), causal = inputs[:3], self.params["causal"]
        if self.variant == "naive":
            return _naive(q, k, v, inputs[-1] if causal else None)
        if self.variant == "cuda":
            return attention(q, k, v, causal, specialized=True)
        if self.variant.startswith("triton"):
            return attention(q, k, v, causal, tma=self.variant == "triton", specialized=False)
        return backend_attention(self.variant, (q, k, v), causal)

    def bind(self, inputs: Tensors) -> Call:
        if not self._backward:
            return lambda: self._forward(inputs)
        output = self._forward(inputs)
        return lambda: torch.autograd.grad(output, inputs[:3], inputs[3], retain_graph=True)

    def compare(self, inputs: Tensors, output: Any) -> list[Comparison]:
        if self._backward:
            return self._compare_gradients(inputs, output)
        seq = self.params["seq"]
        rows = self.spread(seq, min(128, _REFERENCE_SCORES // seq))
        comparisons = []
        for end in (0, -1):  # the first and the last head of the whole batch
            q, k, v = (t[end, end].to(self.reference_dtype) for t in inputs[:3])
            expected = attend_rows(q[rows], k, v, rows if self.params["causal"] else None)
            comparisons.append(Comparison(output[end, end, rows], expected, seq**-0.5))
        return comparisons

    def _compare_gradients(self, inputs: Tensors, gradients: Tensors) -> list[Comparison]:
        """All gradients of the last KV head and the query heads that share it."""
        seq, group = self.params["seq"], self.params["heads"] // self.params["kv_heads"]

        def last(t: torch.Tensor) -> torch.Tensor:
            return t.detach()[-1, -group if t.shape[1] == self.params["heads"] else -1 :]

        q, k, v, d_out = (last(t).to(self.reference_dtype).requires_grad_() for t in inputs[:4])
        chunk = max(1, _REFERENCE_SCORES // (group * seq))
        for rows in torch.arange(seq, device=self.device).split(chunk):
            out = attend_rows(q[:, rows], k, v, rows if self.params["causal"] else None)
            out.backward(d_out.detach()[:, rows])
        return [
            Comparison(last(actual), leaf.grad, seq**-0.5)
            for actual, leaf in zip(gradients, (q, k, v), strict=True)
            if leaf.grad is not None
        ]
