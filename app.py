"""Navigation. Start the app with `perfcore` or `streamlit run app.py`."""

from functools import partial
from pathlib import Path

import streamlit as st

from perfcore.experiments import registry
from perfcore.server.asgi import lifespan, middleware
from perfcore.ui.experiment_view import show_page


def main() -> None:
    pages = {
        "": [
            st.Page("pages/overview.py", title="Overview", default=True),
            st.Page("pages/learn.py", title="Learn"),
            st.Page("pages/profiler.py", title="Profiler"),
            st.Page("pages/matmul.py", title="Matmul"),
            st.Page("pages/fusion.py", title="Fusion"),
            st.Page("pages/attention.py", title="Attention"),
            st.Page("pages/kv_cache.py", title="KV cache"),
        ],
        "Topics": [
            st.Page("pages/decode.py", title="Decode"),
            st.Page("pages/linear.py", title="Int8 and int4"),
            st.Page("pages/convolution.py", title="Convolution"),
            st.Page("pages/precision.py", title="Precision"),
            st.Page("pages/memory.py", title="Memory"),
            st.Page("pages/execution.py", title="Execution"),
            st.Page("pages/transfers.py", title="Transfers"),
            st.Page("pages/collectives.py", title="Collectives"),
        ],
        "Your work": [
            st.Page("pages/your_model.py", title="Your model"),
            st.Page("pages/training.py", title="Training"),
            st.Page("pages/inference.py", title="Inference"),
            st.Page("pages/your_code.py", title="Your code"),
            st.Page("pages/runs.py", title="Runs"),
        ],
        "Your GPU": [
            st.Page("pages/health.py", title="Health"),
            st.Page("pages/accuracy.py", title="Accuracy"),
        ],
    }
    titles = {page.title for group in pages.values() for page in group}
    for title in registry.pages():
        if title not in titles:  # a declaration may name a page that has no file
            path = title.lower().replace(" ", "_")
            pages["Topics"].append(st.Page(partial(show_page, title), title=title, url_path=path))
    st.navigation(pages, position="top").run()


# With a plain script, a deep link to a cold server would run its page without this file.
app = st.App(main, middleware=middleware(Path(__file__).with_name("pages")), lifespan=lifespan)

if __name__ == "__main__":  # AppTest runs the file as a script
    main()
