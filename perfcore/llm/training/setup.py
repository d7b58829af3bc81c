"""How a model is trained, and how transformers writes its family."""

from dataclasses import dataclass, replace
from typing import NamedTuple


@dataclass(frozen=True)
class Precision:
    """Bytes per element. A gradient is as wide as its weight."""

    weight_bytes: int
    matmul_bytes: int
    optimizer_bytes: int  # AdamW's two moments, and any master copy of the weight

    @property
    def state_bytes(self) -> int:
        return 2 * self.weight_bytes + self.optimizer_bytes


PRECISIONS = {
    "autocast": Precision(4, 2, 8),
    "master": Precision(2, 2, 12),
    "half": Precision(2, 2, 4),
    "fp32": Precision(4, 4, 8),
}
# What is divided among the GPUs. Each includes the ones before it, as ZeRO's stages do.
SHARDINGS = ("none", "optimizer", "gradients", "weights")
USUAL_RANK = 16  # of LoRA, where one has to be suggested
LOSS_CHUNK = 1024  # tokens whose logits a fused loss holds at once


class Packed(NamedTuple):
    """The frozen weights that are stored quantized, and widened for each GEMM."""

    parameters: int
    stored_bytes: int  # with their scales
    linears: bool = True
    experts: bool = False


@dataclass(frozen=True)
class Style:
    """The choices in a family's code that change what it stores but not what it computes."""

    norm: str = "rms"  # "rms", "rms_fp32" (which also scales in fp32) or "layer"
    activation: str = "builtin"  # one kernel; else "gelu_new", "gelu_fast" or "clamped_swiglu"
    fused_qkv: bool = False
    fused_gate: bool = False
    rotary_share: float = 1.0  # of each head; 0 where positions are learned
    rejoins_rotary: bool = False  # concatenates the rotated part and the rest
    parallel: bool = False  # attention and the MLP both read the layer's input
    fp32_softmax: bool = True
    fp32_routing: bool = True  # the experts' outputs are weighted in fp32
    scales_embedding: bool = False
    embedding_dropout: bool = False
    attention_dropout: bool = False
    residual_dropout: bool = False
    caps_scores: bool = False
    caps_logits: bool = False
    # What decides where peft puts adapters.
    attention_modules: tuple[str, str] = ("qkv_proj", "o_proj")  # a fused input, and the output
    recurrent_projections: int = 1  # the linear layers that a recurrent layer's input is split in
    adapts_experts: bool = False  # "all-linear" takes the routed experts and their router too


@dataclass(frozen=True)
class Setup:
    batch: int  # the micro-batch: sequences in one pass on one GPU
    seq: int
    precision: str = "autocast"
    attention: str = "fused"  # or "eager", which stores the scores
    checkpointing: bool = False  # of every layer
    accumulation: int = 1  # gradient accumulation: micro-batches for each optimizer step
    gpus: int = 1
    sharding: str = "none"
    half_dtype: str = "bf16"
    capability: tuple[int, int] = (9, 0)  # it decides attention's backend; (0, 0) for a CPU
    lora_rank: int = 0  # 0 trains every weight
    lora_targets: str = "all"  # or "qv" or "attention"
    base: str = "bf16"  # the frozen weights: unquantized, "nf4", or "stored" as in the checkpoint
    optimizer: str = "adamw"  # or "adamw_8bit"
    compiled: bool = False
    fused_loss: bool = False
    stored_as: Packed | None = None  # of a quantized checkpoint

    def shards(self, part: str) -> int:
        """Among how many GPUs the optimizer, the gradients or the weights are divided."""
        return self.gpus if SHARDINGS.index(self.sharding) >= SHARDINGS.index(part) else 1

    @property
    def stored(self) -> Precision:
        return PRECISIONS[self.precision]

    @property
    def running(self) -> Precision:
        """What a pass sees. Sharded weights are gathered in 16 bits, so nothing is autocast."""
        gathered = self.precision == "autocast" and self.shards("weights") > 1
        return PRECISIONS["half"] if gathered else self.stored

    @property
    def trained(self) -> Precision:
        """Of the weights that get gradients. peft keeps adapters in fp32."""
        return Precision(4, self.stored.matmul_bytes, 8) if self.lora_rank else self.stored

    @property
    def autocast(self) -> bool:
        return self.running.matmul_bytes < (4 if self.lora_rank else self.running.weight_bytes)

    @property
    def loss_rows(self) -> int:
        """The tokens in one chunk of a fused loss, or 0."""
        return min(self.batch * self.seq, LOSS_CHUNK) * self.fused_loss

    def of_one_layer(self) -> "Setup":
        """Without what leaves a layer's kernels on one sequence as they are."""
        precision = "half" if self.running.weight_bytes == 2 else self.precision
        alone = replace(self, batch=1, accumulation=1, gpus=1, sharding="none", precision=precision)
        return replace(alone, optimizer="adamw", fused_loss=False)

    @property
    def matmul_dtype(self) -> str:
        return "fp32" if self.stored.matmul_bytes == 4 else self.half_dtype

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.seq * self.accumulation * self.gpus
