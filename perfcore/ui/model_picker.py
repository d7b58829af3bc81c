"""The sidebar's choice of model, which carries over between the pages that have it.

Names, notices and errors can quote what a viewer typed, so none is rendered as Markdown.
"""

from collections.abc import Callable
from dataclasses import replace

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.experiments.spec import Param, with_labels
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs import hub, load, text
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


def _attempt(read: Callable[[], LoadedModel]) -> Outcome:
    try:
        with st.spinner("Reading the config. An unknown family takes about ten seconds."):
            return read()
    except PerfcoreError as error:
        return str(error)


def _remembered(way: str, reader: Callable[[], LoadedModel] | None) -> Outcome:
    """A widget's state ends with its page, so the request and its outcome are kept beside it."""
    request, outcome = f"picker.{way}.request", f"picker.{way}.outcome"
    if reader:
        st.session_state[request] = reader
    if request in st.session_state:  # still there if a rerun interrupted the reading
        st.session_state[outcome] = _attempt(st.session_state[request])
        del st.session_state[request]
    kept: Outcome = st.session_state.get(outcome)
    return kept


def _uploaded() -> Outcome:
    state = st.session_state

    def take(files: list[uploads.File]) -> None:
        ((name, data),) = files
        state["picker.upload.name"] = name = name[:_LONGEST_NAME]
        state["picker.upload.request"] = lambda: load.from_text(data, name)

    def remove() -> None:
        for part in ("name", "request", "outcome"):
            state.pop(f"picker.upload.{part}", None)

    uploads.box("picker", "config.json", take, limit_bytes=text.MAX_BYTES)
    if name := state.get("picker.upload.name"):
        uploads.held("picker", {name: remove})
    return _remembered("upload", None)


def _submitted(way: str, field: Callable[[str], str | None], action: str) -> str | None:
    """What a form's one field holds, on the run in which the viewer sends it."""
    key = f"picker.{way}"
    st.session_state.setdefault(key, st.session_state.get(f"{key}.sent", ""))
    with st.sidebar.form(f"{key}.form", border=False):
        typed = field(key) or ""
        if not st.form_submit_button(action, key=f"{key}.send"):
            return None
    st.session_state[f"{key}.sent"] = typed
    return typed


def _pasted() -> Outcome:
    typed = _submitted("paste", lambda key: st.text_area("config.json", key=key), "Read")
    return _remembered(
        "paste", None if typed is None else lambda: load.from_text(typed, "pasted config")
    )


@st.cache_resource(ttl="1h", max_entries=32, show_spinner=False)
def _public_model(name: str) -> LoadedModel:
    return load.from_text(hub.fetch_config(name, anonymous=True), name[:_LONGEST_NAME])


def _fetched() -> Outcome:
    def field(key: str) -> str | None:
        meaning = "Only a public model's config.json is fetched, and none of its code is run."
        return st.text_input("Hub name", placeholder="owner/name", help=meaning, key=key)

    if (typed := _submitted("hub", field, "Fetch")) is None:
        return _remembered("hub", None)
    return _remembered("hub", lambda: _public_model(typed.strip()))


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
    way = controls.choice(
        Param("model", "Model", default, meaning, choices=choices),
        labels,
    )
    if way == OWN_CHOICE:
        return None
    if way not in _WAYS:
        return load.from_preset(way)
    readers = {"upload": _uploaded, "paste": _pasted, "hub": _fetched}
    outcome = _sized(controls) if way == "sliders" else readers[way]()
    if outcome is None:
        st.info("Give the model in the sidebar. A link carries only presets and sizes.")
        controls.stop()
    if isinstance(outcome, str):
        st.error(f"{as_text(outcome.removesuffix('.'))}. Change it in the sidebar.")
        controls.stop()
    return outcome
