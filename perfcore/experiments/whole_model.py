"""What the two checks of a whole model share: the model as a parameter, and its first layers."""

import json
from dataclasses import replace
from functools import lru_cache

from perfcore.errors import InputError, quoted
from perfcore.experiments.spec import DTYPE, Param
from perfcore.llm.configs import load
from perfcore.llm.configs.fields import MAX_LAYERS
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.model import Model
from perfcore.results.types import Params

_LONGEST_CONFIG = 2**16

MODEL = Param("model", "Model", "llama-3.2-1b", "A preset, or a config.json", _LONGEST_CONFIG)
LAYERS = Param("layers", "Layers", 0, "How many to run, or 0 for all", MAX_LAYERS, low=0)
HALF = replace(DTYPE, help="The 16-bit type", choices=("bf16", "fp16"), cpu_default=None)


def model_text(loaded: LoadedModel) -> str:
    """A model that is no preset, as the parameter's value. Nested, its config may be abridged."""
    if loaded.model is None:
        raise InputError(f"the layers of {quoted(loaded.family)} are not described here")
    return json.dumps({"model_type": "text", "text_config": json.loads(loaded.config_json)})


@lru_cache(maxsize=32)
def loaded_model(text: str) -> LoadedModel:
    if text.startswith("{"):
        return load.from_text(text, "model", described_only=True)
    return load.from_preset(text)


def depth(params: Params) -> int:
    """Of the whole model."""
    return len(running_model(params | {"layers": 0}).layers)


def running_model(params: Params) -> Model:
    model = loaded_model(params["model"]).model
    assert model is not None, "only described families are loaded"
    return replace(model, layers=model.layers[: params["layers"] or None])


def validate_model(params: Params) -> None:
    if params["layers"] > depth(params):
        raise InputError(f"layers is {params['layers']}, and the model has {depth(params)}")
