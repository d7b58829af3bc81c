"""The bytes in which a quantized checkpoint stores its linear layers, from quantization_config."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from perfcore.costmodel.counts.matmul import ceil_div
from perfcore.errors import InputError, quoted
from perfcore.llm.blocks import Matrix
from perfcore.llm.configs.fields import Fields
from perfcore.llm.configs.linears import HEAD, Modules
from perfcore.llm.configs.text import Config
from perfcore.llm.inference.precision import Checkpoint, role_of

_SKIP_LISTS = (
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "ignored_layers",
    "ignore",
    "exclude_modules",
)
_WHOLE = 2**40  # a block side that spans any matrix


@dataclass(frozen=True)
class Packing:
    bits: int
    scale_bits: float  # per block, a zero point included
    block_inputs: int = _WHOLE
    block_outputs: int = 1
    index_bits: int = 0  # per input, to say which group it is in
    floating: bool = False  # fp8 or fp4, which some cards multiply as they are

    @property
    def format(self) -> str:
        """The nearest of those that inference prices."""
        kind = "fp" if self.floating else "int"
        return "bf16" if self.bits > 8 else f"{kind}{8 if self.bits > 4 else 4}"

    def matrix_bytes(self, matrix: Matrix) -> int:
        """One copy without its bias. Scales of a whole matrix, a few bytes, may be left out."""
        blocks = ceil_div(matrix.inputs, self.block_inputs)
        blocks *= ceil_div(matrix.outputs, self.block_outputs)
        bits = matrix.inputs * (matrix.outputs * self.bits + self.index_bits)
        return ceil_div(bits + round(blocks * self.scale_bits), 8)


# The first rule that selects a layer holds. Selecting by None takes every layer, and packing by
# None leaves it in 16 bits.
Rules = list[tuple[Modules | None, Packing | None]]

_INT8 = Packing(8, 32)
_PER_TENSOR = Packing(8, 32, block_outputs=_WHOLE, floating=True)
_PER_CHANNEL = Packing(8, 32, floating=True)
_MXFP4 = Packing(4, 8, 32, floating=True)
_NVFP4 = Packing(4, 8, 16, floating=True)
_MODELOPT = {
    "FP8": _PER_TENSOR,
    "FP8_PER_CHANNEL_PER_TOKEN": _PER_CHANNEL,
    "FP8_PB_WO": Packing(8, 32, 128, 128, floating=True),
    "INT8_SQ": _INT8,
    "MXFP8": Packing(8, 8, 32, floating=True),
    "MXFP4": _MXFP4,
    "NVFP4": _NVFP4,
    "NVFP4_AWQ": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "W4A16_AWQ": Packing(4, 32, 128),
    "W4A8_AWQ": Packing(4, 32, 128),
}


def _table(value: Any, key: str) -> Config:
    if not isinstance(value, dict):
        raise InputError(f"{key} must be a JSON object, got {quoted(value)}")
    return value


def _fields(config: Config, **defaults: int) -> Fields:
    return Fields(config, defaults, {"bits": "w_bit", "group_size": "q_group_size"})


def _group(config: Config, default: int = 128) -> int:
    """-1 is all the inputs of one output."""
    size = _fields(config).optional("group_size", low=-1) or default
    return _WHOLE if size < 0 else size


def _block(config: Config, key: str) -> tuple[int, int]:
    """Its inputs and outputs, which a config lists the other way round."""
    sides = config.get(key)
    if not isinstance(sides, list) or len(sides) != 2:
        raise InputError(f"{key} must be two sizes, got {quoted(sides)}")
    outputs, inputs = (_fields({key: side}).size(key) for side in sides)
    return inputs, outputs


def _integers(config: Config, *, zeros: bool = True, index_bits: int = 0) -> Packing:
    bits = _fields(config, bits=4).size("bits", high=16)
    return Packing(bits, 16 + bits * zeros, _group(config), index_bits=index_bits)


def _awq(config: Config) -> Rules:
    return [(None, _integers(config, zeros=config.get("zero_point") is not False))]


def _gptq(config: Config) -> Rules:
    """Zero points and group indices are stored even when symmetric and in order."""
    rules: Rules = []
    for pattern, changes in _table(config.get("dynamic") or {}, "dynamic").items():
        modules = Modules(["re:" + pattern.removeprefix("-:").removeprefix("+:")])
        if pattern.startswith("-:"):
            rules.append((modules, None))
        else:
            rules.append((modules, _integers(config | _table(changes, "dynamic"), index_bits=32)))
    only = config.get("modules_in_block_to_quantize")
    if isinstance(only, list):
        only = [name for step in only for name in (step if isinstance(step, list) else [step])]
    return [*rules, (Modules(only) if only else None, _integers(config, index_bits=32))]


def _fp8(config: Config) -> Rules:
    if config.get("weight_block_size") is None:
        return [(None, _PER_TENSOR)]
    return [(None, Packing(8, 32, *_block(config, "weight_block_size"), floating=True))]


def _bitsandbytes(config: Config) -> Rules:
    """Double quantization keeps each scale in a byte, with an fp32 scale for 256 of those."""
    if not (config.get("load_in_4bit") or config.get("_load_in_4bit")):
        return [(None, _INT8)]
    twice = _fields(config).flag("bnb_4bit_use_double_quant")
    return [(None, Packing(4, 8 + 32 / 256 if twice else 32, 64))]


def _scheme(weights: Config, layout: object) -> Packing:
    """One of compressed-tensors' groups. Only its packed layouts put two weights in a byte."""
    fields = _fields(weights, num_bits=8)
    bits = fields.size("num_bits", high=16)
    strategy = fields.choice("strategy", ("tensor", "channel", "group", "tensor_group", "block"))
    floating, group = weights.get("type") == "float", _group(weights, -1)
    scale_bits = 8 if floating and (bits == 4 or group == 32) else 16
    scale_bits += bits * (weights.get("symmetric") is False)
    if layout in ("dense", "fakequant"):
        bits = 16
    elif layout in ("int-quantized", "float-quantized", "naive-quantized"):
        bits = max(bits, 8)
    if strategy == "block":
        return Packing(bits, scale_bits, *_block(weights, "block_structure"), floating=floating)
    if strategy == "tensor":
        return Packing(bits, scale_bits, block_outputs=_WHOLE, floating=floating)
    reordered = weights.get("actorder") in ("group", "dynamic", True)
    group = _WHOLE if strategy == "channel" else group
    return Packing(bits, scale_bits, group, index_bits=32 * reordered, floating=floating)


def _compressed_tensors(config: Config) -> Rules:
    sparsity = _table(config.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise InputError(f"the sparse format {quoted(sparsity['format'])} is not known here")
    named: Rules = []
    general: Rules = []
    for group in _table(config.get("config_groups") or {}, "config_groups").values():
        weights, packing = _table(group, "each of config_groups").get("weights"), None
        if weights:
            layout = group.get("format") or config.get("format")
            packing = _scheme(_table(weights, "weights"), layout)
        targets = group.get("targets") or ["Linear"]
        named.append((Modules(targets), packing))
        if "Linear" in targets:
            general.append((None, packing))
    return named + general


def _algorithm(config: Config) -> Packing | None:
    """None where only the cache is quantized."""
    if (name := config.get("quant_algo")) is None:
        return None
    if (packing := _MODELOPT.get(str(name).upper())) is None:
        raise InputError(f"quant_algo {quoted(name)} is not known here")
    if packing.bits == 4:
        return replace(packing, block_inputs=_group(config, packing.block_inputs))
    return packing


def _modelopt(config: Config) -> Rules:
    if layers := config.get("quantized_layers"):
        names: dict[Packing | None, list[str]] = {}
        for name, layer in _table(layers, "quantized_layers").items():
            packing = _algorithm(_table(layer, "each of quantized_layers"))
            names.setdefault(packing, []).append(name)
        return [(Modules(listed), packing) for packing, listed in names.items()]
    if "quant_algo" not in config:
        raise InputError("quant_algo is missing")
    return [(None, _algorithm(config))]


_METHODS: dict[str, Callable[[Config], Rules]] = {
    "awq": _awq,
    "gptq": _gptq,
    "fp8": _fp8,
    "fbgemm_fp8": lambda config: [(None, _PER_CHANNEL)],
    "mxfp4": lambda config: [(Modules(["experts"]), _MXFP4)],
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}


def method_of(config: Any) -> str:
    """Older bitsandbytes configs and hf_quant_config.json do not name theirs."""
    if not isinstance(config, dict):
        return "unnamed"
    named = str(config.get("quant_method") or "").strip().lower()
    if named.startswith("modelopt") or (not named and {"quant_algo", "quantization"} & set(config)):
        return "modelopt"
    if not named and (config.get("load_in_4bit") or config.get("load_in_8bit")):
        return "bitsandbytes"
    return named.replace("compressed_", "compressed-") or "unnamed"


def packings(given: Any, linears: Iterable[Matrix]) -> dict[Matrix, Packing]:
    """Of each layer that is quantized. Raises where the format is not understood."""
    config, method = _table(given, "quantization_config"), method_of(given)
    if method not in _METHODS:
        raise InputError(f"the methods known here are {', '.join(_METHODS)}")
    config = config | _table(config.get("quantization") or {}, "quantization")
    rules: Rules = [(Modules(config[key]), None) for key in _SKIP_LISTS if config.get(key)]
    if method != "compressed-tensors" and config.get("lm_head") is not True:
        rules.append((Modules([HEAD]), None))
    rules += _METHODS[method](config)
    packed = {}
    for matrix in linears:
        selecting = (rule for names, rule in rules if names is None or matrix.name in names)
        if packing := next(selecting, None):
            packed[matrix] = packing
    return packed


def checkpoint_of(packed: Mapping[Matrix, Packing], linears: Iterable[Matrix]) -> Checkpoint | None:
    """Each role takes the format of most of its weights, and their mean size."""
    formats: dict[str, Counter[str]] = {}
    bits: Counter[str] = Counter()
    for matrix in linears:
        # Nemotron-H keeps its plain MLPs under `mixer`.
        role = role_of(re.sub(r"mixer\.(?=up_proj|down_proj)", "mlp.", matrix.name))
        packing, weights = packed.get(matrix, Packing(16, 0)), matrix.inputs * matrix.outputs
        formats.setdefault(role, Counter())[packing.format] += weights * matrix.stored
        bits[role] += 8 * packing.matrix_bytes(matrix) * matrix.stored
    quantized = sum(formats.values(), Counter[str]())
    del quantized["bf16"]
    roles = tuple((r, n.most_common(1)[0][0], bits[r] / n.total()) for r, n in formats.items())
    return Checkpoint(quantized.most_common(1)[0][0], roles) if quantized else None
