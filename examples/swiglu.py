"""Try it with `perfcore --plugin examples/swiglu.py`."""

import torch
import triton
import triton.language as tl

import perfcore


@perfcore.experiment
def swiglu(rows=perfcore.param(8192, cpu_default=128), width=4096, dtype=torch.bfloat16):
    """The gate of a Llama MLP: SiLU(gate) times up."""
    return torch.randn(rows, width, dtype=dtype), torch.randn(rows, width, dtype=dtype)


@swiglu.reference
def eager(gate, up):
    return gate * torch.sigmoid(gate) * up


@swiglu.variant
def builtin(gate, up):
    return torch.nn.functional.silu(gate) * up


@triton.jit
def swiglu_kernel(gate_ptr, up_ptr, out_ptr, elements, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < elements
    gate = tl.load(gate_ptr + offsets, mask=inside).to(tl.float32)
    up = tl.load(up_ptr + offsets, mask=inside).to(tl.float32)
    tl.store(out_ptr + offsets, gate * tl.sigmoid(gate) * up, mask=inside)


@swiglu.variant
def fused(gate, up):
    out = torch.empty_like(gate)
    swiglu_kernel[(triton.cdiv(out.numel(), 1024),)](gate, up, out, out.numel(), BLOCK=1024)
    return out
