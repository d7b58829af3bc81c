"""The shared view and the Your code page, through AppTest."""
# ruff: noqa: F401, F811

import json

import page_helpers
import pytest
from helpers import settle
from page_helpers import text
from plugin_helpers import EXAMPLE, in_process, one, write
from streamlit.testing.v1 import AppTest

from perfcore.experiments.registry import EXPERIMENTS
from perfcore.plugins import files
from perfcore.ui.frame.messages import as_text

pytestmark = pytest.mark.usefixtures("in_process", "write")
X = "torch.randn(n, n, dtype=dtype)"
H100 = "predicted-h100-sxm"


@pytest.fixture
def visit(monkeypatch):
    def visit(*paths, **query):
        monkeypatch.setenv(files.LAUNCH_VARIABLE, json.dumps(list(map(str, paths))))
        return page_helpers.visit("your_code", **query)

    return visit


def test_without_plugins_it_shows_the_example_and_a_link_loads_nothing(visit):
    app = visit(plugin=str(EXAMPLE), experiment=str(EXAMPLE))
    assert "--plugin" in app.code[0].value and "@swiglu.reference" in app.code[1].value
    assert not app.metric and not app.error


def test_the_example_is_measured_and_an_edit_is_measured_anew(visit, pretend, tmp_path):
    pretend()
    (path := tmp_path / "swiglu.py").write_text(EXAMPLE.read_text())
    app = settle(visit(path, rows="512", sweep="width"))
    assert not app.error and not app.warning
    assert [metric.label for metric in app.metric][2] == "**fused**, measured"
    assert "**Bytes of fused**: taken as the inputs plus the outputs" in text(app)
    kernels, *_, results = (frame.value for frame in app.dataframe)
    assert any("our (MB)" in frame.value for frame in app.dataframe)  # the Counters section
    assert list(kernels["variant"]) == ["eager", "builtin", "fused"]
    assert list(results["width"].unique()) == [64 * 2**power for power in range(9)]
    assert app.query_params == {"rows": "512", "sweep": "width"}
    job = app.session_state["job"]
    assert app.run().session_state["job"] is job
    path.write_text(path.read_text() + "# retuned\n")
    assert app.run().session_state["job"].total >= 9


def test_choosing_among_experiments_beside_a_faulty_file(visit, write):
    paths = EXAMPLE, write(one(X, "lambda x: x.T.contiguous()")), write("1 / 0", "bad.py")
    app = visit(*paths, source="recorded-h100-sxm", rows="64")
    assert [error.value for error in app.error] == [
        "`bad.py line 2: ZeroDivisionError: division by zero`"
    ]
    assert "Nothing here was measured" in text(app)
    app.selectbox("tabs.experiment").set_value("mine").run()
    assert not app.exception and not app.warning and app.title[0].value == "mine"
    assert app.run().query_params["experiment"] == "mine"
    assert visit(*paths, source=H100, experiment="mine").title[0].value == "mine"

    sound = paths[1].read_text()
    paths[1].write_text("def (")
    assert "mine.py line 1: SyntaxError" in app.run().error[0].value and not app.metric
    paths[1].write_text(sound)
    assert app.run().title[0].value == "mine"
    assert (
        "no experiment 'matmul'"
        in visit(EXAMPLE, source=H100, experiment="matmul").warning[0].value
    )


def test_unknown_counts_are_not_drawn(visit, write):
    app = visit(write(one(X, "lambda x: x[x > 0]")), source=H100)
    assert "until you state flops and traffic_bytes" in text(app)
    assert app.metric[0].value == "–" and not app.get("vega_lite_chart")
    assert list(app.dataframe[0].value) == ["n", "variant", "source", "status"]


@pytest.mark.parametrize(
    "words", ["![x](//a.invalid)", "a :smile: b", "www.a.invalid", "a _b_", "$x$", "a -> b", "# a"]
)
def test_help_stays_text(visit, write, words):
    assert as_text(words) == f"`{words}`" and as_text("Rows (of x), 2 B") == "Rows (of x), 2 B"
    if words[0] == "!":
        code = f"""
            @perfcore.experiment
            def mine(n=perfcore.param(8, help={words!r})):
                {words!r}
                return torch.ones(n)
            @mine.reference
            def plain(x):
                {words!r}
                return -x
        """
        app = visit(write(code), source=H100)
        shown = app.select_slider[0].help, app.metric[0].help, app.pills[0].help, text(app)
        assert all(each.count(words) == each.count(f"`{words}`") == 1 for each in shown)


def shared_view(name):
    from perfcore.experiments import registry
    from perfcore.ui import experiment_view
    from perfcore.ui.frame.experiment_page import ExperimentPage

    experiment_view.show(ExperimentPage(registry.find(name), "Title", "Why?"))


@pytest.mark.parametrize("name", ["kv_cache", "generate"])
def test_the_shared_view_shows_a_built_in_experiment(name):
    app = AppTest.from_function(shared_view, args=(name,), default_timeout=60)
    app.query_params["source"] = H100
    app.session_state["unfold"] = True
    assert not app.run().exception and not app.error
    assert app.metric and app.get("vega_lite_chart") and len(app.dataframe[-1].value)
    assert len(app.select_slider) == sum(param.is_number for param in EXPERIMENTS[name].params)
