"""Compile every kernel for one card, with no GPU: `python tests/compile_kernels.py 89 [all]`.

The real launchers run on CPU tensors, so what is compiled is what they would choose on that card.
Each line of output is a JSON list of the case, the kernel and its bytes of shared memory. Without
`all`, it covers each kernel in its largest bf16 blocks and, for Hopper, those with paths for it.
"""

import json
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from perfcore.kernels import _launch

CAPABILITY = divmod(int(sys.argv[1]), 10)
ALL = sys.argv[2:] == ["all"]
HOPPER_SAMPLE = not ALL and CAPABILITY == (9, 0)
_launch.launching = lambda *args, **options: nullcontext()
_launch.hardware = lambda tensor: (132, CAPABILITY)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", int(sys.argv[1]), 32),
    )
)
compiled, launch = [], triton.JITFunction.run
triton.JITFunction.run = lambda *args, **options: compiled.append(
    launch(*args, **options | {"warmup": True})
)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape).to(dtype)


def matmuls():
    from perfcore.kernels.matmul import matmul
    from perfcore.kernels.tiles import TILE_SPEEDS, why_no_tile

    dtypes = {"bf16": torch.bfloat16, "tf32": torch.float32}
    dtypes |= {"fp8": torch.float8_e4m3fn} if CAPABILITY >= (8, 9) else {}
    for name, dtype in dtypes.items():
        tiles = [tile for tile in TILE_SPEEDS if not why_no_tile(tile, name)]
        for tile in tiles if ALL else tiles[:1]:
            a = ones(256, 256, dtype=dtype)
            for layout, b in {"nt": a.T, "nn": a}.items() if ALL else [("nt", a.T)]:
                yield f"matmul {name} {tile} {layout}", partial(matmul, a, b, tf32=True, tile=tile)
            if ALL or name == "bf16":
                a = ones(257, 77, dtype=dtype)
                yield f"matmul {name} {tile} ragged", partial(matmul, a, a.T, tf32=True, tile=tile)
    yield "matmul fp32", partial(matmul, *[ones(256, 256, dtype=torch.float32)] * 2)


def attentions():
    from perfcore.kernels.attention import attention

    def both_passes(head_dim, dtype, causal=True, **options):
        q, kv = (ones(1, heads, 256, head_dim, dtype=dtype).requires_grad_() for heads in (2, 1))
        attention(q, kv, kv, causal, specialized=False, **options).sum().backward()

    for head_dim in (64, 128, 256) if ALL else [128 if HOPPER_SAMPLE else 256]:
        yield f"attention {head_dim}", partial(both_passes, head_dim, torch.bfloat16)
    if ALL:
        yield "attention unmasked", partial(both_passes, 128, torch.bfloat16, causal=False)
        yield "attention fp32", partial(both_passes, 256, torch.float32)
        yield "attention packed", partial(both_passes, 128, torch.bfloat16, lengths=[100, 156])


def decodes():
    from perfcore.kernels.decode import decode_attention

    shapes = [(64, torch.bfloat16), (256, torch.bfloat16), (256, torch.float32)] if ALL else []
    for head_dim, dtype in [(128, torch.bfloat16), *shapes]:
        q, cache = ones(1, 4, head_dim, dtype=dtype), ones(1, 1, 1024, head_dim, dtype=dtype)
        name, pool = f"decode {head_dim} {dtype}", cache.view(64, 1, 16, head_dim)
        pages = ones(1, 64, dtype=torch.int32)
        yield name, partial(decode_attention, q, cache, cache)
        yield f"{name} paged", partial(decode_attention, q, pool, pool, pages=pages)


def others():
    from perfcore.kernels import gelu, linear, quantize, rmsnorm, sincos, softmax

    x = ones(1, 4096)
    for kernel in (gelu.gelu, sincos.sincos, softmax.softmax):
        yield kernel.__name__, partial(kernel, x)
    yield "rmsnorm", partial(rmsnorm.rmsnorm, x, x[0])
    for bits, tokens in [(4, 1), (8, 64), *([(8, 1), (4, 8), (4, 64)] if ALL else [])]:
        for dtype in (torch.bfloat16, torch.float32) if ALL else [torch.bfloat16]:
            weight = quantize.quantize(ones(64, 4096, dtype=dtype), bits)
            x = ones(tokens, 4096, dtype=dtype)
            yield (
                f"linear int{bits} {tokens} {dtype}",
                partial(linear.linear, x, weight, simple=True),
            )


def decoder_layers():
    from perfcore.kernels._decoder_layer import add_rmsnorm, rotate_and_store, swiglu

    x, lengths = ones(1, 1, 6144), ones(1, dtype=torch.int64)
    yield "add_rmsnorm", partial(add_rmsnorm, x, x, x[0, 0], 1e-5)
    yield "swiglu", partial(swiglu, x)
    for head_dim, norms in [(128, None), (96, ones(2, 96))]:
        cache, turns = ones(2, 1, 8, 32, head_dim), ones(32, head_dim, dtype=torch.float32)
        yield f"rotate {head_dim}", partial(rotate_and_store, x, cache, lengths, turns, norms, 1e-5)


def matvecs():
    from perfcore.kernels._matvec import AddNorm, matvec

    for k in (16384, 896, 4096) if ALL else [16384]:
        x = ones(k)
        yield f"matvec {k}", partial(matvec, x, ones(8, k), x, AddNorm(x, x, x, 1e-5), gated=True)


def topics():
    from perfcore.kernels._running_sum import running_sum
    from perfcore.kernels._sigmoids import sigmoids

    for store in (True, False):
        yield f"sigmoids {store}", partial(sigmoids, ones(64), ones(64), store=store)
    yield "running_sum", partial(running_sum, torch.ones(64, 256), torch.bfloat16)


cases = [*matmuls(), *attentions(), *decodes()]
if CAPABILITY == (9, 0):
    cases += matvecs()
if not HOPPER_SAMPLE:
    cases += [*others(), *decoder_layers(), *topics()]
for case, call in cases:
    call()
    while compiled:
        kernel = compiled.pop(0)
        print(json.dumps([case, kernel.name, kernel.metadata.shared]), flush=True)
