"""The Overview's three ways into the other pages."""

import streamlit as st

from perfcore.hardware import catalogue
from perfcore.lessons.lesson import course
from perfcore.sources import Source
from perfcore.ui.frame.source_picker import source_setting

_STYLE = """<style>
.st-key-ways-in [data-testid=stColumn] { padding: 0.25rem 1rem 0.3rem; }
.st-key-ways-in .stElementContainer:has(.stMarkdown) { flex: 0 0 100%; }
.st-key-ways-in .stElementContainer:has(a) { margin: 0 0.5rem 0 -0.5rem; }
.st-key-ways-in a, .st-key-ways-in a * { margin: 0; line-height: 1.5; }
</style>"""


def show(source: Source) -> None:
    here, on_gpu = source_setting(), source.device.is_gpu
    lessons = {f"{len(course())} short lessons": ("learn", here)}
    if not on_gpu:  # a newcomer learns more from a real card's recording
        gpu = catalogue.by_key(catalogue.DEFAULT_GPU)
        label = f"{len(course())} lessons on a recorded {gpu.label.split()[0]}"
        lessons = {label: ("learn", {"source": f"recorded-{gpu.key}"})}
    ways = {
        "Learn by guessing first": lessons,
        f"Explore this {'GPU' if on_gpu else 'CPU'}": {
            "Why is a matmul slow?": ("matmul", here),
            f"Is this {'card' if on_gpu else 'machine'} sound?": ("health", here),
        },
        "Bring your own work": {
            "Why is my model slow?": ("your_model", here),
            "Will it fit?": ("training", here),
            "Where did my step go?": ("profiler", {"view": "trace"}),  # a trace has no source
        },
    }
    st.html(_STYLE)
    columns = st.container(key="ways-in").columns([4, 5, 7], border=True, gap="xsmall")
    for (title, links), column in zip(ways.items(), columns, strict=True):
        with column.container(horizontal=True, gap=None):
            st.markdown(f"**{title}**", width="stretch")
            for label, (page, settings) in links.items():
                st.page_link(f"pages/{page}.py", label=f":blue[{label}]", query_params=settings)
