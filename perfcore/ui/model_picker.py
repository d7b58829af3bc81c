"""The sidebar's choice of model, which carries over between the pages that have it.

Names, notices and errors can quote what a viewer typed, so none is rendered as Markdown.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.experiments.spec import Param, with_labels
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs import load, text
from perfcore.llm.configs.fields import MAX_LAYERS, MAX_SIZE
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.ui.frame import uploads
from perfcore.ui.frame.controls import OWN_CHOICE, Controls
from perfcore.ui.frame.messages import as_text

DEFAULT_PRESET = "llama-3.1-8b"

_WAYS = {
    "upload": "Upload a config.json…",
    "paste": "Paste a config.json…",
    "hub": "Name a model on the Hub…",
    "sliders": "Set the sizes…",
}
_SIZES = {
    "layers": (Param("model_layers", "Layers", 16, "Decoder layers", MAX_LAYERS), (1, 128)),
    "width": (Param("model_width", "Width", 2048, "Hidden size", MAX_SIZE), (256, 16384)),
    "heads": (Param("model_heads", "Heads", 16, "Query heads", MAX_SIZE), (1, 128)),
    "kv_heads": (Param("model_kv_heads", "KV heads", 8, "Key and value heads", MAX_SIZE), (1, 128)),
    "mlp_width": (Param("model_mlp", "MLP width", 8192, "Of a gated MLP", MAX_SIZE), (512, 65536)),
    "vocabulary": (Param("model_vocab", "Vocabulary", 32768, "Tokens", MAX_SIZE), (1024, 262144)),
}
_TIED = Param("model_tied", "Tied embeddings", False, "The embedding table also makes the logits")
_LONGEST_NAME = 80

Outcome = LoadedModel | str | None  # a model, why there is none, or nothing given yet


def _outcome(way: str) -> Outcome:
    """A widget's state ends with its page, so what it gave is kept beside it: first as a function
    that reads it, which survives a rerun that interrupts the reading, and then as the outcome."""
    state, key = st.session_state, f"picker.{way}.given"
    if callable(read := state.get(key)):
        try:
            with st.spinner("Reading the config. An unknown family takes about ten seconds."):
                state[key] = read()
        except PerfcoreError as error:
            state[key] = str(error)
    kept: Outcome = state.get(key)
    return kept


def _upload_box() -> None:
    state = st.session_state

    def take(files: list[uploads.File]) -> None:
        ((name, data),) = files
        state["picker.upload.name"] = name = name[:_LONGEST_NAME]
        state["picker.upload.given"] = partial(load.from_text, data, name)

    def remove() -> None:
        state["picker.upload.name"] = state["picker.upload.given"] = None

    uploads.box("picker", "config.json", take, limit_bytes=text.MAX_BYTES)
    if name := state.get("picker.upload.name"):
        uploads.held("picker", {name: remove})


def _form(
    way: str, field: Callable[..., str | None], action: str, read: Callable[[str], LoadedModel]
) -> None:
    state, key = st.session_state, f"picker.{way}"
    state.setdefault(key, state.get(f"{key}.sent", ""))
    with st.sidebar.form(f"{key}.form", border=False):
        typed = field(key=key) or ""
        if st.form_submit_button(action, key=f"{key}.send"):
            state[f"{key}.sent"], state[f"{key}.given"] = typed, partial(read, typed)


@st.cache_resource(ttl="1h", max_entries=32, show_spinner=False)
def _public_model(name: str) -> LoadedModel:
    return replace(load.from_hub(name, anonymous=True), name=name[:_LONGEST_NAME])


def _given(way: str) -> Outcome:
    if way == "upload":
        _upload_box()
    elif way == "paste":
        area = partial(st.text_area, "config.json")
        _form(way, area, "Read", lambda typed: load.from_text(typed, "pasted config"))
    else:
        meaning = "Only a public model's config files are fetched, and none of its code is run."
        line = partial(st.text_input, "Hub name", placeholder="owner/name", help=meaning)
        _form(way, line, "Fetch", lambda typed: _public_model(typed.strip()))
    return _outcome(way)


def _sized(controls: Controls) -> Outcome:
    sizes = {
        name: controls.number(param, doublings(*span)) for name, (param, span) in _SIZES.items()
    }
    try:
        return load.from_sizes(**sizes, tied=controls.flag(_TIED))
    except PerfcoreError as error:  # which names the fields of a config.json
        params = [replace(_SIZES[size][0], name=field) for size, field in load.FIELDS.items()]
        return with_labels(error, params)


def pick_model(
    controls: Controls, default: str = DEFAULT_PRESET, own_label: str = ""
) -> LoadedModel | None:
    """Draw the picker. The page ends here, with the reason, while there is no model to show.

    `own_label` names `OWN_CHOICE`, a first choice that is the page's own, which gives None.
    """
    labels = ({OWN_CHOICE: own_label} if own_label else {}) | _WAYS
    meaning = "A preset, or any other model. The choice carries over to the other pages."
    choices = (*labels, *load.presets())
    controls.carry("model")
    if not own_label:
        controls.unset("model", OWN_CHOICE)
    way = controls.choice(Param("model", "Model", default, meaning, choices=choices), labels)
    if way == OWN_CHOICE:
        return None
    if way not in _WAYS:
        return load.from_preset(way)
    outcome = _sized(controls) if way == "sliders" else _given(way)
    if outcome is None:
        st.info("Give the model in the sidebar. A link carries only presets and sizes.")
        controls.stop()
    if isinstance(outcome, str):
        st.error(f"{as_text(outcome.removesuffix('.'))}. Change it in the sidebar.")
        controls.stop()
    return outcome
