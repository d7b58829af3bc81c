"""A training step of the model that transformers builds from a config, with random weights."""

import json
import os
from typing import Any

import torch

from perfcore.errors import first_line
from perfcore.experiments.spec import Case
from perfcore.experiments.train_step import TRAIN_STEP, setup_of
from perfcore.experiments.whole_model import depth, loaded_model, running_model
from perfcore.llm.configs.text import special_float
from perfcore.llm.model import parameters
from perfcore.llm.training.setup import Setup
from perfcore.workloads.base import (
    TORCH_DTYPES,
    Call,
    Comparison,
    Tensors,
    UnsupportedError,
    Workload,
)
from perfcore.workloads.whole_model import refuse_what_cannot_fit

_DEPTH_FIELDS = ("num_hidden_layers", "n_layer")
_LAYER_LISTS = ("layer_types", "mlp_layer_types")
# Small enough that steps on one batch leave the weights random, and so the power draw typical.
_LEARNING_RATE = 1e-7


def _first_layers(config: dict[str, Any], layers: int) -> dict[str, Any]:
    cut = {name: config[name][:layers] for name in _LAYER_LISTS if config.get(name)}
    named = [name for name in _DEPTH_FIELDS if name in config] or _DEPTH_FIELDS[:1]
    return config | cut | dict.fromkeys(named, layers)


def build(config: dict[str, Any], setup: Setup) -> Any:
    """On the default device. Only classes that transformers ships are used."""
    os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")  # it would download kernels
    try:
        import transformers
    except ImportError as error:
        raise UnsupportedError(f"it needs the transformers package ({error})") from None
    try:
        model = transformers.AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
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
    return model


class TrainStep(Workload):
    """transformers is its own reference. Its loss must be finite, and its size the planned one."""

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        refuse_what_cannot_fit(TRAIN_STEP, case)
        self._setup, self._planned = setup_of(case.params), running_model(case.params)
        self._before_bytes = self._allocated_bytes()
        self._models: dict[torch.Tensor, Any] = {}  # by the tokens of their set of inputs

    def _allocated_bytes(self) -> int:
        return torch.cuda.memory_allocated() if self.device.type == "cuda" else 0

    def _config(self) -> dict[str, Any]:
        text, layers = loaded_model(self.params["model"]).config_json, len(self._planned.layers)
        config: dict[str, Any] = json.loads(text, object_hook=special_float)
        return _first_layers(config, layers) if layers < depth(self.params) else config

    def inputs(self) -> Tensors:
        """Tokens, then the weights."""
        with torch.device("meta"):  # so that a model that is not the planned one takes no memory
            count = sum(w.numel() for w in build(self._config(), self._setup).parameters())
        if count != parameters(self._planned):
            raise UnsupportedError(
                f"transformers builds {count:,} parameters from this config, and the prediction "
                f"is for {parameters(self._planned):,}"
            )
        with self.device:
            model = build(self._config(), self._setup)
            tokens = torch.randint(self._planned.vocabulary, (self._setup.batch, self._setup.seq))
        self._models[tokens] = model
        return tokens, *model.parameters()

    def bind(self, inputs: Tensors) -> Call:
        (tokens, *weights), setup = inputs, self._setup
        model = self._models[tokens]
        optimizer = torch.optim.AdamW(weights, lr=_LEARNING_RATE, fused=True)

        def step() -> torch.Tensor:
            for _ in range(setup.accumulation):
                with torch.autocast(self.device.type, self.dtype, setup.precision == "autocast"):
                    loss: torch.Tensor = model(
                        input_ids=tokens, labels=tokens, use_cache=False
                    ).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    def compare(self, inputs: Tensors, output: Any) -> list[Comparison]:
        return []

    def details(self) -> dict[str, Any]:
        """What stays allocated between steps: the weights and the optimizer's state."""
        return {"held_bytes": self._allocated_bytes() - self._before_bytes or None}
