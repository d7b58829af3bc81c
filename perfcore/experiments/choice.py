"""A choice that also takes the names that other tools have for its values."""

import re
from dataclasses import dataclass
from typing import Any

from perfcore.experiments.spec import Param

# Without case, hyphens, underscores or spaces.
_OTHER_NAMES = {
    **dict.fromkeys(("adamw8bit", "adam8bit", "adamwbnb8bit", "8bit", "adam8"), "adamw_8bit"),
    **dict.fromkeys(("adam", "fusedadamw", "adamwtorchfused"), "adamw"),
    **dict.fromkeys(("awq", "gptq", "w4a16"), "int4"),
    **dict.fromkeys(("tensorrtllm", "trtllm", "trt"), "trtllm"),
    "alllinear": "all",
    "nvfp4": "fp4",
}


@dataclass(frozen=True)
class Choice(Param):
    def parse(self, value: object) -> Any:
        other = _OTHER_NAMES.get(re.sub(r"[-_ ]", "", str(value).lower()))
        return other if other in self.choices else super().parse(value)
