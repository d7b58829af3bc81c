"""A decoder-only language model, layer by layer, and its parameters and FLOPs.

FLOPs are those of the products in a forward pass. Norms, activations, softmax and biases add none.
"""

from dataclasses import dataclass
from functools import cached_property

from perfcore.llm.blocks import Attention, Experts, Matrix, Mlp, Recurrent


@dataclass(frozen=True)
class Layer:
    """A mixer of tokens, then an MLP. Some hybrids' layers have only one of the two."""

    mixer: Attention | Recurrent | None
    mlp: Mlp | Experts | None
    norms: int = 2  # of the residual stream

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(m for block in (self.mixer, self.mlp) if block for m in block.matrices)


@dataclass(frozen=True)
class Model:
    width: int
    vocabulary: int
    layers: tuple[Layer, ...]
    tied: bool  # the embedding table is also the matrix that makes the logits
    learned_positions: int = 0  # rows of a position table
    norm_bias: bool = False  # LayerNorm rather than RMSNorm

    @property
    def head(self) -> Matrix:
        return Matrix("logits", self.width, self.vocabulary)

    @cached_property
    def layer_matrices(self) -> tuple[Matrix, ...]:
        return tuple(matrix for layer in self.layers for matrix in layer.matrices)

    @property
    def attentions(self) -> tuple[Attention, ...]:
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention))

    @property
    def recurrences(self) -> tuple[Recurrent, ...]:
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, Recurrent))


def embedding_parameters(model: Model) -> int:
    """The tables that are looked up: tokens, and positions where those are learned."""
    return (model.vocabulary + model.learned_positions) * model.width


def vector_parameters(model: Model) -> int:
    """What is in no table or linear layer: norms, sinks, convolutions and decays."""
    norms = 1 + sum(layer.norms for layer in model.layers)
    inner = sum(layer.mixer.other_parameters for layer in model.layers if layer.mixer)
    return norms * model.width * (1 + model.norm_bias) + inner


def parameters(model: Model) -> int:
    """Every trained weight. A tied table counts once, and buffers do not count."""
    layers = sum(matrix.parameters_each * matrix.stored for matrix in model.layer_matrices)
    head = 0 if model.tied else model.head.parameters_each
    return embedding_parameters(model) + layers + vector_parameters(model) + head


def active_parameters(model: Model) -> int:
    """All but the experts that a token is not routed to. Embeddings are included."""
    idle = sum(m.parameters_each * (m.stored - m.used) for m in model.layer_matrices)
    return parameters(model) - idle


def copies_read(matrix: Matrix, tokens: int) -> float:
    """How many of a matrix's copies `tokens` tokens reach on average, if routing is even."""
    return matrix.stored * (1 - (1 - matrix.used / matrix.stored) ** tokens)


def parameters_read(model: Model, batch: int = 1) -> int:
    """The weights that one decode step reads. Of a table, that is only the rows looked up."""
    layers = sum(m.parameters_each * copies_read(m, batch) for m in model.layer_matrices)
    rows = min(batch, model.vocabulary) + min(batch, model.learned_positions)
    head = model.head.parameters_each
    return round(layers) + rows * model.width + vector_parameters(model) + head


def weight_flops_per_token(model: Model) -> int:
    """The part that does not grow with the context: linear layers, logits and recurrences."""
    linear = sum(matrix.flops_per_token for matrix in (*model.layer_matrices, model.head))
    return linear + sum(block.flops_per_token for block in model.recurrences)


def reach(window: int | None, context: int) -> int:
    """The positions that the last of `context` tokens attends to, itself included."""
    return context if window is None else min(context, window)


def attention_flops(model: Model, tokens: int, *, causal: bool = True) -> int:
    """Attention's two products over one sequence.

    Each query meets `reach` positions. A causal mask removes a triangle of reach² / 2 pairs, which
    is half of them where there is no window.
    """
    total = 0
    for block in model.attentions:
        seen, pair_flops = reach(block.window, tokens), block.flops_per_pair()
        total += pair_flops * tokens * seen - (pair_flops * seen**2 // 2 if causal else 0)
    return total


def forward_flops(model: Model, tokens: int, *, causal: bool = True) -> int:
    """One sequence, with logits at every position as in training."""
    return tokens * weight_flops_per_token(model) + attention_flops(model, tokens, causal=causal)


def decode_flops(model: Model, context: int) -> int:
    """One new token with a cache, as the last of `context`."""
    return weight_flops_per_token(model) + sum(
        block.flops_per_pair(decoding=True) * reach(block.window, context)
        for block in model.attentions
    )
