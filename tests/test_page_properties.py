"""Seeded random settings of every view. PERFCORE_LONG_TESTS=1 tries many more."""

import os
import random

import pytest
from page_properties import Screen, quantities, random_settings

from perfcore.experiments import registry

SEEDS = range(12 if os.environ.get("PERFCORE_LONG_TESTS") else 1)
SOURCES = ["recorded-h100-sxm", "recorded-h200-sxm", "predicted-a100-sxm-40gb", "predicted-t4"]
INFERENCE = ["speed", "layers", "cards", "parallel", "batching", "paging", "speculation", "latency"]
INFERENCE += ["load"]
YOUR_MODEL = ["layers", "operators", "roofline", "memory", "advice"]
FILES = {"Int8 and int4": "linear"}
VIEWS = [
    *((page, {}) for page in ("overview", "matmul", "kv_cache", "profiler", "accuracy", "runs")),
    *(
        (FILES.get(title, title.lower()), {"experiment": experiment.name})
        for title, experiments in registry.pages().items()
        for experiment in experiments
    ),
    ("precision", {"experiment": "formats"}),
    ("kv_cache", {"model": "qwen3-0.6b"}),
    *(("training", {"view": view}) for view in ("step", "run")),
    *(("inference", {"view": view}) for view in INFERENCE),
    *(("your_model", {"function": "diffusion", "view": view}) for view in YOUR_MODEL),
]
MOST_REFUSALS = 4


@pytest.mark.parametrize(
    ("page", "view"), VIEWS, ids=["-".join([page, *view.values()]) for page, view in VIEWS]
)
def test_words_charts_and_exports_agree(page, view, monkeypatch):
    screen, faults = Screen(monkeypatch), []
    usual = screen.visit(page, source=SOURCES[0], **view).app
    assert not usual.error and screen.tables()
    faults += screen.faults()
    for seed in SEEDS:
        rng = random.Random(f"{page} {view} {seed}")
        for _ in range(MOST_REFUSALS):  # some settings contradict each other, and the page says so
            link = random_settings(usual, rng, keep=view) | view | {"source": rng.choice(SOURCES)}
            if not screen.visit(page, **link).app.error:
                faults += [f"{link}: {fault}" for fault in screen.faults()]
                break
    assert not faults, "\n".join(dict.fromkeys(faults))


def test_the_quantities_of_a_sentence():
    text = "It moves 1,520 MB in 0.5 ms/token, at 3,040 GB/s and 54.8 TFLOP/s, on 8 SMs in 2 steps."
    assert [(value, unit) for _, value, _, unit in quantities(text)] == [
        (1.52e9, "B"),
        (0.5e-3, "s"),
        (3.04e12, "B/s"),
        (54.8e12, "FLOP/s"),
    ]
