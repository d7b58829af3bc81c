"""The blocks that a language model's layers are made of, and the weights that each holds.

`width` is that of the residual stream. Projections that read the same input are one matrix here,
whether or not an implementation fuses them. FLOPs count products only, two per multiply-add.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Matrix:
    """A linear layer, of which `stored` copies are in memory and each token passes `used`."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    stored: int = 1
    used: int = 1

    @property
    def parameters_each(self) -> int:
        return (self.inputs + self.bias) * self.outputs

    @property
    def flops_per_token(self) -> int:
        return 2 * self.inputs * self.outputs * self.used


@dataclass(frozen=True)
class GroupedAttention:
    """Multi-head, grouped-query or multi-query attention, over everything or a sliding window."""

    width: int
    heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False  # a learned logit per head
    output_gate: bool = False  # a second projection as wide as the queries

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        queries = self.heads * self.head_dim
        projected = queries * (1 + self.output_gate) + self.cache_elements_per_token
        return (
            Matrix("Q, K, V", self.width, projected, self.qkv_bias),
            Matrix("attention output", queries, self.width, self.output_bias),
        )

    @property
    def other_parameters(self) -> int:
        return 2 * self.head_dim * self.qk_norm + self.heads * self.sinks

    @property
    def cache_elements_per_token(self) -> int:
        """A key and a value per KV head. Query heads do not count."""
        return 2 * self.kv_heads * self.head_dim

    def flops_per_pair(self, *, decoding: bool = False) -> int:
        """One query against one position: its score, and its share of the weighted sum."""
        return 4 * self.heads * self.head_dim


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention: all heads' keys and values come from one low-rank vector a token."""

    width: int
    heads: int
    query_rank: int | None
    kv_rank: int
    content_dim: int  # the part of a query or key that carries no position
    rotary_dim: int
    value_dim: int
    bias: bool = False
    window: None = None

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        queries = self.heads * (self.content_dim + self.rotary_dim)
        to_queries = [Matrix("Q", self.width, queries)]
        if self.query_rank:
            to_queries = [
                Matrix("Q down", self.width, self.query_rank, self.bias),
                Matrix("Q up", self.query_rank, queries),
            ]
        return (
            *to_queries,
            Matrix("K, V down", self.width, self.cache_elements_per_token, self.bias),
            Matrix("K, V up", self.kv_rank, self.heads * (self.content_dim + self.value_dim)),
            Matrix("attention output", self.heads * self.value_dim, self.width, self.bias),
        )

    @property
    def other_parameters(self) -> int:
        """A norm on each low-rank vector."""
        return (self.query_rank or 0) + self.kv_rank

    @property
    def cache_elements_per_token(self) -> int:
        """The low-rank vector, and one rotary key that all heads share."""
        return self.kv_rank + self.rotary_dim

    def flops_per_pair(self, *, decoding: bool = False) -> int:
        """A prompt expands its keys and values. Decoding works on the cached vector itself."""
        if decoding:
            return 2 * self.heads * (2 * self.kv_rank + self.rotary_dim)
        return 2 * self.heads * (self.content_dim + self.rotary_dim + self.value_dim)


@dataclass(frozen=True)
class Recurrent:
    """Mamba-2 or, with `delta_rule`, gated DeltaNet: a key × value state per head, and no cache.

    Mamba-2's B, C and x are the keys, queries and values, and its groups are the key heads.
    """

    width: int
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    delta_rule: bool
    bias: bool = False
    conv_bias: bool = False
    state_dtype: str = "fp32"

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        values = self.heads * self.value_dim
        # Beside the convolved channels: an output gate, and per head a step and a write strength.
        projected = self.conv_channels + values + self.heads * (1 + self.delta_rule)
        return (
            Matrix("recurrent input", self.width, projected, self.bias),
            Matrix("recurrent output", values, self.width, self.bias),
        )

    @property
    def other_parameters(self) -> int:
        """The convolution, a decay and a step bias per head, the norm, and Mamba's skip weights."""
        common = self.conv_channels * (self.conv_taps + self.conv_bias) + 2 * self.heads
        if self.delta_rule:
            return common + self.value_dim
        return common + self.heads * self.value_dim + self.heads

    @property
    def state_elements(self) -> int:
        return self.heads * self.key_dim * self.value_dim

    @property
    def conv_state_elements(self) -> int:
        return self.conv_channels * (self.conv_taps - 1)

    @property
    def flops_per_token(self) -> int:
        """The convolution, a write to the state and a read; the delta rule reads it first too."""
        products = 3 if self.delta_rule else 2
        return 2 * (self.conv_channels * self.conv_taps + products * self.state_elements)


@dataclass(frozen=True)
class Mlp:
    width: int
    hidden: int
    gated: bool = True
    bias: bool = False

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (
            Matrix("MLP up", self.width, self.hidden * (1 + self.gated), self.bias),
            Matrix("MLP down", self.hidden, self.width, self.bias),
        )


@dataclass(frozen=True)
class Experts:
    """`count` copies of `expert`, of which a router picks `per_token`."""

    width: int
    expert: Mlp
    count: int
    per_token: int
    shared: Mlp | None = None
    router_bias: bool = False
    extra: tuple[Matrix, ...] = ()  # a gate on the shared expert, or projections around the rest

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        routed = (
            replace(matrix, name=f"expert {matrix.name}", stored=self.count, used=self.per_token)
            for matrix in self.expert.matrices
        )
        shared = (
            replace(matrix, name=f"shared {matrix.name}")
            for matrix in (self.shared.matrices if self.shared else ())
        )
        router = Matrix("router", self.width, self.count, self.router_bias)
        return (router, *routed, *shared, *self.extra)


Attention = GroupedAttention | LatentAttention
