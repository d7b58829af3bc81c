"""The offer to calibrate, advice and its check, and the Accuracy page.

They run on the real card where there is one, and otherwise on a pretend one.
"""

import pytest
from helpers import point, settle
from test_pages import labels, text, visit

from perfcore.analysis.advice import advise
from perfcore.analysis.causes import real_kernel
from perfcore.calibration import run as calibrate
from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.matmul import MATMUL
from perfcore.sources import predicted
from perfcore.ui.matmul.tiles import tiles_of
from perfcore.ui.why import check_outcome

VOCABULARY = {"axis": "n", "m": 8192, "n": 50257, "k": 768, "start": 50240, "stop": 50240}


def press(app, label):
    next(button for button in app.button if button.label.startswith(label)).click()
    return settle(app)


def test_the_first_launch_offers_to_calibrate(source):
    app = settle(visit("overview"))
    app.button("calibrate").click().run()
    assert calibrate.latest(source).finished.wait(300)
    assert "Calibrated in" in app.run().success[0].value
    assert "this card's calibration" in text(app)
    assert "Calibrate" not in [button.label for button in app.button]


def test_advice_is_checked_and_the_real_kernel_found(source):
    app = settle(visit("matmul", **VOCABULARY, variants="torch"))
    points = [point("matmul", source.device, ["torch"], m=8192, n=n, k=768) for n in (50257, 50304)]
    before, after = source.rows(points)
    assert check_outcome(before, after) is None and real_kernel(before) is None
    press(press(app, "Check it"), "Find the real kernel")
    before, after = source.rows(points)
    assert check_outcome(before, after).cause == "checked" and after.time_s < before.time_s / 2
    assert real_kernel(before).tile and app.button("check pad").label == "Check it again"


def test_accuracy_waits_for_its_button_and_draws_new_cases(source):
    app = settle(visit("accuracy", cases=9))
    assert not app.metric and "None of these cases" in app.info[0].value
    assert labels(press(app, "Measure "))[0] == "**Mean error**"
    assert "all" in list(app.dataframe[0].value["family"])
    assert not press(app, "Draw new cases").metric and "seed" in app.query_params


def test_recorded_accuracy_and_another_cards_calibration():
    own = visit("accuracy", source="recorded-h200-sxm")
    other = visit("accuracy", source="recorded-h200-sxm", calibration="h100-sxm")
    assert "uncalibrated" in text(other) and "uncalibrated" not in text(own)
    assert not own.dataframe[0].value.equals(other.dataframe[0].value)


def test_without_measurements_accuracy_leads_to_a_recording():
    app = visit("accuracy", source="predicted-t4")
    assert not app.metric
    next(button for button in app.button if button.label == "H100 SXM").click().run()
    assert app.metric and app.query_params["source"] == "recorded-h100-sxm"


def test_an_uncalibrated_card_is_labelled():
    assert labels(visit("matmul", source="predicted-t4"))[0].endswith("predicted (uncalibrated)")


def test_a_tile_that_the_dtype_cannot_have_leaves_our_kernel_its_own():
    app = visit("matmul", source="predicted-h100-sxm", dtype="fp32", tile="triton_64x64")
    assert "has one tile" in app.info[0].value and labels(app)[1].startswith("**triton**")


@pytest.mark.parametrize(
    ("gpu", "dtype", "has_tile"),
    [("h100-sxm", "bf16", True), ("h100-sxm", "fp32", False), ("a100-sxm-40gb", "bf16", False)],
)
def test_the_hopper_kernels_tile_is_drawn_only_where_it_runs(gpu, dtype, has_tile):
    params = MATMUL.resolve({"dtype": dtype}, (source := predicted(gpu)).device)
    assert bool(tiles_of(source, params, "cuda")) == has_tile


def test_advice_considers_every_variant_that_the_page_opens_with():
    source = predicted("h200-sxm")
    backward = ATTENTION.point(source.device, direction="backward")
    naive, *_ = source.predict([backward])
    changes = {each.cause: each.point.variants for each in advise(naive, source.predict)}
    assert changes["variant"] == ("cuda",)
