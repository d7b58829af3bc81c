"""Norms, attention and recurrences, operator by operator as transformers runs them."""

from perfcore.costmodel.counts.attention import BACKWARD_RATIO
from perfcore.costmodel.counts.sdpa import sdpa_backend
from perfcore.costmodel.kernels import FusedAttention
from perfcore.llm.blocks import Attention, GroupedAttention, LatentAttention, Recurrent
from perfcore.llm.training.adapters import apart
from perfcore.llm.training.linears import Linears
from perfcore.llm.training.tape import FP32, Tensor


class Mixers(Linears):
    @property
    def eager(self) -> bool:
        return self.setup.attention == "eager"

    def _constant(self, elements: int) -> Tensor:
        """A table that the batch shares."""
        return Tensor(elements, self.weight_size, "weights", constant=True)

    def norm(self, x: Tensor, width: int) -> Tensor:
        self.operator = "norms and residuals"
        if self.style.norm == "layer":
            x = self.widened(x)
            return self.fused([x, self.weight(2 * width)], x.like(), [x], opaque=False)
        wide = self.cast(x, FP32)
        variance = self.reduce(self.power(wide), x.elements // width)
        normed = self.multiply(wide, self.unary(self.shift(variance), saves_output=True, kernels=3))
        if self.style.norm == "rms_fp32":
            return self.cast(self.multiply(normed, self.weight(width)), x.size)
        return self.multiply(self.cast(normed, x.size), self.weight(width))

    def soft_cap(self, x: Tensor) -> Tensor:
        return self.scale(self.unary(self.scale(x), saves_output=True))

    def _rotate(self, x: Tensor, head_dim: int) -> Tensor:
        """x · cos + rotate_half(x) · sin. The tables are as wide as the weights."""
        self.operator = "rotary positions"
        table, half = self._constant(self.seq * head_dim), x.elements // 2
        straight = self.multiply(x, table)
        swapped = self.concatenate(
            self.scale(self.slice(x, half)), self.slice(x, x.elements - half)
        )
        return self.add(straight, self.multiply(swapped, table))

    def _position(self, x: Tensor, head_dim: int) -> Tensor:
        if not (rotated := int(x.elements * self.style.rotary_share)):
            return x
        if not self.style.rejoins_rotary:
            return self._rotate(x, head_dim)
        rest = self.slice(x, x.elements - rotated)
        return self.concatenate(self._rotate(self.slice(x, rotated), head_dim), rest)

    def _stored_scores(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The whole square is computed, whatever the mask."""
        size, style = self.matmul_size, self.style
        scores = Tensor(block.heads * self.seq**2, size)
        keys, queries = self.copy(k, size=size), self.copy(q, size=size)
        key_dim, value_dim = (x.elements // (block.heads * self.seq) for x in (q, v))
        scores = self.scale(self.matmul(queries, keys, scores, (self.seq, key_dim), block.heads))
        if style.caps_scores:
            scores = self.soft_cap(scores)
        masked = self.add(scores, self._constant(self.seq**2))
        if isinstance(block, GroupedAttention) and block.sinks:
            scores = self.shift(self.concatenate(masked))  # with the sink, less the row's maximum
        else:
            scores = self.cast(masked, FP32) if style.fp32_softmax else masked
        shares = self.cast(self.softmax(scores, self.seq), q.size)
        self.hold(masked)
        shares = self.cast(self.dropout(shares, style.attention_dropout), size)
        values = self.copy(v, size=size)
        mixed = self.matmul(shares, values, values.like(), (value_dim, self.seq), block.heads)
        return self.copy(mixed)

    def _math_path(self, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """What SDPA falls back to: the whole square, in fp32 whatever the inputs are."""
        size, groups = q.size, q.elements // k.elements
        q, k, v = (self.cast(x, FP32) for x in (q, k, v))
        if groups > 1:
            k, v = self.copy(k, times=groups), self.copy(v, times=groups)
        key_dim, value_dim = (x.elements // (heads * self.seq) for x in (q, v))
        scores = Tensor(heads * self.seq**2, FP32)
        self.matmul(self.scale(q), self.scale(k), scores, (self.seq, key_dim), heads)
        shares = self.softmax(self.add(scores, self._constant(self.seq**2)), self.seq)
        shares = self.dropout(shares, self.style.attention_dropout)
        mixed = self.matmul(shares, v, v.like(), (value_dim, self.seq), heads)
        return self.copy(mixed, size=size)

    def _backend(self, heads: int, q: Tensor, k: Tensor, v: Tensor, *, masked: bool) -> str:
        if self.setup.capability == (0, 0):
            return "flash"  # the CPU's own, which takes everything
        key_dim = q.elements // (heads * self.seq)
        return sdpa_backend(
            self.setup.capability,
            "fp32" if self.matmul_size == FP32 else "fp16",
            key_dim,
            value_dim=key_dim * v.elements // k.elements,
            grouped=q.elements > k.elements,
            masked=masked,
            training=True,
            dropout=self.style.attention_dropout,
        )

    def _attend(self, block: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """With a mask, the fused kernel skips nothing and shares no keys.

        A window needs one. So does compiled code, which cannot look for packed sequences first.
        """
        self.operator = "attention"
        groups = q.elements // k.elements
        masked = self.setup.compiled or (block.window is not None and self.seq >= block.window)
        if groups > 1 and (masked or self.eager):
            k, v = self.copy(k, times=groups), self.copy(v, times=groups)
        if self.eager:
            return self._stored_scores(block, q, k, v)
        inputs = [self.cast(x, self.matmul_size) for x in (q, k, v)]
        if (backend := self._backend(block.heads, q, k, v, masked=masked)) == "math":
            return self._math_path(block.heads, *inputs)
        y = inputs[2].like(elements=v.elements * q.elements // k.elements)
        saved = [*inputs, y, self.receive(Tensor(block.heads * self.seq, FP32))]  # and row sums
        if masked and not self.setup.compiled:  # there, all layers share one
            saved.append(self.launch(Tensor(self.seq**2, self.matmul_size)))
        flops = block.flops_per_pair() * self.seq**2 / (1 if masked else 2)
        # dQ is summed in fp32, and shared keys and values first get a gradient per query head.
        workspace_bytes = FP32 * q.elements + (2 * y.bytes if q.elements > k.elements else 0)
        head_dim = block.flops_per_pair() // (4 * block.heads)
        attend = FusedAttention(backend, False, block.heads, groups, self.seq, head_dim, not masked)
        extras = {"bias": masked, "dropout": self.style.attention_dropout}
        attend = attend._replace(extras=tuple(name for name in extras if extras[name]))
        self.fused(inputs, y, saved, (flops, BACKWARD_RATIO * flops), workspace_bytes, attend)
        # The output takes the queries' layout, which a concatenation has made head-major.
        return self.copy(y) if self.style.rejoins_rotary else y

    def grouped_attention(self, x: Tensor, block: GroupedAttention) -> Tensor:
        *projections, output = apart(block, self.style)
        if self.style.fused_qkv:
            whole, keys = self.linear(x, projections[0]), self.seq * block.kv_heads * block.head_dim
            q, k, v = self.split(whole, [whole.elements - 2 * keys, keys, keys])
        else:
            q, k, v = (self.linear(x, projection) for projection in projections)
        gate = None
        if block.output_gate:
            q, gate = self.split(q, [q.elements // 2] * 2)
        if block.qk_norm:
            q, k = self.norm(q, block.head_dim), self.norm(k, block.head_dim)
        q, k = self._position(q, block.head_dim), self._position(k, block.head_dim)
        y = self._attend(block, q, k, v)
        if gate:
            y = self.multiply(y, self.unary(gate, saves_output=True))
        return self.linear(y, output)

    def latent_attention(self, x: Tensor, block: LatentAttention) -> Tensor:
        *to_queries, down, up, output = block.matrices
        q = self.linear(x, to_queries[0])
        if block.query_rank:
            q = self.linear(self.norm(q, block.query_rank), to_queries[1])
        rows = self.seq * block.heads
        q, q_rotary = self.split(q, [rows * block.content_dim, rows * block.rotary_dim])
        latent, k_rotary = self.split(
            self.linear(x, down), [self.seq * block.kv_rank, self.seq * block.rotary_dim]
        )
        k, v = self.split(
            self.linear(self.norm(latent, block.kv_rank), up),
            [rows * block.content_dim, rows * block.value_dim],
        )
        q = self.concatenate(q, self._rotate(q_rotary, block.rotary_dim))
        k_rotary = self.copy(self._rotate(k_rotary, block.rotary_dim), times=block.heads)
        return self.linear(self._attend(block, q, self.concatenate(k, k_rotary), v), output)

    def recurrence(self, x: Tensor, block: Recurrent) -> Tensor:
        """As fused kernels run it: each saves its inputs and recomputes the states."""
        *projections, output = apart(block, self.style)
        self.operator = "recurrence"
        mixed, *gates = (self.linear(x, projection) for projection in projections)
        if rest := mixed.elements - self.seq * block.conv_channels:
            mixed, gate = self.split(mixed, [mixed.elements - rest, rest])
            gates.append(gate)
        mixed = self.fused([mixed, self.weight(block.other_parameters)], mixed.like(), [mixed])
        flops = self.seq * block.flops_per_token
        y = mixed.like(elements=self.seq * output.inputs)
        self.fused([mixed], y, [mixed], (flops, 3 * flops))
        return self.linear(self.fused([y, *gates], y.like(), [y, *gates]), output)
