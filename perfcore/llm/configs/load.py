"""The ways to choose a model. Only `from_path` reads a user's files, so no page may call it."""

import difflib
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from perfcore.errors import InputError, quoted
from perfcore.llm.configs import hub, text
from perfcore.llm.configs.describe import describe
from perfcore.llm.configs.loaded import LoadedModel

FIELDS = {  # what a Llama config calls each size
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "mlp_width": "intermediate_size",
    "vocabulary": "vocab_size",
}
# The last two are opened only so that the refusal can say what to give instead.
_CONFIG_FILES = ("config.json", "adapter_config.json", "params.json")
_QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


@cache
def presets() -> Mapping[str, text.Config]:
    return tomllib.loads(Path(__file__).with_name("presets.toml").read_text("utf-8"))


def preset_hint(name: str) -> str:
    """What to try instead of a name that is no preset. Near misses are offered, never taken."""
    close = difflib.get_close_matches(name.lower()[:100], presets())
    return f"did you mean {' or '.join(close)}?" if close else f"choose {', '.join(presets())}"


def from_preset(name: str) -> LoadedModel:
    key = name.strip().lower()
    if key not in presets():
        raise InputError(f"unknown preset {quoted(name)}; {preset_hint(key)}")
    # TOML has no null.
    return describe({k: None if v == "null" else v for k, v in presets()[key].items()}, key)


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def from_text(
    data: bytes | str, name: str = "config.json", *, described_only: bool = False
) -> LoadedModel:
    """An uploaded or pasted config.json."""
    with _naming(name):
        return describe(text.parse(data), name, described_only=described_only)


def _with_side_file(config: text.Config, read: Callable[[str], text.Config | None]) -> text.Config:
    """Some tools describe their quantization in a file of its own, which `read` may find."""
    if not config.get("quantization_config"):
        for file, method in _QUANTIZATION_FILES.items():
            if (found := read(file)) and "model_type" not in found:  # which a model's config has
                return config | {"quantization_config": {"quant_method": method} | found}
    return config


def from_hub(name: str, *, anonymous: bool = False) -> LoadedModel:
    """`owner/name`, `owner/name@revision` or the link to a model's page."""

    def read(file: str) -> text.Config | None:
        with suppress(hub.MissingFileError):
            return text.parse(hub.fetch_config(name, file, anonymous=anonymous))
        return None

    config = _with_side_file(text.parse(hub.fetch_config(name, anonymous=anonymous)), read)
    with _naming(name.strip()):
        return describe(config, name.strip())


def _parse_file(path: Path, name: str) -> text.Config:
    try:
        with path.open("rb") as file:
            data = file.read(text.MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    with _naming(name):
        return text.parse(data)


def from_path(path: Path) -> LoadedModel:
    """A config.json, or a folder that holds one, with any file beside it on its quantization."""
    name = str(path)
    try:
        if path.is_dir():
            files = [path / file for file in _CONFIG_FILES]
            path = next(filter(Path.exists, files), files[0])
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None

    def read(file: str) -> text.Config | None:
        beside = path.with_name(file)
        wanted = path.name == "config.json" and beside.is_file()
        return _parse_file(beside, str(beside)) if wanted else None

    config = _with_side_file(_parse_file(path, name), read)
    with _naming(name):
        return describe(config, name)


def from_sizes(
    *, head_dim: int | None = None, tied: bool = False, max_context: int = 131_072, **sizes: int
) -> LoadedModel:
    """A dense Llama-style model with each of `FIELDS`. The head size defaults to width / heads."""
    config = {
        "model_type": "llama",
        **{field: sizes[name] for name, field in FIELDS.items()},
        "head_dim": head_dim,
        "tie_word_embeddings": tied,
        "max_position_embeddings": max_context,
    }
    return describe(config, "custom")
