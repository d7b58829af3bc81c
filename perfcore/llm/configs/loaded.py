"""What is known about a model once its config has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from perfcore.llm.blocks import Matrix
from perfcore.llm.inference.precision import Checkpoint
from perfcore.llm.model import Model
from perfcore.llm.model_memory import Cache


@dataclass(frozen=True)
class LoadedModel:
    """None stands for unknown, which happens only in a family that transformers had to count."""

    name: str
    family: str  # the language model's model_type
    config_json: str  # the language model's config, with nothing that names code to load
    parameters: int
    active_parameters: int | None
    cache: Cache | None
    model: Model | None  # the layers, which FLOPs and times need
    max_context: int | None
    exact: bool
    notices: tuple[str, ...]  # may quote the config, so never render them as Markdown
    linears: tuple[Matrix, ...] = ()  # by their names in a checkpoint, where `model` is unknown
    quantization: str | None = None  # the checkpoint's method
    # The bytes of one copy of each quantized layer, or None if the method is not understood.
    packed_bytes: Mapping[Matrix, int] | None = field(default_factory=dict, hash=False)
    checkpoint: Checkpoint | None = None  # the same by role, as inference prices it
    stand_in: str | None = None  # the notice that `model` is only like the real layers

    @property
    def weights(self) -> str:
        """The format that it is served in, unless another is chosen."""
        return self.checkpoint.weights if self.checkpoint else "bf16"
