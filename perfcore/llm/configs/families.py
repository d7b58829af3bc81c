"""The families that are described layer by layer, by `model_type`."""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from perfcore.llm.configs import dense, hybrid, sparse
from perfcore.llm.configs.fields import Fields
from perfcore.llm.model import Model

_READERS = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "phi3": dense.phi3,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "gemma2": dense.gemma2,
    "gemma3_text": dense.gemma3,
    "gpt2": dense.gpt2,
    "gpt_neox": dense.gpt_neox,
    "falcon": dense.falcon,
    "mixtral": sparse.mixtral,
    "qwen3_moe": sparse.qwen3_moe,
    "gpt_oss": sparse.gpt_oss,
    "deepseek_v2": sparse.deepseek_v2,
    "deepseek_v3": sparse.deepseek_v3,
    "nemotron_h": hybrid.nemotron_h,
    "qwen3_next": hybrid.qwen3_next,
    "qwen3_5_text": hybrid.qwen3_5,
    "qwen3_5_moe_text": hybrid.qwen3_5_moe,
}


@dataclass(frozen=True)
class Family:
    read: Callable[[Fields], Model]
    architecture: str
    defaults: Mapping[str, Any]
    aliases: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Wrapper:
    """A multimodal model, whose language model is its `text_config`."""

    text_type: str
    tied_by_default: bool


WRAPPERS = {
    "gemma3": Wrapper("gemma3_text", True),
    "qwen3_5": Wrapper("qwen3_5_text", False),
    "qwen3_5_moe": Wrapper("qwen3_5_moe_text", False),
}

# Families that are built by another's code.
BUILT_AS = {"kimi_k2": "deepseek_v3"}

# Multimodal models whose embeddings are tied if their language model says so, whatever they say.
TIED_BY_TEXT = frozenset(
    {
        "fast_vlm", "glm4v", "glm4v_moe", "glm_ocr", "hunyuan_vl", "internvl_chat", "llava",
        "llava_next_video", "llava_onevision", "minimax_m3_vl", "paddleocr_vl", "perception_lm",
        "qwen2_5_vl", "qwen2_vl", "shieldgemma2", "vibevoice", "video_llama_3",
    }
)  # fmt: skip


@cache
def families() -> Mapping[str, Family]:
    entries = tomllib.loads(Path(__file__).with_name("families.toml").read_text("utf-8"))
    return {name: Family(read, **entries[name]) for name, read in _READERS.items()}
