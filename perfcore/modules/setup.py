"""How a model's step is run, and the changes that can be made to it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Self

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import chosen_names

DTYPES = ("bf16", "fp16", "fp32")
OPTIMIZERS = ("fused_adamw", "adamw", "sgd", "none")
SETUP_PARAM = "perfcore.step"  # holds a setup among a stored result's parameters
BATCH_NAMES = ("batch", "batch_size", "bs")
CHANGES = {
    "channels_last": "Lay the weights and images out as channels_last",
    "compile": "Compile the model with torch.compile",
    "cuda_graphs": "Capture the step in a CUDA graph",
    "bf16": "Compute in bf16",
    "fused_attention": "Use fused attention",
    "fused_optimizer": "Use the fused optimizer",
    "checkpointing": "Recompute each block's activations in the backward pass",
    "padding": "Pad the misaligned linear layers to a multiple of 8",
    "larger_batch": "Double the batch",
}


@dataclass(frozen=True)
class Setup:
    train: bool = False
    dtype: str = "bf16"  # of the weights in inference; of autocast, over fp32 weights, in training
    optimizer: str = "fused_adamw"
    changes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, choices in (("dtype", DTYPES), ("optimizer", OPTIMIZERS)):
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {quoted(value)}")
        given = [self.changes] if isinstance(self.changes, str) else self.changes
        chosen = chosen_names(given, CHANGES, "there is no change named") if given else ()
        object.__setattr__(self, "changes", tuple(name for name in CHANGES if name in chosen))
        for name in ("fused_optimizer", "checkpointing"):
            if name in chosen and not self.train:
                raise InputError(f"{name} changes a training step, and this is inference")

    @property
    def compute_dtype(self) -> str:
        return "bf16" if "bf16" in self.changes else self.dtype

    @property
    def text(self) -> str:
        """As a stored result's parameter."""
        return json.dumps(asdict(self))

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def with_changes(self, changes: Iterable[str]) -> Self:
        return replace(self, changes=(*self.changes, *changes))


class BeforeAmpere(Setup):
    """A step to be followed as on a T4 or a V100, where more attention takes SDPA's math path."""


def as_on(capability: tuple[int, int], setup: Setup) -> Setup:
    return BeforeAmpere(**asdict(setup)) if (0, 0) < capability < (8, 0) else setup


def batch_name(params: Iterable[str]) -> str | None:
    return next((name for name in params if name in BATCH_NAMES), None)
