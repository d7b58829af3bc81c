"""Launchers of the kernels in _memory.cu. They take the tensors that the experiments build."""

import torch

from perfcore.kernels import _nvrtc
from perfcore.kernels._thread_shapes import (
    KEPT_EVERY,
    LOADS_IN_FLIGHT,
    NODE_BYTES,
    THREADS,
    VECTOR_BYTES,
)

_FILE = "_memory.cu"
_NODE_WORDS = NODE_BYTES // 8


def reread(x: torch.Tensor, blocks: int) -> torch.Tensor:
    """Read round and round the fp32 array x. Gives the sums of one block in KEPT_EVERY."""
    sums = x.new_empty(-(-blocks // KEPT_EVERY) * THREADS)
    _nvrtc.launch(_FILE, "reread_kernel", blocks, THREADS, x, sums, x.nbytes // VECTOR_BYTES)
    return sums


def link(order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A ring that visits its nodes in `order`, and a position at its first."""
    chain = order.new_zeros(len(order), _NODE_WORDS)
    addresses = chain.data_ptr() + order * NODE_BYTES
    chain[order, 0] = addresses.roll(-1)
    return chain, addresses[:1].clone()


def chase(
    chain: torch.Tensor, position: torch.Tensor, hops: int, through: str, *, warm: bool
) -> torch.Tensor:
    """The first address, the last, and the cycles taken. `through` is shared, l1 or l2."""
    name = {
        "shared": "chase_shared_kernel",
        "l1": "chase_kernel<false>",
        "l2": "chase_kernel<true>",
    }
    out, nodes = chain.new_empty(3), len(chain) if warm or through == "shared" else 0
    _nvrtc.launch(_FILE, name[through], 1, THREADS, chain, position, out, nodes, hops)
    return out


def strided_sums(x: torch.Tensor, count: int, stride: int) -> torch.Tensor:
    """Sums of LOADS_IN_FLIGHT elements each, of the first `count` of x[::stride]."""
    blocks = -(-count // (THREADS * LOADS_IN_FLIGHT))
    sums = x.new_empty(blocks * THREADS)
    _nvrtc.launch(_FILE, "strided_kernel", blocks, THREADS, x, sums, count, stride)
    return sums
