"""From a config to a model: find the language model in it, read that, and say what was left out."""

import json
from dataclasses import replace
from typing import Any

from perfcore.errors import InputError, quoted
from perfcore.llm import model as counts
from perfcore.llm.configs import quantization, unknown
from perfcore.llm.configs.families import BUILT_AS, TIED_BY_TEXT, WRAPPERS, families
from perfcore.llm.configs.fields import MAX_CONTEXT, Fields
from perfcore.llm.configs.linears import linears_of
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.text import Config
from perfcore.llm.model_memory import cache_of

_MAX_PARAMETERS = 10**15
_MAX_NESTING = 20
_TIE = "tie_word_embeddings"
_TEXT_KEYS = ("text_config", "llm_config", "language_config")
_TOWERS = {"vision_config": "vision tower", "audio_config": "audio encoder"}
_DRAFT_LAYERS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
# The defaults that a nested config may leave out, but one that stands alone must state.
_GEMMA3N_SIZES = {
    "hidden_size": 2048,
    "num_hidden_layers": 35,
    "num_attention_heads": 8,
    "vocab_size": 262_400,
}
# Each of these can make transformers import a library, or download and run code.
_CODE_KEYS = ("auto_map", "custom_pipelines", *_QUANTIZATION_KEYS, "_implementation")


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
        return BUILT_AS.get(name.strip(), name.strip())
    if name is not None:
        raise InputError(f"model_type must be a family's name, such as llama, got {quoted(name)}")
    if "peft_type" in config:
        base = config.get("base_model_name_or_path")
        raise InputError(
            "this is an adapter, which holds no sizes; give its base model"
            + (f", {base[:200]!r}" if base and isinstance(base, str) else "")
        )
    if {"dim", "n_layers", "n_heads"} <= set(config):
        raise InputError(
            "this is a params.json, in Mistral's or Meta's own format; give the config.json of "
            "the model's transformers version"
        )
    raise InputError("model_type is missing; it names the family, such as llama")


def _left_out(config: Config, text: Config) -> list[str]:
    notices = [f"The {tower} is left out." for key, tower in _TOWERS.items() if key in config]
    if any(text.get(key) for key in _DRAFT_LAYERS):
        notices.append("The layers for multi-token prediction are left out, as in transformers.")
    return notices


def _with_quantization(loaded: LoadedModel, config: Any) -> LoadedModel:
    method = quantization.method_of(config)
    linears = [*linears_of(loaded.model, loaded.family)] if loaded.model else loaded.linears
    notice = f"The checkpoint is quantized as {quoted(method)}"
    try:
        packings = quantization.packings(config, linears)
        packed = {matrix: packing.matrix_bytes(matrix) for matrix, packing in packings.items()}
        loaded = replace(loaded, checkpoint=quantization.checkpoint_of(packings, linears))
        notice += ". Its parameters are counted before packing, without scales."
    except InputError as error:
        packed = None
        notice += f", and its size is unknown: {error}. The size in bf16 is an upper bound."
    return replace(
        loaded,
        quantization=method,
        packed_bytes=packed,
        exact=loaded.exact and packed is not None,
        notices=(*loaded.notices, notice),
    )


def _with_yarn(loaded: LoadedModel, text: Config) -> LoadedModel:
    """YaRN stretches the context of pretraining. Some configs' limit is already the product."""
    key = "rope_scaling" if text.get("rope_scaling") else "rope_parameters"
    rope = text.get(key)
    if isinstance(rope, dict):
        rope = rope.get("full_attention", rope)
    if not isinstance(rope, dict) or not loaded.max_context:
        return loaded
    factor = rope.get("factor")
    if rope.get("rope_type", rope.get("type")) not in ("yarn", "deepseek_yarn") or factor is None:
        return loaded
    if not isinstance(factor, int | float) or not 0 < factor <= MAX_CONTEXT:
        raise InputError(f"{key}.factor must be a positive number, got {quoted(factor)}")
    fields = Fields(text | rope, {}, {}, f"{key}.")
    original = fields.optional("original_max_position_embeddings", high=MAX_CONTEXT)
    stretched = min(int((original or loaded.max_context) * factor), MAX_CONTEXT)
    return replace(loaded, max_context=max(loaded.max_context, stretched))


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
        config_json=json.dumps(text | {"model_type": kind}),
        parameters=parameters,
        active_parameters=counts.active_parameters(model),
        cache=cache_of(model),
        model=model,
        max_context=max_context,
        exact=exact,
        notices=tuple(notices),
    )


def _read_nested(name: str, kind: str, config: Config, text: Config) -> LoadedModel:
    """The outer config decides whether the embeddings are tied, since it makes the logits.

    Those of `TIED_BY_TEXT` can tie them, but cannot untie them.
    """
    outer, inner = Fields(config, {}, {}), Fields(text, {}, {}, "text_config.")
    doubts = []
    defers = kind in TIED_BY_TEXT and not outer.flag(_TIE)
    if (_TIE in config or kind in WRAPPERS) and not defers:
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
    kind = str(text.get("model_type")).strip()
    return BUILT_AS.get(kind, kind) in families() and not text.get("per_layer_config")


def describe(given: Config, name: str, *, described_only: bool = False) -> LoadedModel:
    """`described_only` refuses a family that transformers would have to count."""
    config = _without_code(given)
    text_key = next((key for key in _TEXT_KEYS if config.get(key)), "text_config")
    kind, text = _model_type(config), config.get(text_key)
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
    elif isinstance(text, dict) and kind == "gemma3n":  # its vision tower needs timm to be built
        alone = text | {"model_type": "gemma3n_text", "architectures": None}
        loaded = unknown.count(name, kind, _GEMMA3N_SIZES | alone)
    elif isinstance(text, dict) and text_key != "text_config":  # only its own code builds the rest
        loaded = unknown.count(name, _model_type(text), text)
    else:
        loaded = unknown.count(name, kind, config)
    inner = given[text_key] if isinstance(text, dict) else given
    loaded = _with_yarn(replace(loaded, notices=(*loaded.notices, *_left_out(given, inner))), inner)
    quantized = (part.get(key) for key in _QUANTIZATION_KEYS for part in (given, inner))
    if found := next(filter(None, quantized), None):
        return _with_quantization(loaded, found)
    return loaded
