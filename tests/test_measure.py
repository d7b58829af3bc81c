"""The check and the timer, in this process, on the CPU."""

import time
from functools import partial
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
import torch
from helpers import point

from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import Case
from perfcore.hardware import local
from perfcore.hardware.device import Device
from perfcore.measure import timer
from perfcore.measure.point import measure
from perfcore.measure.profiler import profile
from perfcore.traces.profiles import disagreements
from perfcore.traces.reader import read_text
from perfcore.workloads import generate
from perfcore.workloads.decoder import Decoder
from perfcore.workloads.matmul import Matmul

CPU = local.cpu()


def run(experiment, variants=None, /, **given):
    return measure(point(experiment, CPU, variants, **given), CPU, lambda stage: None)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("experiment", "given"),
    [
        ("matmul", {"m": 1, "n": 1, "k": 1}),
        ("matmul", {"m": 33, "n": 65, "k": 17, "layout": "nn"}),
        ("bmm", {"batch": 3, "m": 5, "n": 7, "k": 9}),
        ("fusion", {"elements": 1}),
        ("fusion", {"op": "sincos", "elements": 1001}),
        ("fusion", {"op": "softmax", "elements": 5000, "width": 777}),
        ("fusion", {"op": "rmsnorm", "elements": 5000, "width": 777}),
        ("decode", {"context": 1, "heads": 3}),
        ("decode", {"context": 37, "batch": 2}),
        ("linear", {"tokens": 3, "n": 5, "k": 7}),
        ("attention", {"seq": 1, "direction": "backward"}),
        ("attention", {"seq": 37, "kv_heads": 2, "causal": True}),
        ("attention", {"seq": 37, "kv_heads": 1, "causal": True, "direction": "backward"}),
        ("kv_cache", {"context": 1, "heads": 2, "batch": 2}),
        ("kv_cache", {"context": 9, "heads": 4, "kv_heads": 2, "head_dim": 8}),
        ("profiler", {"op": "mlp_backward", "size": 16}),
    ],
)
def test_every_variant_passes_its_check_on_awkward_shapes(experiment, given, dtype):
    declared, params = EXPERIMENTS[experiment], point(experiment, CPU, **given, dtype=dtype).params
    variants = [
        name
        for name in declared.choose_variants()
        if name != "compiled" and not declared.why_unsupported(Case(params, name, CPU))
    ]
    results = run(experiment, variants, **params)
    assert [(r.variant, r.reason) for r in results] == [(name, None) for name in variants]
    assert all(
        0 < r.time_low_s <= r.time_s <= r.time_high_s and r.timing == "host" for r in results
    )


@pytest.mark.skipif(bool(local.gpus()), reason="test_gpu.py runs these for real")
@pytest.mark.parametrize(
    ("experiment", "variants", "given"),
    [
        ("matmul", ["triton_64x64", "triton_pointers"], {"m": 70, "n": 9, "k": 9}),
        ("fusion", ["triton", "copy"], {"op": "rmsnorm", "elements": 99}),
        ("attention", ["triton"], {"heads": 1, "seq": 9, "direction": "backward"}),
        ("decode", ["triton", "triton_paged"], {"batch": 2, "context": 37}),
        ("linear", ["int8", "int4"], {"n": 5, "k": 130}),
    ],
)
def test_our_variants_pass_their_check_in_the_interpreter(experiment, variants, given):
    results = run(experiment, variants, **given, dtype="fp16")
    assert [(result.variant, result.reason) for result in results] == [(v, None) for v in variants]


def _one_nan(product):
    product[301, 299] = torch.nan  # between the sampled rows
    return product


def _one_tile_unwritten(product):
    product[64:128, 64:128] = 0
    return product


@pytest.mark.parametrize(
    ("spoil", "status", "reason"),
    [
        (lambda product: product.bfloat16().float(), "wrong_result", "relative error"),
        (_one_tile_unwritten, "wrong_result", "relative error"),
        (_one_nan, "wrong_result", "NaN"),
        (lambda product: product.view(7), "failed", "RuntimeError: shape"),
    ],
)
def test_a_spoiled_result_is_never_timed(monkeypatch, spoil, status, reason):
    monkeypatch.setattr(Matmul, "bind", lambda self, inputs: lambda: spoil(torch.mm(*inputs)))
    (result,) = run("matmul", ["torch"], m=600, n=600, k=16)
    assert (result.status, result.time_s) == (status, None)
    assert reason in result.reason


def test_a_cache_that_loses_its_past_is_caught(monkeypatch):
    honest = Decoder._attention

    def forgetful(self, qkv, layer, cache):
        if cache is not None:
            cache.zero_()
        return honest(self, qkv, layer, cache)

    monkeypatch.setattr(Decoder, "_attention", forgetful)
    generate._decode_both_ways.cache_clear()
    (result,) = run("kv_cache", ["cached"], context=4)
    generate._decode_both_ways.cache_clear()
    assert (result.status, "other tokens" in result.reason) == ("wrong_result", True)


def test_variants_are_sampled_in_turns_and_per_call(monkeypatch):
    clock, order = [0.0], []
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def taking(name, time_s):
        def call():
            clock[0] += time_s
            order.append(name)

        return timer.Burst([call], time_s, "host")

    quick, slow = taking("quick", 0.07e-3), taking("slow", 2e-3)
    timer.sample_bursts([quick, slow], CPU)
    assert order == (["quick"] * 4 + ["slow"]) * 10
    assert quick.quartiles_s() == pytest.approx([0.07e-3] * 3)


@pytest.mark.parametrize(
    ("set_bytes", "call_s", "expected"),
    [
        (10**9, 1e-3, (1, "cold")),
        (40e6, 1e-4, (4, "cold")),
        (1000, 2e-6, (256, "warm")),
        (10e6, 5e-3, (4, "warm")),
    ],
)
def test_inputs_rotate_past_three_times_l2(set_bytes, call_s, expected):
    card = Device("cuda", "card", 80 * 2**30, l2_bytes=50_000_000)
    assert timer.input_sets(set_bytes, call_s, card) == expected


@pytest.mark.parametrize("op", EXPERIMENTS["profiler"].param("op").choices)
def test_profile_tables_agree_with_key_averages(op):
    (result,) = profile(point("profiler", CPU, op=op, size=32), CPU, lambda stage: None)
    trace = read_text(result.trace)
    assert len(trace.host) and disagreements(trace, result.key_averages) == []
    assert "traceName" not in result.trace


@pytest.mark.parametrize(("call_s", "runs", "sleeps"), [(1e-3, 19, False), (1.0, 10, True)])
def test_the_host_is_awake_for_a_short_call_that_includes_its_time(
    monkeypatch, call_s, runs, sleeps
):
    calls, slept_s = [], []
    clock = SimpleNamespace(  # each reading is a millisecond later, however busy the machine is
        perf_counter=count(0, 1e-3).__next__, monotonic=time.monotonic, sleep=slept_s.append
    )
    monkeypatch.setattr(timer, "time", clock)
    monkeypatch.setattr(timer, "throttle_reasons", lambda device: None)
    burst = timer.Burst([partial(calls.append, None)], call_s, "host")
    timer.sample_bursts([burst], Device("cuda", "card", 2**30))
    assert (len(calls), sum(slept_s) > 0) == (runs, sleeps)


@pytest.mark.parametrize("sets", [1, 2, 3, 8, 31])
def test_a_burst_grows_call_by_call_and_no_set_comes_back_soon(sets):
    orders = [timer.call_order(sets, tenths / 10) for tenths in range(1, 800)]
    assert {len(b) - len(a) for a, b in pairwise(orders)} == {0, 1}
    assert orders[0] == [*range(sets)] and len(orders[-1]) >= 80
    for order in orders:
        for each in range(sets):  # a burst is replayed
            turns = [at for at, index in enumerate(order * 2) if index == each]
            assert min(b - a for a, b in pairwise(turns)) >= sets / 2


def test_a_burst_that_fits_in_cache_is_rerun_before_each_sample():
    calls = []
    cold, warm = (
        timer.Burst([partial(calls.append, name)], 1.0, "host", warm=name == "warm")
        for name in ("cold", "warm")
    )
    timer.sample_bursts([cold, warm], CPU)
    assert calls == ["cold", "warm", *["cold", "warm", "warm"] * 9]
    assert len(cold.samples_s) == len(warm.samples_s) == 9


def test_a_burst_waits_for_the_card_to_recover_from_sustained_load(monkeypatch):
    card, waits_s = Device("cuda", "A card", 2**30, uuid="GPU-hot"), []
    monkeypatch.setattr(timer, "elapsed_s", lambda work, timing: 1.0)
    monkeypatch.setattr(timer, "throttle_reasons", lambda device: None)
    monkeypatch.setattr(time, "sleep", waits_s.append)
    timer.sample_bursts([], card)
    timer.sample_sustained([timer.Burst([int], 1.0, "host")], card)
    timer.sample_bursts([], card)
    assert waits_s[0] == 0 < waits_s[1] <= 1.5
