"""How a model is trained, and how transformers writes its family."""

from dataclasses import dataclass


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
    def matmul_dtype(self) -> str:
        return "fp32" if self.stored.matmul_bytes == 4 else self.half_dtype

    @property
    def tokens_per_step(self) -> int:
        return self.batch * self.seq * self.accumulation * self.gpus
