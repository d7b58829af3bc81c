"""Self-attention, with the S × S scores stored (naive) or kept on chip (fused)."""

from dataclasses import dataclass, replace

from perfcore.costmodel.counts.fusion import builtin_softmax, elementwise_call
from perfcore.costmodel.counts.matmul import gemm_call, round_up
from perfcore.costmodel.kernels import Cost, Elementwise, FusedAttention, Gemm, KernelCall
from perfcore.dtypes import DTYPE_BYTES
from perfcore.kernels import attention_plans as plans

BACKWARD_RATIO = 2.5  # five S × S products against the forward pass's two


@dataclass(frozen=True)
class AttentionShape:
    batch: int
    heads: int
    kv_heads: int
    seq: int
    head_dim: int
    causal: bool
    dtype: str

    @property
    def grouped(self) -> bool:
        return self.kv_heads < self.heads

    @property
    def query_rows(self) -> int:
        return self.batch * self.heads * self.seq

    @property
    def query_bytes(self) -> int:
        """Q, and so also the output and each one's gradient."""
        return self.query_rows * self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def key_bytes(self) -> int:
        """K, and so also V."""
        return self.query_bytes // self.heads * self.kv_heads

    @property
    def score_bytes(self) -> int:
        return self.query_rows * self.seq * DTYPE_BYTES[self.dtype]

    @property
    def product_flops(self) -> int:
        """One unmasked S × S product, such as Q·Kᵀ."""
        return 2 * self.query_rows * self.seq * self.head_dim

    def kernel(self, backend: str, *, backward: bool, share: float = 1.0) -> FusedAttention:
        heads, group = self.batch * self.heads, self.heads // self.kv_heads
        return FusedAttention(
            backend, backward, heads, group, self.seq, self.head_dim, self.causal, share
        )

    def flops(self, *, backward: bool) -> float:
        """Useful work. A causal mask halves it."""
        forward = self.product_flops * (1 if self.causal else 2)
        return forward * BACKWARD_RATIO if backward else forward


def naive_cost(shape: AttentionShape, *, backward: bool) -> Cost:
    """softmax(Q·Kᵀ)·V as separate operators. A causal mask adds work instead of saving it."""
    scores, query, key, dtype = shape.score_bytes, shape.query_bytes, shape.key_bytes, shape.dtype
    score_elements = shape.query_rows * shape.seq
    repeated = 2 * query if shape.grouped else 0  # K and V, copied out to every query head
    input_bytes = query + 2 * key + (shape.seq**2 if shape.causal else 0)

    def on_scores(name: str, passes: int, kernel: Elementwise, count: int = 1) -> KernelCall:
        kernel = kernel._replace(reused_bytes=scores)
        return KernelCall(name, score_elements, passes * scores, count=count, kernel=kernel)

    heads, seq, head_dim = shape.batch * shape.heads, shape.seq, shape.head_dim
    # Q·Kᵀ or dO·Vᵀ makes the scores. P·V, or dV, dQ and dK, consumes them.
    making = Gemm(seq, seq, head_dim, dtype, "nt", heads)
    consuming = Gemm(seq, head_dim, seq, dtype, "nn", heads)
    calls = [
        gemm_call("S × S product", making),
        gemm_call("product with S × S", consuming, 3 if backward else 1),
        elementwise_call("scale Q", shape.query_rows * head_dim, 2, dtype),
    ]
    if shape.grouped:
        name = "sum groups" if backward else "repeat K, V"
        calls.append(
            KernelCall(
                name,
                0,
                key + query,
                count=2,
                kernel=Elementwise("broadcast", shape.query_rows * head_dim),
            )
        )
    if shape.causal:
        calls.append(on_scores("mask", 2, Elementwise("mask", score_elements)))
        if backward:
            calls.append(on_scores("copy before masking", 2, Elementwise("copy", score_elements)))
    if backward:
        calls.append(on_scores("softmax gradient", 3, Elementwise("copy", score_elements), 2))
        input_bytes += scores + repeated + 3 * query  # saved probabilities, scaled Q, O and dO
        # Three score-sized gradients beside dV; or, for short sequences, one beside dQ, dK and dV.
        memory_bytes = max(3 * scores + query, scores + 3 * query, 4 * query)
    else:
        calls.append(on_scores("softmax", 2, builtin_softmax(score_elements, seq)))
        memory_bytes = 2 * scores + query + repeated
    return Cost(shape.flops(backward=backward), dtype, tuple(calls), input_bytes, memory_bytes)


def fused_cost(
    shape: AttentionShape, workspace_bytes: int, *, backward: bool, backend: str = "flash"
) -> Cost:
    """Each tensor crosses the memory bus once. The backward pass recomputes the scores."""
    flops = shape.flops(backward=backward)
    operand_bytes = shape.query_bytes + 2 * shape.key_bytes
    if backward:
        input_bytes = (
            operand_bytes + 2 * shape.query_bytes + 4 * shape.query_rows
        )  # O, dO, row sums
        output_bytes = operand_bytes
    else:
        input_bytes, output_bytes = operand_bytes, shape.query_bytes
    call = KernelCall(
        "fused attention",
        flops,
        input_bytes + output_bytes,
        shape.dtype,
        kernel=shape.kernel(backend, backward=backward),
    )
    return Cost(flops, shape.dtype, (call,), input_bytes, output_bytes + workspace_bytes)


def two_pass_backward_cost(shape: AttentionShape, backend: str) -> Cost:
    """One kernel for dQ and one for dK and dV. Both recompute the scores: seven products in all."""
    product = shape.flops(backward=False) / 2
    query, key, row_values = shape.query_bytes, shape.key_bytes, 4 * shape.query_rows
    calls = tuple(
        KernelCall(
            name,
            count * product,
            traffic_bytes + 2 * row_values,
            shape.dtype,
            1,
            shape.kernel(backend, backward=True, share=count / 7)._replace(group=group),
        )
        for name, count, traffic_bytes, group in (
            ("dQ", 3, 4 * query + 2 * key, 1),
            (
                "dK and dV",
                4,
                2 * query + 4 * key,
                shape.heads // shape.kv_heads,
            ),  # a program takes them all
        )
    )
    return replace(fused_cost(shape, row_values, backward=True), kernels=calls)


def specialized_cost(shape: AttentionShape, sm_count: int, *, backward: bool) -> Cost:
    """Our warp-specialized kernels, with the small ones that run before and after them."""
    cost = fused_cost(shape, 0, backward=backward, backend="cuda")
    (main,), query = cost.kernels, shape.query_bytes
    heads, group = shape.batch * shape.heads, shape.heads // shape.kv_heads

    def copy(name: str, traffic_bytes: int) -> KernelCall:
        return KernelCall(name, 0, traffic_bytes, kernel=Elementwise("copy", traffic_bytes // 4))

    if not backward:
        tiles = plans.forward_tiles(heads, group, shape.seq, shape.head_dim)
        queued = shape.causal and tiles > sm_count
        return replace(cost, kernels=(copy("zero the queue", 4), main)) if queued else cost

    width = plans.width(shape.head_dim)
    rows = heads * round_up(shape.seq, plans.BACKWARD_TILES[width][1])
    share = plans.shared_heads(heads, group, shape.seq, shape.head_dim, shape.causal, sm_count)
    parts_bytes, read_bytes = 2 * query // share, 2 * query + 2 * shape.key_bytes + 8 * rows
    calls = [copy("δ of each row", 2 * query + 12 * rows)]
    if width == 256:
        sums_bytes = 0
        for name, count, written_bytes in (("dK and dV", 4, parts_bytes), ("dQ", 3, query)):
            kernel = shape.kernel("cuda", backward=True, share=count / 7)
            kernel = kernel._replace(group=1) if name == "dQ" else kernel
            flops, traffic_bytes = main.flops * count / 5, read_bytes + written_bytes
            calls.append(KernelCall(name, flops, traffic_bytes, shape.dtype, 1, kernel))
    else:
        sums_bytes = 4 * rows * width
        calls.append(replace(main, traffic_bytes=read_bytes + parts_bytes + sums_bytes))
        calls.append(copy("round dQ", sums_bytes + query))
    summed_bytes = 2 * shape.key_bytes * (share < group)
    if summed_bytes:
        calls.append(copy("sum dK and dV", parts_bytes + summed_bytes))
    memory_bytes = query + parts_bytes + 8 * rows + max(sums_bytes, summed_bytes)
    return replace(cost, kernels=tuple(calls), memory_bytes=memory_bytes)
