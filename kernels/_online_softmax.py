"""One step of the online softmax, which prefill and decode attention share."""

import triton
import triton.language as tl


@triton.jit
def absorb(
    scores: tl.tensor,  # (queries, keys), before scaling
    row_max: tl.tensor,
    row_sum: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """These keys' weights, the factor that corrects earlier ones, and the new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    return weights, rescale[:, None], new_max, row_sum * rescale + tl.sum(weights, axis=1)
