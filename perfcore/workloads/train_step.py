"""A training step of the model that transformers builds from a config, with random weights."""

import json
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from perfcore.errors import first_line
from perfcore.experiments.spec import Case
from perfcore.experiments.train_step import TRAIN_STEP, planned
from perfcore.experiments.whole_model import depth, loaded_model
from perfcore.llm.configs.text import special_float
from perfcore.llm.model import parameters
from perfcore.llm.training.adapters import target_modules, trainable_parameters
from perfcore.llm.training.setup import Setup
from perfcore.workloads.base import (
    TORCH_DTYPES,
    Call,
    Comparison,
    Tensors,
    UnsupportedError,
    Workload,
)
from perfcore.workloads.fused_loss import fused_loss
from perfcore.workloads.whole_model import refuse_what_cannot_fit

_DEPTH_FIELDS = ("num_hidden_layers", "n_layer")
_HEADS, _CAP = ("lm_head", "embed_out"), "final_logit_softcapping"
_LAYER_LISTS = ("layer_types", "mlp_layer_types")
# Small enough that steps on one batch leave the weights random, and so the power draw typical.
_LEARNING_RATE = 1e-7


def _first_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    cut = {name: config[name][:layers] for name in _LAYER_LISTS if config.get(name)}
    named = [name for name in _DEPTH_FIELDS if name in config] or _DEPTH_FIELDS[:1]
    return config | cut | dict.fromkeys(named, layers)


def _package(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"it needs the {name} package ({error})") from None


def _in_nf4(compute_dtype: torch.dtype) -> Callable[[Any, str, Any], Any]:
    """Quantizes each linear layer as the model is built, so that the whole is never in 16 bits."""
    bnb = _package("bitsandbytes")

    def replaced(parent: Any, name: str, layer: Any) -> Any:
        is_transposed = type(layer).__name__ == "Conv1D"  # GPT-2's
        if name in _HEADS or not (is_transposed or isinstance(layer, torch.nn.Linear)):
            return None
        weight = (layer.weight.T if is_transposed else layer.weight).detach().contiguous()
        outputs, inputs = weight.normal_(std=0.02).shape
        new = bnb.nn.Linear4bit(inputs, outputs, False, compute_dtype, quant_type="nf4")
        new.weight = bnb.nn.Params4bit(weight, False, quant_type="nf4", module=new)
        new.bias = layer.bias if layer.bias is None else layer.bias.requires_grad_(False).zero_()
        new.to(weight.device)  # which quantizes it
        new._is_hf_initialized = new.weight._is_hf_initialized = True  # or bytes would be redrawn
        return new

    return replaced


def build(config: dict[str, Any], setup: Setup, targets: str = "all-linear") -> Any:
    """On the default device, with adapters on `targets`. It uses only transformers' classes."""
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # it would download kernels
    transformers, quantized = _package("transformers"), setup.base == "nf4"
    hook = quantized and _in_nf4(TORCH_DTYPES[setup.matmul_dtype])
    try:
        with register_module_module_registration_hook(hook) if hook else nullcontext():
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config),
                trust_remote_code=False,
                attn_implementation="sdpa" if setup.attention == "fused" else "eager",
                dtype=TORCH_DTYPES[setup.half_dtype if setup.precision == "half" else "fp32"],
            ).train()
    except (KeyError, ValueError) as error:
        version = transformers.__version__
        raise UnsupportedError(f"transformers {version} says {first_line(error)}") from None
    if setup.checkpointing:
        # Newer transformers renamed it, and warn of the old name.
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()
    if setup.lora_rank:
        peft, model.is_loaded_in_4bit = _package("peft"), quantized
        peft.get_peft_model(model, peft.LoraConfig(r=setup.lora_rank, target_modules=targets))
    return model  # peft has changed it in place


def optimizer_for(weights: list[torch.Tensor], setup: Setup) -> Any:
    if setup.optimizer == "adamw":
        return torch.optim.AdamW(weights, lr=_LEARNING_RATE, fused=True)
    return _package("bitsandbytes").optim.AdamW8bit(weights, lr=_LEARNING_RATE)


def loss_function(model: Any, setup: Setup) -> Callable[[torch.Tensor], torch.Tensor]:
    """From tokens to their loss. A fused loss stays outside the compiled code."""
    body = model.base_model if setup.fused_loss else model
    call = torch.compile(body, dynamic=False) if setup.compiled else body
    dtype, cap = TORCH_DTYPES[setup.matmul_dtype], getattr(model.config, _CAP, None)

    def loss(tokens: torch.Tensor) -> Any:
        with torch.autocast(tokens.device.type, dtype if setup.autocast else None, setup.autocast):
            if not setup.fused_loss:
                return call(input_ids=tokens, labels=tokens, use_cache=False).loss
            hidden = call(input_ids=tokens, use_cache=False).last_hidden_state.to(dtype)
            return fused_loss(hidden, model.get_output_embeddings().weight.to(dtype), tokens, cap)

    return loss


class TrainStep(Workload):
    """transformers is its own reference. Its loss must be finite, and its size the planned one."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        refuse_what_cannot_fit(TRAIN_STEP, case)
        self._planned, self._style, self._setup = planned(case)
        self._before_bytes = self._allocated_bytes()
        self._models: dict[torch.Tensor, Any] = {}  # by the tokens of their set of inputs

    def _allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated() if self.device.type == "cuda" else 0

    def _config(self) -> dict[str, Any]:
        text, layers = loaded_model(self.params["model"]).config_json, len(self._planned.layers)
        config: dict[str, Any] = json.loads(text, object_hook=special_float)
        return _first_layers(config, layers) if layers < depth(self.params) else config

    def _build(self, setup: Setup) -> Any:
        return build(self._config(), setup, target_modules(self._planned, self._style, setup))

    def _check_size(self) -> None:
        """On the meta device, so that a model that is not the planned one takes no memory."""
        setup = replace(self._setup, base="bf16")
        with torch.device("meta"):
            weights = list(self._build(setup).parameters())
        trained = trainable_parameters(self._planned, self._style, setup)
        whole = parameters(self._planned) + trained * bool(setup.lora_rank)
        for what, counted, count in (
            ("parameters", whole, sum(w.numel() for w in weights)),
            ("trainable parameters", trained, sum(w.numel() for w in weights if w.requires_grad)),
        ):
            if count != counted:
                raise UnsupportedError(
                    f"the installed libraries build {count:,} {what} from this config, and the "
                    f"prediction is for {counted:,}"
                )

    def inputs(self) -> Tensors:
        """Tokens, then the weights."""
        self._check_size()
        with self.device:
            model = self._build(self._setup)
            tokens = torch.randint(self._planned.vocabulary, (self._setup.batch, self._setup.seq))
        self._models[tokens] = model
        return tokens, *model.parameters()

    def bind(self, inputs: Tensors) -> Call:
        (tokens, *weights), setup = inputs, self._setup
        if setup.compiled:
            torch.compiler.reset()  # or after a few models, it would leave this one uncompiled
        loss_of = loss_function(self._models[tokens], setup)
        optimizer = optimizer_for([weight for weight in weights if weight.requires_grad], setup)

        def step() -> torch.Tensor:
            for _ in range(setup.accumulation):
                (loss := loss_of(tokens)).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def compare(self, inputs: Tensors, output: Any) -> list[Comparison]:
        return []

    def details(self) -> dict[str, Any]:
        """What stays allocated between steps: the weights and the optimizer's state."""
        return {"held_bytes": self._allocated_bytes() - self._before_bytes or None}
