"""The page's prediction against timings on real cards. `pytest -s` prints the scores.

The bounds are the errors that docs/method/accuracy.md states, with a little room.
"""

import csv
import json
from pathlib import Path
from statistics import mean

import pytest
from inference_helpers import deploy, named_steps

from perfcore import sources
from perfcore.llm.blocks import Mlp
from perfcore.llm.inference.forward import decode
from perfcore.llm.model import Layer, Model

MEASURED = Path(__file__).parents[2] / "shared" / "data" / "measured"
needs_reference = pytest.mark.skipif(not MEASURED.is_dir(), reason="needs the reference data")
pytestmark = pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])


def score(name, pairs):
    """The mean of |predicted − measured| / measured."""
    errors = [predicted_s / measured_s - 1 for predicted_s, measured_s in pairs]
    error = mean(map(abs, errors))
    print(f"\n{name}: {len(errors)} cases, {error:.1%} ({min(errors):+.0%} to {max(errors):+.0%})")
    return error


@pytest.mark.parametrize("variant", ["cached", "uncached"])
def test_the_recorded_decoder(gpu, variant):
    rows = sources.RecordedSource(gpu).measured_rows("kv_cache")
    pairs = [(row.predicted_s, row.time_s) for row in rows if row.variant == variant and row.time_s]
    assert score(f"{gpu}, small decoder, {variant}", pairs) < 0.08


@needs_reference
def test_decode_attention(gpu):
    llama, pairs = deploy("llama-3.1-8b", gpu, calibrated=True), []
    for case in json.loads((MEASURED / f"{gpu[:4]}.json").read_text())["decode_attention"]:
        if case["variant"] == "CUDNN_ATTENTION":
            steps = named_steps(llama, decode(case["batch"], case["context"]))
            both = [steps[name] for name in ("attention", "merge attention") if name in steps]
            pairs.append((llama.predict(*both).time_s / both[0].count, case["us"] * 1e-6))
    assert score(f"{gpu}, cuDNN's decode attention", pairs) < 0.08


@needs_reference
def test_linear_layers(gpu):
    pairs = []
    for row in csv.DictReader((MEASURED / f"{gpu[:4]}-matmul.csv").read_text().splitlines()):
        if row["kind"] == "llm" and row["dtype"] == "bf16":
            m, n, k = (int(row[size]) for size in "mnk")
            model = Model(k, 1, (Layer(None, Mlp(k, n, gated=False)),), tied=False)
            layer = deploy(model, gpu, calibrated=True)
            step = named_steps(layer, decode(m, 1))["MLP up"]
            pairs.append((layer.predict(step).time_s, float(row["us"]) * 1e-6))
    assert score(f"{gpu}, linear layers", pairs) < 0.08
