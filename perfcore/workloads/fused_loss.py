"""The LM head and cross-entropy, a chunk of tokens at a time, with gradients made on the way."""

from typing import Any

import torch
import torch.nn.functional as F

from perfcore.llm.training.setup import LOSS_CHUNK

Tensor = torch.Tensor


def _chunk(x: Tensor, weight: Tensor, labels: Tensor, cap: float | None) -> tuple[Tensor, Tensor]:
    """The summed loss of these rows, and its gradient by their logits. A label of -1 has none."""
    logits = x @ weight.T  # (rows, vocabulary)
    shares = (logits.div_(cap).tanh_() * cap if cap else logits).softmax(-1)
    at = torch.arange(len(x), device=x.device), labels.clamp(min=0)
    right = shares[at].float()
    loss = -(right.clamp(min=torch.finfo(shares.dtype).tiny).log() * (labels >= 0)).sum()
    shares[at] = (right - 1).to(shares.dtype)
    if cap:  # times the slope, 1 - tanh²
        shares.addcmul_(shares, logits.square_(), value=-1)
    return loss, shares


class _FusedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, labels: Tensor, cap: float | None) -> Tensor:
        x_grad = torch.zeros_like(x)
        weight_grad = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        total = x.new_zeros((), dtype=torch.float32)
        with torch.autocast(x.device.type, enabled=False):  # which would widen the softmax
            for rows, own, out in zip(
                *(t.split(LOSS_CHUNK) for t in (x, labels, x_grad)), strict=True
            ):
                loss, grad = _chunk(rows, weight, own, cap)
                total += loss
                # Unlabelled rows are cleared on the narrow side of each product.
                counted = (own >= 0)[:, None]
                torch.mm(grad, weight, out=out).mul_(counted)
                if weight_grad is not None:
                    weight_grad.addmm_(grad.T, rows * counted)
                del grad
        ctx.save_for_backward(x_grad, weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (
            *(each if each is None else each.mul_(grad) for each in ctx.saved_tensors),
            None,
            None,
        )


def fused_loss(hidden: Tensor, weight: Tensor, tokens: Tensor, cap: float | None = None) -> Tensor:
    """The mean loss of predicting each next token. `cap` bounds the logits, as Gemma 2's does."""
    labels = F.pad(tokens[:, 1:], (0, 1), value=-1).flatten()
    apply: Any = _FusedLoss.apply
    total: Tensor = apply(hidden.flatten(0, 1), weight, labels, cap)
    return total / (tokens.numel() - len(tokens))
