"""A family with no reader here, counted by transformers in a process that lives for one count."""

import importlib.util
import json
import os
import re
import sys
import threading
from dataclasses import replace
from functools import lru_cache

from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.llm.configs.families import families
from perfcore.llm.configs.fields import MAX_CONTEXT, MAX_LAYERS, MAX_SIZE, Fields
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.text import Config
from perfcore.processes.child import Child

_TIME_LIMIT_S = 90.0
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": "", "USE_HUB_KERNELS": "0"}
_LIMITS = {
    re.compile(r"(num|n)_(hidden_)?(layers?|blocks)|decoder_layers"): MAX_LAYERS,
    re.compile(r"(\w+_)?(hidden_size|intermediate_size|vocab_size|heads|experts)"): MAX_SIZE,
    re.compile(r"max_position_embeddings"): MAX_CONTEXT,
}
_one_at_a_time = threading.Lock()  # each child holds a copy of torch


def _refuse_absurd_sizes(config: Config, prefix: str = "") -> None:
    """Before the seconds that it takes to start transformers."""
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and key.isidentifier():
            _refuse_absurd_sizes(value, f"{prefix}{key}.")
        for pattern, high in _LIMITS.items():
            if type(value) in (int, float) and pattern.fullmatch(key):
                Fields(config, {}, {}, prefix).size(key, low=0, high=high)


@lru_cache(maxsize=32)
def _count(kind: str, config_json: str) -> LoadedModel:
    search_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    child = Child("perfcore.llm.configs.meta_device", _ENVIRONMENT | search_path)
    try:
        with _one_at_a_time, child:
            child.start(_TIME_LIMIT_S)
            counted: LoadedModel = child.call("count", config_json, silence_s=_TIME_LIMIT_S)
    except InputError as error:
        raise InputError(f"model_type {quoted(kind)} cannot be counted: {error}") from None
    except PerfcoreError as error:
        raise PerfcoreError(f"counting {quoted(kind)} failed: {error}") from None
    return counted


def count(name: str, kind: str, config: Config) -> LoadedModel:
    _refuse_absurd_sizes(config)
    if importlib.util.find_spec("transformers") is None:
        what = f"model_type {quoted(kind)} is not one of {', '.join(families())}"
        if config.get("per_layer_config"):
            what = "per_layer_config makes the layers differ"
        raise InputError(f"{what}; install the transformers package to count it")
    return replace(_count(kind, json.dumps(config)), name=name)
