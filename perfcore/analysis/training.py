"""A training plan as the page, the command and the API state it: settings, figures and caveats."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from perfcore.analysis import checks
from perfcore.costmodel.card import Card
from perfcore.costmodel.timing.collectives import Link, usual_link
from perfcore.errors import InputError, quoted
from perfcore.experiments.fractional import Fractional
from perfcore.experiments.spec import Param
from perfcore.experiments.train_step import SETTINGS, TRAIN_STEP, missing_packages
from perfcore.findings import listed
from perfcore.llm.blocks import Experts
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.llm.configs.style import is_checked, style_of
from perfcore.llm.training.adapters import target_modules
from perfcore.llm.training.budget import BILLION, Run
from perfcore.llm.training.forecast import Forecast, half_dtype, peak_flops_per_s
from perfcore.llm.training.setup import PRECISIONS, SHARDINGS, Packed, Setup
from perfcore.results.types import Params

UNCHECKED = "Not yet checked on a GPU"
NODE_GPUS = 8  # in a usual server
# The formats that transformers and peft can put adapters on as they are stored.
_TRAINABLE_FORMATS = ("bitsandbytes", "gptq", "awq", "fp8", "compressed-tensors")
_GPUS = Param("gpus", "GPUs", 1, "Each takes a batch of its own", 2**20)
_SHARDING = Param(
    "sharding",
    "Sharding",
    "weights",
    "None is plain data parallelism. ZeRO-1 divides the optimizer's state among the GPUs, ZeRO-2 "
    "the gradients too, and FSDP the weights too.",
    choices=SHARDINGS,
)
_STORED = replace(TRAIN_STEP.param("base"), choices=("bf16", "nf4", "stored"))
STEP_PARAMS = {name: TRAIN_STEP.param(name) for name in SETTINGS}
STEP_PARAMS |= {param.name: param for param in (_STORED, _GPUS, _SHARDING)}
RUN_PARAMS = {
    param.name: param
    for param in (
        Fractional("parameters", "Parameters, billions", 7.0, "", 10**6, 0),
        Fractional("tokens", "Tokens, billions", 1000.0, "", 10**7, 0),
        Fractional("price", "$ a GPU-hour", 2.0, "", 10**4, 0),
        replace(_GPUS, default=64),
        Param("mfu", "MFU, %", 40, "An assumption. The step view predicts its upper limit.", 100),
        Fractional("peak", "Peak, TFLOP/s", 0.0, "", 10**6),
        Fractional("memory", "Card, GB", 0.0, "", 10**5),
        Param("state", "Bytes a parameter", PRECISIONS["autocast"].state_bytes, "", 64),
    )
}


def stored_as(loaded: LoadedModel) -> Packed | None:
    if not (packed := loaded.packed_bytes):
        return None
    routed = {".experts." in matrix.name for matrix in packed}
    return Packed(
        sum(matrix.inputs * matrix.outputs * matrix.stored for matrix in packed),
        sum(size_bytes * matrix.stored for matrix, size_bytes in packed.items()),
        linears=False in routed,
        experts=True in routed,
    )


def step_params(loaded: LoadedModel) -> dict[str, Param]:
    """With this model's defaults. Adapters go on a quantized checkpoint as it is, if they can."""
    seq, base = STEP_PARAMS["seq"], TRAIN_STEP.param("base")
    if loaded.packed_bytes:
        usual = "stored" if loaded.quantization in _TRAINABLE_FORMATS else "bf16"
        base = replace(_STORED, follows=lambda known: usual if known["lora_rank"] else "bf16")
    seq = replace(seq, default=min(seq.default, loaded.max_context or seq.high))
    return STEP_PARAMS | {"seq": seq, "base": base}


def forecast_of(loaded: LoadedModel, settings: Params, card: Card, link: Link | None) -> Forecast:
    """`settings` are fields of a `Setup`."""
    if loaded.model is None:
        raise InputError(
            f"the layers of {quoted(loaded.family)} are not described here, so only view=run can "
            "plan it"
        )
    setup = Setup(**settings, half_dtype=half_dtype(card), stored_as=stored_as(loaded))
    if setup.matmul_dtype not in card.flops_per_s:
        raise InputError(f"no {setup.matmul_dtype} rate is known for {card.device.name}")
    return Forecast(loaded.model, style_of(loaded), setup, card, link or usual_link(card.sheet))


def run_params(card: Card) -> dict[str, Param]:
    """With this card's peak and memory as defaults."""
    own = {
        "peak": round(peak_flops_per_s(card, half_dtype(card)) / 1e12, 1),
        "memory": round(card.device.memory_bytes / 1e9, 1),
    }
    return RUN_PARAMS | {name: replace(RUN_PARAMS[name], default=own[name]) for name in own}


def run_of(loaded: LoadedModel | None, values: Mapping[str, Any]) -> Run:
    stored = loaded.parameters if loaded else values["parameters"] * BILLION
    active = (loaded and loaded.active_parameters) or stored
    work = active, values["tokens"] * BILLION, values["gpus"], values["peak"] * 1e12
    room = stored, values["memory"] * 1e9, values["state"]
    return Run(*work, values["mfu"] / 100, values["price"], *room)


def record(forecast: Forecast) -> dict[str, Any]:
    """The figures of a command's row."""
    step, setup, memory = forecast.step, forecast.setup, forecast.memory
    adapted = setup.lora_rank and target_modules(forecast.model, forecast.style, setup)
    return {
        "predicted_s": step.time_s,
        "predicted_low_s": step.range_s[0],
        "predicted_high_s": step.range_s[1],
        "predicted_kernel_time_s": step.kernels_s,
        "predicted_memory_bytes": memory.total_bytes,
        "trainable_parameters": forecast.trainable_parameters,
        "fits": forecast.fits,
        "usable_bytes": forecast.capacity_bytes,
        "excess_bytes": max(memory.total_bytes - forecast.capacity_bytes, 0),
        "largest_batch": forecast.largest_batch,
        "tokens_per_s": forecast.tokens_per_s,
        "mfu_share": forecast.mfu,
        "target_modules": adapted or None,
        **{f"{part}_bytes": size_bytes for part, size_bytes in memory._asdict().items()},
    }


def check_settings(loaded: LoadedModel, setup: Setup) -> Params:
    """Those of the experiment that runs one GPU's step. Raises where there is none to run."""
    if loaded.stand_in:
        raise InputError("a model whose layers have a stand-in is predicted only")
    if setup.base == "stored":
        raise InputError("base=stored is predicted only; to measure, choose base=bf16 or nf4")
    if missing := missing_packages(setup):
        raise InputError(missing)
    return {name: getattr(setup, name) for name in SETTINGS} | {"dtype": setup.half_dtype}


def measured(check: checks.Check) -> dict[str, Any]:
    """A whole model's figures, or what fewer layers say of them."""
    time, memory, is_whole = check.time_s, check.memory_bytes, check.whole is None
    return {
        "time_s": time.measured if is_whole else None,
        "peak_memory_bytes": memory.measured if is_whole else None,
        "layers_run": check.record()["layers_run"] if time.measured else None,
        "extrapolated_s": time.extrapolated,
        "extrapolated_peak_bytes": memory.extrapolated,
        "status": check.row.status,
        "reason": check.row.reason,
    }


def unchecked(setup: Setup) -> list[str]:
    """The settings that no step on a GPU has been compared with."""
    named = {
        "a base in the checkpoint's own format": setup.base == "stored",
        "a master copy": setup.precision == "master",
    }
    return [name for name, is_on in named.items() if is_on]


def _of_checkpoint(loaded: LoadedModel, setup: Setup) -> str:
    """It names only a method that is known, since a config may call its own anything."""
    if loaded.quantization is None:
        return ""
    own = f"quantized as {loaded.quantization}" if loaded.packed_bytes else "quantized"
    if setup.base == "stored":
        refused = loaded.quantization not in _TRAINABLE_FORMATS
        return (
            f"The frozen weights stay {own}, and are taken to be widened for each GEMM, as nf4 is."
            + " transformers cannot train on this format." * refused
        )
    taken = "quantized again to nf4" if setup.base == "nf4" else "dequantized before training"
    return f"The checkpoint is {own}. With a base of {setup.base}, its weights are {taken}."


def _of_adapters(loaded: LoadedModel, forecast: Forecast) -> list[str]:
    setup, notes = forecast.setup, []
    if not setup.lora_rank:
        return []
    if setup.base == "bf16" and setup.running.weight_bytes == 4:
        notes.append("At this precision the frozen weights are in fp32.")
    if setup.base == "nf4" and setup.precision == "half":
        notes.append(
            "With nf4, the rest stays in 16 bits. Most QLoRA recipes widen it to fp32, with peft's "
            "prepare_model_for_kbit_training, which is slower and larger: for those, choose "
            "autocast precision."
        )
    if setup.base == "nf4" and loaded.family == "falcon":
        notes.append("transformers 5.27 does not quantize Falcon's layers as it loads them.")
    if setup.lora_targets == "qv" and forecast.style.fused_qkv:
        notes.append("Q, K and V are one layer in this family, so one adapter covers all three.")
    if any("left out." in notice for notice in loaded.notices):
        notes.append("Only the language model gets adapters.")
    if any(isinstance(layer.mlp, Experts) for layer in forecast.model.layers):
        if setup.lora_targets == "all" and loaded.stand_in:
            notes.append(
                "The routed experts are taken to get no adapters, though peft may add some."
            )
        elif setup.lora_targets == "all":
            notes.append(
                "peft adapts the routed experts too, through a copy of their weights in each pass."
                if forecast.style.adapts_experts
                else "peft's all-linear leaves this family's routed experts without adapters."
            )
        if setup.base == "nf4":
            notes.append("bitsandbytes leaves transformers' routed experts unquantized.")
    return notes


def _caveats(loaded: LoadedModel, forecast: Forecast) -> list[str]:
    model, setup = forecast.model, forecast.setup
    notes = [_of_checkpoint(loaded, setup), *_of_adapters(loaded, forecast)]
    if setup.matmul_dtype == "fp16":
        notes.append("This card lacks bf16, so fp16 stands in; its loss scaling is not counted.")
    if setup.compiled and (0, 0) < setup.capability < (8, 0):
        notes.append("Triton needs compute capability 8.0, so torch.compile may fail on this card.")
    if not is_checked(loaded):
        notes.append(
            "Activations and time are approximate for this model: they follow the general "
            "pattern of its blocks rather than every operator in its code."
        )
    if model.recurrences:
        notes.append(
            "Recurrent layers are taken to run on fused kernels; plain PyTorch needs more."
        )
    has_experts = any(isinstance(layer.mlp, Experts) for layer in model.layers)
    if has_experts and setup.running.weight_bytes > setup.running.matmul_bytes:
        notes.append("Autocast passes over transformers' grouped experts, so they run in fp32.")
    has_sinks = any(getattr(block, "sinks", False) for block in model.attentions)
    if setup.attention == "fused" and (forecast.style.caps_scores or has_sinks):
        notes.append(
            "transformers cannot run this family on SDPA. Without FlashAttention installed, "
            "choose eager attention."
        )
    if setup.gpus > NODE_GPUS:
        notes.append("Between servers the network is the link, so set the link's rate to its own.")
    return notes


def caveats(*plans: tuple[LoadedModel, Forecast]) -> list[str]:
    """What to know before relying on their figures, each said once."""
    notes = [note for plan in plans for note in _caveats(*plan)]
    if names := dict.fromkeys(name for _, each in plans for name in unchecked(each.setup)):
        notes.append(f"{UNCHECKED}: {listed([*names])}.")
    return [note for note in dict.fromkeys(notes) if note]
