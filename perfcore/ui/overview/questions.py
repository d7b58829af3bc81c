"""The Overview's way into the other pages: by question."""

import streamlit as st

from perfcore.ui.frame.source_picker import source_setting

_QUESTIONS: dict[str, tuple[str, dict[str, str]]] = {
    "Why is my matmul slow?": ("matmul", {}),
    "Why is my model slow?": ("your_model", {}),
    "Will it fit?": ("training", {}),
    "Where did my step go?": ("profiler", {"view": "trace"}),
    "Is this card sound?": ("health", {}),
}


def show() -> None:
    with st.container(horizontal=True, gap="small", key="questions"):
        for question, (page, settings) in _QUESTIONS.items():
            link = settings or source_setting()  # a trace has no source
            st.page_link(f"pages/{page}.py", label=f"{question} →", query_params=link)
