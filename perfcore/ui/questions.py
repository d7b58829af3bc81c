"""The Overview's way into the other pages: by question."""

import streamlit as st

_QUESTIONS = {
    "Why is my matmul slow?": "matmul",
    "Will it fit?": "training",
    "Where did my step go?": "profiler",
    "Is this card sound?": "health",
}


def show() -> None:
    with st.container(horizontal=True, gap="small", key="questions"):
        for question, page in _QUESTIONS.items():
            st.page_link(f"pages/{page}.py", label=f"{question} →")
