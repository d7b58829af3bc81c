"""Pages through AppTest: visiting one, using its controls, and reading what it shows."""

import json
from pathlib import Path

from streamlit.components.v2.component_manager import BidiComponentManager
from streamlit.dataframe_util import convert_arrow_bytes_to_pandas_df
from streamlit.testing.v1 import AppTest

from perfcore.ui import streamlit_compat

# As the server does: a collection after every run takes longer than the run.
streamlit_compat.set_server_option("runner.postScriptGC", False)
# The app has no custom components, and each AppTest would search every installed package for some.
BidiComponentManager.discover_and_register_components = lambda self, **options: None

APP = str(Path(__file__).parents[1] / "app.py")


def visit(page, *, unfold=True, **query):
    """Every section is open, unless `unfold` is false."""
    app = AppTest.from_file(APP, default_timeout=60)
    app.query_params.update({name: str(value) for name, value in query.items()})
    app.session_state["unfold"] = unfold
    app.switch_page(f"pages/{page}.py").run()
    assert not app.exception
    return app


def control(widgets, key):
    """One of `app.text_input` or the like. A key gains "#n" whenever the page replaces a widget."""
    (found,) = (widget for widget in widgets if (widget.key or "").partition("#")[0] == key)
    return found


def enter(app, key, value):
    """Type into the box of a number, such as "matmul.size"."""
    control(app.text_input, key).set_value(str(value)).run()
    assert not app.exception
    return app


def press(app, label):
    next(button for button in app.button if button.label == label).click().run()
    assert not app.exception
    return app


def labels(app):
    return [metric.label for metric in app.metric]


def text(app):
    return " ".join(element.value for element in (*app.markdown, *app.caption))


def charts(app):
    """The data of each chart, by its title."""
    return {
        json.loads(chart.proto.spec)["title"]["text"]: convert_arrow_bytes_to_pandas_df(
            chart.proto.data.data
        )
        for chart in app.get("vega_lite_chart")
    }


def subtitles(app):
    return [json.loads(c.proto.spec)["title"]["subtitle"][0] for c in app.get("vega_lite_chart")]
