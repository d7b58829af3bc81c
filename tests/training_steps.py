"""The allocator's peak in real training steps of transformers' models, on the CPU.

Where the CPU's operators store something other than CUDA's do, they are swapped for ones that
store the same.
"""

import copy
import gc
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.profiler import ProfilerActivity, profile

from perfcore.workloads.train_step import build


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
    attend = functional.scaled_dot_product_attention

    def wide(x):
        return x.float() if torch.is_autocast_enabled("cpu") else x

    def dropout(x, p=0.5, training=True, inplace=False):
        return torch.native_dropout(x, p, True)[0] if p else x  # saves a mask of bytes

    replacements = {
        "softmax": lambda x, dim, dtype=None: _Softmax.apply(x.to(dtype) if dtype else wide(x)),
        "layer_norm": lambda x, *rest: layer_norm(wide(x), *rest),
        "dropout": dropout,
        # With dropout the CPU would store the scores.
        "scaled_dot_product_attention": lambda *qkv, **k: attend(*qkv, **k | {"dropout_p": 0.0}),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(functional, **replacements))
        stack.enter_context(patch.object(torch, "pow", lambda x, n: power(wide(x), n)))
        # oneDNN packs its operands into buffers of its own.
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None))
        gc.disable()  # or an earlier model could be freed during the count
        stack.callback(gc.enable)
        yield


def peak_bytes(config, setup):
    """Weights, AdamW's state, and the most that one step allocates beside them."""
    torch.manual_seed(0)
    model = build(copy.deepcopy(config), setup)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, fused=True)
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizer.step()
    optimizer.zero_grad()
    state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
    tokens = torch.randint(config["vocab_size"], (setup.batch, setup.seq))
    with _as_on_cuda(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        for _ in range(setup.accumulation):
            with torch.autocast("cpu", torch.bfloat16, enabled=setup.precision == "autocast"):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return sum(tensor.nbytes for tensor in (*weights, *state)) + max(accumulate(changes))
