"""What is known about a model once its config has been read."""

from dataclasses import dataclass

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
