"""From a config to a model: find the language model in it, read that, and say what was left out."""

import json
from dataclasses import replace
from typing import Any

from perfcore.errors import InputError, quoted
from perfcore.llm import model as counts
from perfcore.llm.configs import unknown
from perfcore.llm.configs.families import WRAPPERS, families
from perfcore.llm.configs.fields import MAX_CONTEXT, Fields
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.text import Config
from perfcore.llm.model_memory import cache_of

_MAX_PARAMETERS = 10**15
_MAX_NESTING = 20
_TIE = "tie_word_embeddings"
_TOWERS = {"vision_config": "vision tower", "audio_config": "audio encoder"}
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
# Each of these can make transformers import a library, or download and run code.
_CODE_KEYS = ("auto_map", "custom_pipelines", "quantization_config", "_implementation")


def _without_code(value: Any, nesting: int = 0) -> Any:
    if nesting > _MAX_NESTING:
        raise InputError("not a config.json: it is nested too deeply")
    if isinstance(value, list):
        return [_without_code(item, nesting + 1) for item in value]
    if isinstance(value, dict):
        return {
            key: _without_code(item, nesting + 1)
            for key, item in value.items()
            if not any(word in key for word in _CODE_KEYS)
        }
    return value


def _model_type(config: Config) -> str:
    name = config.get("model_type")
    if isinstance(name, str) and name.strip():
        return name.strip()
    if name is not None:
        raise InputError(f"model_type must be a family's name, such as llama, got {quoted(name)}")
    if "peft_type" in config:
        raise InputError("model_type is missing: this is an adapter; give its base model's config")
    raise InputError("model_type is missing; it names the family, such as llama")


def _left_out(config: Config, text: Config) -> list[str]:
    notices = [f"The {tower} is left out." for key, tower in _TOWERS.items() if key in config]
    if any(text.get(key) for key in _DRAFT_LAYERS):
        notices.append("The layers for multi-token prediction are left out, as in transformers.")
    if quantization := config.get("quantization_config") or text.get("quantization_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        notices.append(
            f"The checkpoint is quantized{f' as {quoted(method)}' if method else ''}. "
            "These are its parameters before packing, without scales."
        )
    return notices


def _other_class(config: Config, expected: str) -> list[str]:
    named = config.get("architectures")
    if isinstance(named, list) and named and str(named[0]).lower() != expected.lower():
        return [f"architectures names {quoted(named[0])}, but this is the count of {expected}."]
    return []


def _read(name: str, text: Config, prefix: str, doubts: list[str]) -> LoadedModel:
    kind = _model_type(text)
    family = families()[kind]
    # A `_text` config is usually cut out of a multimodal one, and is as abridged as it was there.
    abridged = bool(prefix) or (kind.endswith("_text") and "architectures" not in text)
    fields = Fields(text, family.defaults, family.aliases, prefix, abridged=abridged)
    model = family.read(fields)
    if (parameters := counts.parameters(model)) > _MAX_PARAMETERS:
        raise InputError(
            f"{fields.largest_size()} and the other sizes make {parameters:.1e} parameters, "
            f"and the limit is {_MAX_PARAMETERS:.0e}"
        )
    max_context = fields.optional("max_position_embeddings", high=MAX_CONTEXT)
    notices = doubts + fields.doubts
    exact = not notices
    if fields.defaulted:
        notices.append(f"Left to {kind}'s defaults: {fields.defaults_used()}.")
    return LoadedModel(
        name=name,
        family=kind,
        config_json=json.dumps(text),
        parameters=parameters,
        active_parameters=counts.active_parameters(model),
        cache=cache_of(model),
        model=model,
        max_context=max_context,
        exact=exact,
        notices=tuple(notices),
    )


def _read_nested(name: str, kind: str, config: Config, text: Config) -> LoadedModel:
    """The outer config decides whether the embeddings are tied, since it makes the logits."""
    outer, inner = Fields(config, {}, {}), Fields(text, {}, {}, "text_config.")
    doubts = []
    if _TIE in config or kind in WRAPPERS:
        tied = outer.flag(_TIE) if _TIE in config else WRAPPERS[kind].tied_by_default
        if _TIE in text and inner.flag(_TIE) != tied:
            doubts.append(
                f"{_TIE} differs between the config and its text_config. The outer one holds, as "
                f"in transformers, so the embeddings count as {'tied' if tied else 'untied'}."
            )
        text = text | {_TIE: tied}
    if kind not in WRAPPERS:
        doubts.append(
            f"{quoted(kind)} is not a known family. Its text_config is counted as a model of its "
            "own, which misses anything that the outer model changes in it."
        )
    return _read(name, text, "text_config.", doubts)


def _is_described(text: Config) -> bool:
    return str(text.get("model_type")).strip() in families() and not text.get("per_layer_config")


def describe(given: Config, name: str, *, described_only: bool = False) -> LoadedModel:
    """`described_only` refuses a family that transformers would have to count."""
    config = _without_code(given)
    kind, text = _model_type(config), config.get("text_config")
    if kind in WRAPPERS:
        if not isinstance(text, dict) or not text:
            raise InputError(f"text_config is missing; {kind} keeps its language model there")
        text = text | {"model_type": WRAPPERS[kind].text_type}
    if _is_described(config):
        loaded = _read(name, config, "", _other_class(config, families()[kind].architecture))
    elif isinstance(text, dict) and _is_described(text):
        loaded = _read_nested(name, kind, config, text)
    elif described_only:
        raise InputError(f"the layers of {quoted(kind)} are not described here")
    else:
        loaded = unknown.count(name, kind, config)
    left_out = _left_out(given, given["text_config"] if isinstance(text, dict) else given)
    return replace(loaded, notices=(*loaded.notices, *left_out))
