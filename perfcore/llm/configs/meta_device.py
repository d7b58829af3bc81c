"""Build a model with transformers' code and no memory, and count it. Runs in a child process."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers import cache_utils
from transformers.models.auto import modeling_auto

from perfcore.errors import InputError, first_line, quoted
from perfcore.llm.blocks import Matrix
from perfcore.llm.configs.linears import HEAD, without_root
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.text import special_float
from perfcore.llm.model_memory import Cache, CachedLayer

_PROBE_TOKENS = 3
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
_EXPERT_NAME = re.compile(r"expert|moe|router", re.IGNORECASE)
_PER_TOKEN = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")
# Their caches cannot be probed, but are the outputs of their attention's projections.
_CACHED_AS_PROJECTED = ("gemma3n_text", "gemma4_text", "deepseek_v32", "glm_moe_dsa")
_ROUTER = re.compile(r"(^|[._])(router|gate)(\.|$)")


def _build(given: dict[str, Any]) -> Any:
    kind = given["model_type"]
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} does not know it either, "
            "and a model's own code is never run"
        )
    config = transformers.CONFIG_MAPPING[kind].from_dict(
        json.loads(json.dumps(given), object_hook=special_float)
    )
    names, auto = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, "AutoModelForCausalLM"
    multimodal = "text_config" in given or "vision_config" in given
    if multimodal and kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        names = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        auto = "AutoModelForImageTextToText"
    encoder = kind in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if kind not in names or config.is_encoder_decoder or (encoder and not given.get("is_decoder")):
        raise InputError("it is not a decoder-only language model")
    if config.architectures and config.architectures[0] != names[kind]:
        raise InputError(
            f"architectures names {quoted(config.architectures[0])}, not {names[kind]}"
        )
    if not multimodal:
        spelled = {config.attribute_map.get(key, key) for key in given}
        for key in (config.attribute_map.get(size, size) for size in _SIZES):
            if key in inspect.signature(type(config)).parameters and key not in spelled:
                raise InputError(f"{key} is missing")
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(
            config, trust_remote_code=False, attn_implementation="eager", dtype=torch.bfloat16
        )


def _language_model(model: Any) -> dict[str, torch.Tensor]:
    """The weights by name, tied ones once, without any vision or audio tower."""
    if model.config.get_text_config() is model.config:
        return dict(model.named_parameters())
    if (decoder := model.get_decoder()) in (model, model.base_model):
        raise InputError("its language model cannot be told from its other parts")
    kept = torch.nn.ModuleList([decoder, model.get_output_embeddings()])
    return dict(kept.named_parameters())


def _idle_parameters(weights: dict[str, torch.Tensor], config: Any) -> int | None:
    """Those of the experts that a token skips, where a layer stacks its experts in one tensor."""
    if not any(_EXPERT_NAME.search(name) for name in weights):
        return 0
    named = (weight for name, weight in weights.items() if re.search(r"\.experts\.\w+$", name))
    stacks = [weight for weight in named if weight.ndim > 1]
    per_token = next(filter(None, (getattr(config, key, None) for key in _PER_TOKEN)), None)
    if type(per_token) is not int or len({len(stack) for stack in stacks}) != 1:
        return None
    if not 0 < per_token <= len(stacks[0]):
        return None
    return sum(stack[0].numel() * (len(stack) - per_token) for stack in stacks)


def _probe_cache(model: Any, *, has_experts: bool) -> Cache | None:
    """Feed a few tokens and read the cache's shapes. None unless it is plain keys and values."""
    if has_experts and hasattr(model, "set_experts_implementation"):  # from transformers 5
        model.set_experts_implementation("batched_mm")  # the others need the router's values
    with torch.device("meta"), torch.no_grad():
        tokens = torch.zeros(1, _PROBE_TOKENS, dtype=torch.long)
        cache = model.eval()(input_ids=tokens, use_cache=True).past_key_values
    plain = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
    if type(cache) is not cache_utils.DynamicCache:
        return None
    layers = []
    for layer in list[Any](cache.layers):
        if type(layer) not in plain or layer.keys is None or layer.keys.shape[-2] != _PROBE_TOKENS:
            return None
        elements = (layer.keys.numel() + layer.values.numel()) // _PROBE_TOKENS
        layers.append(CachedLayer(elements, getattr(layer, "sliding_window", None)))
    return Cache(tuple(layers)) if layers else None


def _projected_cache(model: Any) -> Cache:
    """A layer that reuses another's keys has no projection. Sparse attention adds an index key."""
    layers = []
    for layer in model.get_decoder().layers:
        attention = layer.self_attn
        if latent := getattr(attention, "kv_a_proj_with_mqa", None):
            indexer = getattr(attention, "indexer", None)
            index_key = indexer.wk.out_features if indexer else 0
            layers.append(CachedLayer(latent.out_features + index_key, None))
        elif not attention.is_kv_shared_layer:
            layers.append(CachedLayer(2 * attention.k_proj.out_features, attention.sliding_window))
    return Cache(tuple(layers))


def _linears(model: Any, weights: dict[str, torch.Tensor]) -> Iterator[Matrix]:
    """The language model's linear layers and stacks of experts, without routers or a tied head."""
    counted = {id(weight) for weight in weights.values()}
    for name, weight in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if id(weight) not in counted or _ROUTER.search(path):
            continue
        module = model.get_submodule(path)
        if weight.ndim == 3 and path.endswith("experts"):
            copies, outputs, inputs = weight.shape
            yield Matrix(f"{without_root(path)}.0.{leaf}", inputs, outputs, stored=copies)
        elif weight.ndim == 2 and isinstance(module, torch.nn.Linear):
            outputs, inputs = weight.shape
            is_head = module is model.get_output_embeddings()
            yield Matrix(HEAD if is_head else without_root(path), inputs, outputs)


def _count(given: dict[str, Any]) -> LoadedModel:
    model = _build(given)
    config, weights = model.config.get_text_config(), _language_model(model)
    parameters = sum(weight.numel() for weight in weights.values())
    notices = [
        f"{quoted(given['model_type'])} is not a known family. Its parameters are those of the "
        f"model that transformers {transformers.__version__} builds, and its FLOPs are unknown."
    ]
    if (idle := _idle_parameters(weights, config)) is None:
        notices.append("It routes tokens in an unknown way, so its active parameters are unknown.")
    elif idle:
        notices.append("Its active parameters are inferred from the names of its weights.")
    try:
        projected = config.model_type in _CACHED_AS_PROJECTED
        cache = (
            _projected_cache(model) if projected else _probe_cache(model, has_experts=bool(idle))
        )
        why = "is not only keys and values"
    except Exception as error:  # code that branches on a tensor's values cannot run without them
        cache, why = None, f"could not be probed ({first_line(error, 100)})"
    if cache is None:
        notices.append(f"Its cache {why}, so that size is unknown.")
    else:
        notices.append("Its cache is sized as transformers keeps it; a server may keep less.")
    max_context = getattr(config, "max_position_embeddings", None)
    return LoadedModel(
        name=given["model_type"],
        family=config.model_type,
        config_json=json.dumps(given.get("text_config") or given),
        parameters=parameters,
        active_parameters=None if idle is None else parameters - idle,
        cache=cache,
        model=None,
        max_context=max_context if type(max_context) is int and max_context > 0 else None,
        exact=False,
        notices=tuple(notices),
        linears=tuple(_linears(model, weights)),
    )


def count(report: object, config_json: str) -> LoadedModel:
    try:
        return _count(json.loads(config_json))
    except InputError:
        raise
    except Exception as error:  # transformers refuses a bad field with many kinds of exception
        said = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(f"transformers says: {said}") from None
