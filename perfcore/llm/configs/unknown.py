"""A family with no reader here, counted by transformers in a process that lives for one count."""

import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
import threading
from dataclasses import replace
from functools import lru_cache

from perfcore.errors import InputError, PerfcoreError, quoted
from perfcore.llm.configs.families import families
from perfcore.llm.configs.fields import MAX_CONTEXT, MAX_LAYERS, MAX_SIZE, Fields
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.text import Config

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
    command = [sys.executable, "-P", "-m", "perfcore.llm.configs.meta_device"]
    environment = os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with _one_at_a_time:
            child = subprocess.run(
                command,
                input=config_json.encode(),
                capture_output=True,
                env=environment,
                timeout=_TIME_LIMIT_S,
                check=True,
            )
    except subprocess.TimeoutExpired:
        raise PerfcoreError(f"counting {quoted(kind)} took over {_TIME_LIMIT_S:g} s") from None
    except subprocess.CalledProcessError as error:
        said = error.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = said or f"the process ended with status {error.returncode}"
        raise PerfcoreError(f"counting {quoted(kind)} failed: {cause}") from None
    counted: LoadedModel | str = pickle.loads(child.stdout)
    if isinstance(counted, str):
        raise InputError(f"model_type {quoted(kind)} cannot be counted: {counted}")
    return counted


def count(name: str, kind: str, config: Config) -> LoadedModel:
    _refuse_absurd_sizes(config)
    if importlib.util.find_spec("transformers") is None:
        what = f"model_type {quoted(kind)} is not one of {', '.join(families())}"
        if config.get("per_layer_config"):
            what = "per_layer_config makes the layers differ"
        raise InputError(f"{what}; install the transformers package to count it")
    return replace(_count(kind, json.dumps(config)), name=name)
