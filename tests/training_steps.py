"""The allocator's peak in real training steps of transformers' models, on the CPU.

Where the CPU's operators store something other than CUDA's do, they are swapped for ones that
store the same.
"""

import copy
import gc
from contextlib import ExitStack, contextmanager
from itertools import accumulate, chain
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from perfcore.workloads.train_step import build, loss_function, optimizer_for


class _Softmax(torch.autograd.Function):
    """CUDA's backward kernel is handed the product of the gradient and the output."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := torch.softmax(x, -1))
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        product = grad * y
        return torch.addcmul(product, y, product.sum(-1, keepdim=True), value=-1)


@contextmanager
def _as_on_cuda():
    power, layer_norm = torch.pow, functional.layer_norm
    attend, is_on = functional.scaled_dot_product_attention, torch.is_autocast_enabled

    def wide(x):
        return x.float() if torch.is_autocast_enabled("cpu") else x

    def dropout(x, p=0.5, training=True, inplace=False):
        return torch.native_dropout(x, p, True)[0] if p else x  # saves a mask of bytes

    replacements = {
        "softmax": lambda x, dim, dtype=None: _Softmax.apply(x.to(dtype) if dtype else wide(x)),
        "layer_norm": lambda x, shape, w, b, eps: layer_norm(wide(x), shape, wide(w), wide(b), eps),
        "dropout": dropout,
        # With dropout the CPU would store the scores.
        "scaled_dot_product_attention": lambda *qkv, **k: attend(*qkv, **k | {"dropout_p": 0.0}),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(functional, **replacements))
        stack.enter_context(patch.object(torch, "pow", lambda x, n: power(wide(x), n)))
        # Without a device, it answers for CUDA, and peft asks so.
        stack.enter_context(patch.object(torch, "is_autocast_enabled", lambda *_: is_on("cpu")))
        # oneDNN packs its operands into buffers of its own.
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        gc.disable()  # or an earlier model could be freed during the count
        stack.callback(gc.enable)
        yield


def tensor_bytes(tensors):
    """With the scales of those that bitsandbytes has quantized."""
    states = [state for t in tensors if (state := getattr(t, "quant_state", None))]
    scales = [(s.absmax, s.code, s.offset, s.state2.absmax, s.state2.code) for s in states]
    return sum(t.nbytes for t in (*tensors, *chain(*scales)))


def peak_bytes(config, setup, targets="all-linear"):
    """Weights, AdamW's state, and the most that one step allocates beside them."""
    torch.manual_seed(0)
    model = build(copy.deepcopy(config), setup, targets)
    weights = list(model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    optimizer, loss = optimizer_for(trained, setup), loss_function(model, setup)
    for weight in trained:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    state = [
        tensor
        for entry in optimizer.state.values()
        for name, tensor in entry.items()
        if name != "step" and not name.startswith("qmap")  # all tensors share two code books
    ]
    tokens = torch.randint(config["vocab_size"], (setup.batch, setup.seq))
    with _as_on_cuda(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        for _ in range(setup.accumulation):
            loss(tokens).backward()
        optimizer.zero_grad()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return tensor_bytes([*weights, *state]) + max(accumulate(changes))
