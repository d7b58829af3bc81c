"""Which layers peft gives a LoRA adapter, and which weights bitsandbytes quantizes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.llm.blocks import (
    Attention,
    Experts,
    GroupedAttention,
    LatentAttention,
    Matrix,
    Mlp,
    Recurrent,
)
from perfcore.llm.model import Layer, Model, parameters
from perfcore.llm.training.setup import Packed, Setup, Style

# The layers whose outputs are queries or values, and then the rest of attention's.
_QV = {"Q": "q_proj", "V": "v_proj", "Q, K, V": "", "Q up": "q_b_proj", "K, V up": "kv_b_proj"}
_ATTENTION = _QV | {
    "K": "k_proj",
    "Q down": "q_a_proj",
    "K, V down": "kv_a_proj_with_mqa",
    "attention output": "",
}
_TARGETS = {"qv": _QV, "attention": _ATTENTION}
_MAMBA_OUTPUT = "Mamba output"  # its fused kernel reads the weight, and would miss an adapter
_GATED_EXPERTS = "expert gate and up"
_NF4_BLOCK, _NF4_SCALE_BLOCK = 64, 256
_NF4_TABLE_BYTES = 4 * (16 + 256 + 1)  # each layer's two code books, and its scales' offset


def apart(block: Attention | Recurrent | Mlp | Experts, style: Style) -> tuple[Matrix, ...]:
    """A block's matrices as transformers holds them: fused in some families, apart in others."""
    first, *rest = block.matrices
    parts = [(first.name, first.outputs)]
    if isinstance(block, GroupedAttention) and not style.fused_qkv:
        keys = block.kv_heads * block.head_dim
        parts = [("Q", first.outputs - 2 * keys), ("K", keys), ("V", keys)]
    elif isinstance(block, Mlp) and block.gated and not style.fused_gate:
        parts = [(first.name, block.hidden)] * 2
    elif isinstance(block, Recurrent) and not block.delta_rule:
        rest = [replace(rest[0], name=_MAMBA_OUTPUT)]
    elif isinstance(block, Recurrent):
        sizes = [block.conv_channels, rest[0].inputs, block.heads, block.heads]
        sizes = sizes if style.recurrent_projections == 4 else [sum(sizes[:2]), sum(sizes[2:])]
        parts = [(first.name, size) for size in sizes]
    elif isinstance(block, Experts):
        up = replace(rest[0], name=_GATED_EXPERTS) if block.expert.gated else rest[0]
        rest = [up, rest[1], *(apart(block.shared, style) if block.shared else ()), *block.extra]
    return (*(replace(first, name=name, outputs=size) for name, size in parts), *rest)


def is_expert(matrix: Matrix) -> bool:
    return matrix.name.startswith("expert")


def is_module(matrix: Matrix) -> bool:
    """An nn.Linear inside a layer. Routed experts and their router are bare parameters."""
    return not is_expert(matrix) and matrix.name not in ("router", "logits")


def rank_of(matrix: Matrix, style: Style, setup: Setup) -> int:
    """Of its adapter, or 0. peft doubles it where the experts' gate and up are one tensor."""
    if setup.lora_targets in _TARGETS:
        return setup.lora_rank * (matrix.name in _TARGETS[setup.lora_targets])
    if is_module(matrix):
        return setup.lora_rank * (matrix.name != _MAMBA_OUTPUT)
    adapted = style.adapts_experts and matrix.name != "logits"
    return setup.lora_rank * adapted * (2 if matrix.name == _GATED_EXPERTS else 1)


def _of_layer(layer: Layer, style: Style) -> Iterator[Matrix]:
    for block in filter(None, (layer.mixer, layer.mlp)):
        yield from apart(block, style)
        # DeepSeek's code builds a shared expert even if it has no width, and peft adapts that.
        if isinstance(layer.mixer, LatentAttention) and getattr(block, "shared", 0) is None:
            yield from apart(Mlp(block.width, 0), style)


@lru_cache(maxsize=16)
def _matrices(model: Model, style: Style) -> Counter[Matrix]:
    counts: Counter[Matrix] = Counter()
    for layer, repeats in Counter(model.layers).items():
        for matrix in _of_layer(layer, style):
            counts[matrix] += repeats
    return counts


def trainable_parameters(model: Model, style: Style, setup: Setup, *, used: bool = False) -> int:
    """An adapter is inputs × rank and rank × outputs. `used` counts one token's adapters only."""
    if not setup.lora_rank:
        return parameters(model)
    return sum(
        count * (m.used if used else m.stored) * rank_of(m, style, setup) * (m.inputs + m.outputs)
        for m, count in _matrices(model, style).items()
    )


def target_modules(model: Model, style: Style, setup: Setup) -> str:
    """`LoraConfig`'s argument for these adapters: "all-linear", or a regular expression."""
    names = {matrix.name for matrix in _matrices(model, style)}
    if setup.lora_targets not in _TARGETS:
        latent = "|fc1_latent|fc2_latent" * ("into the experts" in names)
        listed = rf".*\.(q|k|v|o|in|up|down{latent})_proj"
        return listed if _MAMBA_OUTPUT in names else "all-linear"
    own = dict(zip(("Q, K, V", "attention output"), style.attention_modules, strict=True))
    chosen = (
        own.get(n, module) for n, module in _TARGETS[setup.lora_targets].items() if n in names
    )
    return rf".*\.({'|'.join(chosen)})"


def _nf4_bytes(elements: int) -> int:
    """Half a byte a weight, a byte for each block's scale, and an fp32 scale for 256 of those."""
    blocks = ceil_div(elements, _NF4_BLOCK)
    scale_bytes = blocks + 4 * ceil_div(blocks, _NF4_SCALE_BLOCK)
    return ceil_div(elements, 2) + scale_bytes + _NF4_TABLE_BYTES


def packed(model: Model, style: Style, setup: Setup) -> Packed | None:
    """bitsandbytes replaces the nn.Linear modules but the LM head, so not the routed experts."""
    if setup.base != "nf4":
        return setup.stored_as if setup.base == "stored" else None
    matrices = _matrices(model, style).items()
    sizes = [(m.inputs * m.outputs, count) for m, count in matrices if is_module(m)]
    return Packed(sum(n * count for n, count in sizes), sum(_nf4_bytes(n) * c for n, c in sizes))
