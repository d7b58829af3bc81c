"""The launchers of the int4 linear layer's kernels for Hopper, which are CUDA C++."""

import torch
import torch.nn.functional as F

from perfcore.kernels import _nvrtc
from perfcore.kernels.int4_plans import FEW_TOKENS, STEP, Int4Plan


def launch_int4(
    x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, y: torch.Tensor, plan: Int4Plan
) -> None:
    """x is (m, k). Both kernels may start before the one ahead of them has ended."""
    (m, k), (n, groups), (tile, split) = x.shape, scales.shape, plan
    blocks, dtype = tile.needed(m, n) * split, _nvrtc.TYPES[x.dtype]
    if tile.tokens == FEW_TOKENS:
        _nvrtc.launch(
            "_int4_few_tokens.cu",
            f"int4_few_tokens_kernel<{dtype}>",
            *(blocks, 32 * tile.warps, x, words, scales, y, m, n, groups),
            shared_bytes=tile.shared_bytes,
            dependent=True,
        )
    else:
        if k % 8:  # TMA needs rows that start on multiples of 16 bytes
            x = F.pad(x, (0, -k % 8))
        x_map = _nvrtc.TensorMap(x, (min(tile.tokens, m), 64))
        words = words.view(n, -1)  # a single row counts as contiguous with any stride
        words_map = _nvrtc.TensorMap(words, (tile.rows, STEP // 8))
        _nvrtc.launch(
            "_int4_many_tokens.cu",
            f"int4_many_tokens_kernel<{dtype}, {', '.join(map(str, tile))}>",
            *(blocks, 32 * (tile.warps + 1), x_map, words_map, scales, y, m, n, groups, split),
            shared_bytes=tile.shared_bytes,
            cluster=split,
            dependent=True,
        )
