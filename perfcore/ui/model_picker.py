"""The sidebar's choice of model, which carries over between the pages that have it.

Names, notices and errors can quote what a viewer typed, so none is rendered as Markdown.
"""

from collections.abc import Callable

import streamlit as st

from perfcore.errors import PerfcoreError
from perfcore.experiments.spec import Param
from perfcore.experiments.sweeps import doublings
from perfcore.llm.configs import hub, load, text
from perfcore.llm.configs.fields import MAX_LAYERS, MAX_SIZE
from perfcore.llm.configs.loaded import LoadedModel
from perfcore.ui.frame.controls import OWN_CHOICE, Controls
from perfcore.ui.frame.shell import literal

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
    file = st.sidebar.file_uploader(
        "config.json", max_upload_size=text.MAX_BYTES // 10**6, key="picker.file"
    )
    if file is None or file.file_id == st.session_state.get("picker.file_id"):
        return _remembered("upload", None)
    st.session_state["picker.file_id"] = file.file_id
    data, name = file.getvalue(), file.name[:_LONGEST_NAME]
    return _remembered("upload", lambda: load.from_text(data, name))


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


@st.cache_data(ttl="1h", max_entries=32, show_spinner=False)
def _public_config(name: str) -> bytes:
    return hub.fetch_config(name, anonymous=True)


def _fetched() -> Outcome:
    def field(key: str) -> str | None:
        meaning = "Only a public model's config.json is fetched, and none of its code is run."
        return st.text_input("Hub name", placeholder="owner/name", help=meaning, key=key)

    if (typed := _submitted("hub", field, "Fetch")) is None:
        return _remembered("hub", None)
    name = typed.strip()
    return _remembered("hub", lambda: load.from_text(_public_config(name), name[:_LONGEST_NAME]))


def _sized(controls: Controls) -> Outcome:
    sizes = {
        name: controls.number(param, doublings(*span)) for name, (param, span) in _SIZES.items()
    }
    try:
        return load.from_sizes(**sizes, tied=controls.flag(_TIED))
    except PerfcoreError as error:
        return str(error)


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
        st.error(f"{literal(outcome)} Change it in the sidebar.")
        controls.stop()
    return outcome
