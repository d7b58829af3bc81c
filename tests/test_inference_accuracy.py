"""The prediction, scored on H200 timings that it was not fitted to. `pytest -s` prints the scores.

The bounds are the errors that docs/inference.md states, with a little room.
"""

import csv
import json
from pathlib import Path
from statistics import mean

import pytest
from inference_helpers import deploy, named_steps

from perfcore import sources
from perfcore.analytic.blocks import GroupedAttention, Mlp
from perfcore.analytic.decoder import MLP_RATIO, VOCABULARY
from perfcore.analytic.inference.steps import decode, prefill
from perfcore.analytic.model import Layer, Model

GPU = "h200-sxm"
MEASURED = Path(__file__).parents[2] / "shared" / "data" / "measured"
needs_reference = pytest.mark.skipif(not MEASURED.is_dir(), reason="needs the reference data")


def score(name, pairs):
    """The mean of |predicted − measured| / measured."""
    errors = [predicted_s / measured_s - 1 for predicted_s, measured_s in pairs]
    error = mean(map(abs, errors))
    print(f"\n{name}: {len(errors)} cases, {error:.1%} ({min(errors):+.0%} to {max(errors):+.0%})")
    return error


def decoder(layers, heads, kv_heads, head_dim):
    width = heads * head_dim
    mlp = Mlp(width, MLP_RATIO * width, gated=False)
    layer = Layer(GroupedAttention(width, heads, kv_heads, head_dim), mlp)
    return deploy(Model(width, VOCABULARY, (layer,) * layers, tied=False), GPU, recorded=True)


def kernel_s(deployment, feed, name):
    step = named_steps(deployment, feed)[name]
    return deployment.predict(step).time_s / step.count


@pytest.mark.parametrize(("variant", "feed"), [("cached", decode), ("uncached", prefill)])
def test_the_recorded_decoder(variant, feed):
    pairs = []
    for row in sources.RecordedSource(GPU).measured_rows("kv_cache"):
        if row.variant == variant and row.time_s:
            params = row.case.params
            small = decoder(*(params[n] for n in ("layers", "heads", "kv_heads", "head_dim")))
            pairs.append((small.time(feed(params["batch"], params["context"])).time_s, row.time_s))
    assert score(f"small decoder, {feed.__name__}", pairs) < 0.5


@needs_reference
@pytest.mark.parametrize("backend", ["CUDNN_ATTENTION", "FLASH_ATTENTION"])
def test_decode_attention(backend):
    cases = json.loads((MEASURED / "h200.json").read_text())["decode_attention"]
    llama = deploy("llama-3.1-8b", GPU, recorded=True)
    pairs = [
        (kernel_s(llama, decode(case["batch"], case["context"]), "attention"), case["us"] * 1e-6)
        for case in cases
        if case["variant"] == backend
    ]
    assert score(backend, pairs) < 0.4


@needs_reference
def test_linear_layers():
    groups = {"under 20 µs": [], "20 to 100 µs": [], "over 100 µs": []}
    for row in csv.DictReader((MEASURED / "h200-matmul.csv").read_text().splitlines()):
        if row["kind"] == "llm" and row["dtype"] == "bf16":
            m, n, k, measured_us = int(row["m"]), int(row["n"]), int(row["k"]), float(row["us"])
            model = Model(k, 1, (Layer(None, Mlp(k, n, gated=False)),), tied=False)
            predicted_s = kernel_s(deploy(model, GPU, recorded=True), decode(m, 1), "MLP up")
            group = list(groups.values())[(measured_us >= 20) + (measured_us >= 100)]
            group.append((predicted_s, measured_us * 1e-6))
    small, medium, large = (score(f"linear, {name}", pairs) for name, pairs in groups.items())
    assert small < 0.5 and medium < 0.2 and large < 0.08
