"""How attention's kernels cut sequences into blocks, and how they load and store one.

A sequence is passed around as (head, first, seq): its head counted across the batch, the number
of its first row in the whole tensor, and its length.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

_BAND_BYTES = 16 * 2**20  # of keys and values: about what stays in L2


class Blocks(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# By the bytes in a head's row, up to that many: the forward pass, the pass for dQ, and the pass for
# dK and dV. Hopper's are tuned. Most are small enough for two or three programs to share an SM, so
# that one's exponentials run during another's products.
_TMA_BLOCKS = {
    128: (Blocks(64, 128, 4, 2), Blocks(128, 64, 8, 3), Blocks(32, 64, 4, 3)),
    256: (Blocks(64, 128, 4, 1), Blocks(128, 64, 8, 3), Blocks(32, 64, 4, 3)),
    512: (Blocks(64, 64, 4, 1), Blocks(64, 32, 4, 2), Blocks(32, 32, 4, 2)),
}
_TMA_CAUSAL_BLOCKS = _TMA_BLOCKS | {256: (Blocks(128, 64, 4, 2), *_TMA_BLOCKS[256][1:])}
# These fit the 99 KiB of shared memory on sm_86 and sm_89.
_POINTER_BLOCKS = {
    128: (Blocks(64, 64, 4, 3), Blocks(64, 64, 4, 2), Blocks(32, 64, 4, 3)),
    256: (Blocks(128, 32, 4, 3), Blocks(64, 32, 4, 2), Blocks(32, 64, 4, 2)),
    512: (Blocks(64, 32, 4, 2), Blocks(32, 32, 4, 1), Blocks(32, 32, 4, 1)),
}
_FP32_BLOCKS = (Blocks(32, 16, 4, 2), Blocks(16, 16, 4, 1), Blocks(16, 16, 4, 1))


class Plan(NamedTuple):
    """What the three kernels of one call have in common."""

    causal: bool
    lengths: tuple[int, ...] | None
    tma: bool

    def blocks(self, q: torch.Tensor) -> tuple[Blocks, Blocks, Blocks]:
        if q.dtype == torch.float32:
            return _FP32_BLOCKS
        tuned = _TMA_CAUSAL_BLOCKS if self.causal else _TMA_BLOCKS
        table = tuned if self.tma else _POINTER_BLOCKS
        return table[max(128, triton.next_power_of_2(2 * q.shape[3]))]

    def rows_of(self, x: torch.Tensor, rows: int) -> torch.Tensor | TensorDescriptor:
        """x as `load_rows` and `store_rows` take it."""
        if not self.tma:
            return x
        batch, heads, tokens, head_dim = x.shape
        shape, strides = [batch * heads, tokens, head_dim], [tokens * head_dim, head_dim, 1]
        return TensorDescriptor(x, shape, strides, [1, rows, _padded_dim(x)])

    def launch(
        self, kernel: triton.JITFunction, owned: torch.Tensor, rows: int, blocks: Blocks, *args: Any
    ) -> None:
        """One program for every `rows` rows of each sequence and head of `owned`."""
        batch, heads, tokens, head_dim = owned.shape
        table, per_head = None, triton.cdiv(tokens, rows)
        if self.lengths:
            sequences = zip(accumulate(self.lengths, initial=0), self.lengths, strict=False)
            entries = [(start, seq, row) for start, seq in sequences for row in range(0, seq, rows)]
            table, per_head = owned.new_tensor(entries, dtype=torch.int32), len(entries)
        band = _BAND_BYTES // (2 * owned[0, 0].nbytes) if self.causal else 1
        kernel[(batch * heads * per_head,)](
            *(*args, table, tokens, per_head, min(max(band, 1), batch * heads)),
            SCALE=math.log2(math.e) / math.sqrt(head_dim),  # exp2 is one instruction, exp two
            CAUSAL=self.causal,
            HEAD_DIM=head_dim,
            BLOCK_M=blocks.queries,
            BLOCK_N=blocks.keys,
            BLOCK_D=_padded_dim(owned),
            num_warps=blocks.warps,
            num_stages=blocks.stages,
            enable_fp_fusion=True,
        )


def _padded_dim(x: torch.Tensor) -> int:
    return max(int(triton.next_power_of_2(x.shape[3])), 16)


@triton.jit
def own_block(
    table_ptr: tl.tensor,  # for packed sequences, each block's (start, seq, row); else None
    tokens: tl.tensor,
    per_head: tl.tensor,
    band: tl.tensor,
    ROWS: tl.constexpr,
    LAST_FIRST: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's head, its sequence's start and length, and its first row in that sequence."""
    # A causal mask makes blocks unequal. Within a band of heads the longest ones start first, so
    # that the short ones fill the last wave.
    first_head = tl.program_id(0) // (band * per_head) * band
    band_heads = tl.minimum(band, tl.num_programs(0) // per_head - first_head)
    within = tl.program_id(0) % (band * per_head)
    head, block = first_head + within % band_heads, within // band_heads
    if LAST_FIRST:
        block = per_head - 1 - block
    if table_ptr is None:
        start, seq, row = 0, tokens, block * ROWS
    else:
        entry = table_ptr + 3 * block
        start, seq, row = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    return head, start, seq, row


@triton.jit
def sequence(head: tl.tensor, tokens: tl.tensor, start: tl.tensor, seq: tl.tensor) -> tl.tuple:
    return head, head.to(tl.int64) * tokens + start, seq


@triton.jit
def load_rows(
    x: tl.tensor,  # a pointer or a TMA descriptor
    where: tl.tuple,
    row: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """(ROWS, BLOCK_D) from `row` on, with zeros past the end of the sequence or the head."""
    head, first, seq = where
    if isinstance(x, tl.tensor):
        rows, dims = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_D)[None, :]
        inside = (rows < seq - row) & (dims < HEAD_DIM)
        block = tl.load(x + (first + row) * HEAD_DIM + (rows * HEAD_DIM + dims), inside, other=0.0)
    else:
        block = x.load([head, row, 0]).reshape(ROWS, BLOCK_D)
    return block


@triton.jit
def store_rows(
    x: tl.tensor, where: tl.tuple, row: tl.tensor, block: tl.tensor, HEAD_DIM: tl.constexpr
) -> None:
    head, first, seq = where
    if isinstance(x, tl.tensor):
        rows, dims = tl.arange(0, block.shape[0])[:, None], tl.arange(0, block.shape[1])[None, :]
        inside = (rows < seq - row) & (dims < HEAD_DIM)
        pointers = x + (first + row) * HEAD_DIM + (rows * HEAD_DIM + dims)
        tl.store(pointers, block.to(x.dtype.element_ty), inside)
    else:
        x.store([head, row, 0], block.to(x.dtype).reshape(1, block.shape[0], block.shape[1]))


@triton.jit
def hide_keys(
    scores: tl.tensor, row: tl.tensor, key: tl.tensor, seq: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """−∞ for keys in the future or past the end. Most blocks have none, and skip the mask."""
    if key + scores.shape[1] > (row + 1 if CAUSAL else seq):
        rows = row + tl.arange(0, scores.shape[0])[:, None]
        keys = key + tl.arange(0, scores.shape[1])[None, :]
        scores = tl.where(keys <= rows if CAUSAL else keys < seq, scores, -float("inf"))
    return scores
