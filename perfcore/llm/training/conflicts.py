"""Settings that cannot go together."""

from typing import Any, NamedTuple

from perfcore.llm.model import Model
from perfcore.llm.training.adapters import trainable_parameters
from perfcore.llm.training.setup import USUAL_RANK, Setup, Style


class Conflict(NamedTuple):
    reason: str
    setting: str  # the one to change
    value: Any

    @property
    def line(self) -> str:
        return f"{self.reason}; choose {self.setting}={self.value}"


def conflict(model: Model, style: Style, setup: Setup) -> Conflict | None:
    rank, base = f"lora_rank={setup.lora_rank}", f"base={setup.base}"
    if setup.base == "stored" and setup.stored_as is None:
        return Conflict(f"{base} needs a quantized checkpoint of a known format", "base", "bf16")
    if setup.base != "bf16" and not setup.lora_rank:
        reason = f"{base} cannot go with {rank}, as quantized weights cannot be trained"
        return Conflict(reason, "lora_rank", USUAL_RANK)
    if setup.precision == "master" and setup.lora_rank:
        reason = f"precision=master cannot go with {rank}, as adapters are in fp32 already"
        return Conflict(reason, "precision", "half")
    if setup.precision == "master" and setup.optimizer != "adamw":
        reason = "precision=master cannot go with optimizer=adamw_8bit, which keeps no master copy"
        return Conflict(reason, "precision", "half")
    if not trainable_parameters(model, style, setup):
        reason = f"lora_targets={setup.lora_targets} needs attention, and this model has none"
        return Conflict(reason, "lora_targets", "all")
    return None
