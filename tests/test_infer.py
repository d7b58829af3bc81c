"""`perfcore infer`: plans, the search, measured runs, and the same from Python."""

import gzip
import json
import math
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from inference_helpers import deploy, named_steps
from pytest import approx

import perfcore
from perfcore import sources
from perfcore.calibration import serving_runs
from perfcore.cli.main import main
from perfcore.errors import InputError, PerfcoreError
from perfcore.llm.configs import load
from perfcore.llm.configs.report import report
from perfcore.llm.inference.forward import decode, prefill
from perfcore.llm.inference.steps import busiest_share
from perfcore.llm.serving import bench_results, findings, search
from perfcore.llm.serving.overheads import fitted
from perfcore.llm.serving.plan import Settings, plan_for
from perfcore.llm.serving.step_times import RooflineTimes, reached_share

RUNS = Path(__file__).parents[2] / "shared" / "data" / "cards" / "serving.csv"
H100 = ("--gpu", "h100-sxm")
BENCH = {
    "model_id": "us/model",
    "num_prompts": 160,
    "request_rate": "inf",
    "burstiness": 1.0,
    "max_concurrency": 32,
    "completed": 160,
    "total_input_tokens": 160_000,
    "total_output_tokens": 32_000,
    "output_throughput": 2500.0,
    "mean_ttft_ms": 150.0,
    "mean_tpot_ms": 12.0,
}


def planned(model="llama-3.1-8b", gpu="h100-sxm", **settings):
    loaded = load.from_preset(model) if isinstance(model, str) else model
    return plan_for(loaded, sources.predicted(gpu).card(), Settings(**settings))


@pytest.fixture
def rows(capsys):
    def run(*words):
        assert main(["infer", *map(str, words), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["rows"]

    return run


def test_more_clients_trade_each_users_speed_for_throughput(rows):
    found = rows(
        "llama-3.1-8b", "concurrency=1,8,64,2048", "input_tokens=64", "output_tokens=128", *H100
    )
    for name in ("ttft_s", "tpot_s", "tokens_per_s"):
        assert (np.diff([row[name] for row in found]) > 0).all()
    for row in found:  # Little's law, but for the start and the end of the run
        cycle_s = row["steady_ttft_s"] + 127 * row["tpot_s"]
        assert row["tokens_per_s"] == approx(row["params"]["concurrency"] * 128 / cycle_s, rel=0.03)
        assert row["fits"] and row["tpot_low_s"] < row["tpot_s"] < row["tpot_high_s"]
    assert found[-1]["running"] == 2048


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gpt-oss-20b", "deepseek-v2-lite", "qwen3.5-27b"])
def test_no_plan_beats_its_roofline(name):
    plan = planned(name, "b200", weights="fp4", tp=2, concurrency=48, engine="trtllm")
    bound = plan.outcome_with(RooflineTimes(plan.deployment, "trtllm"))
    assert bound.tpot_s < plan.outcome.tpot_s and bound.requests_per_s > plan.outcome.requests_per_s
    assert sum(findings.tpot_parts_s(plan).values()) == approx(plan.outcome.tpot_s)


def test_clients_beyond_the_cache_queue_and_each_cure_holds_them():
    plan = planned("llama-3.1-70b", weights="fp8", tp=2, concurrency=48, input_tokens=8192)
    request_bytes = 80 * 2 * 4 * 128 * 2 * (8192 + 512 + 8)
    assert plan.room.request_bytes == request_bytes and plan.outcome.running == 29
    assert plan.fits and plan.outcome.ttft_s > 20
    full = findings.memory(plan).figures
    assert full["shortfall_bytes"] == 48 * request_bytes - plan.room.room_bytes
    assert full["cures"] == ["cache=fp8", "tp=4", "concurrency=29"]
    assert plan.changed(cache="fp8").outcome.waiting == 0
    assert plan.changed(engine="trtllm").room.requests < 29  # it reserves the whole answer


def test_a_plan_that_does_not_fit_has_no_times(rows):
    (row,) = rows("llama-3.1-70b", *H100)
    assert row["fits"] is False and row["ttft_s"] is row["tpot_s"] is row["tokens_per_s"] is None
    assert row["shortfall_bytes"] == approx(141.1e9 + 3.2e9 - 85.0e9, rel=0.02)
    assert row["changes"] == ["weights=fp8", "tp=2"]


def test_where_no_single_change_fits_two_are_offered():
    for gpu in ("t4", "l4"):
        plan = planned("deepseek-v3", gpu, weights="bf16", input_tokens=60_000)
        (change,) = findings.record(plan)["changes"]
        weights, tp = (word.split("=")[1] for word in change.split())
        assert plan.changed(weights=weights, tp=int(tp)).fits
        assert not plan.changed(weights=weights, tp=int(tp) // 2).fits


def test_formats_and_engines_go_by_their_makers_names_too(rows):
    found = rows("llama-3.1-8b", "weights=AWQ,NVFP4", "engine=TensorRT-LLM", "--gpu", "b200")
    chosen = [(row["params"]["weights"], row["params"]["engine"]) for row in found]
    assert chosen == [("int4", "trtllm"), ("fp4", "trtllm")]


def test_a_failed_run_in_a_points_file_is_only_predicted(rows, tmp_path):
    (tmp_path / "runs.csv").write_text("concurrency,tpot_s\n1,NaN\n2,n/a\n4,0.01\n")
    found = rows("llama-3.1-8b", "--points", tmp_path / "runs.csv", *H100)
    assert [row["measured_tpot_s"] for row in found] == [None, None, 0.01]


def test_a_rate_is_served_up_to_capacity_and_clients_cap_it():
    light, heavy = planned(request_rate=2), planned(request_rate=500)
    assert light.figures()["tokens_per_s"] == 2 * 1024 and light.settings.concurrency is None
    assert heavy.figures()["ttft_s"] is None and findings.queue(heavy).cause == "unstable"
    assert heavy.changed(concurrency=8).outcome == planned(concurrency=8).outcome
    assert light.changed(concurrency=64).outcome == light.outcome
    assert findings.queue(planned(slots=4)).cause == "slots"


def test_expert_parallelism_keeps_whole_experts_and_the_same_memory():
    split, dealt = (deploy("mixtral-8x7b", ranks=4, expert_ranks=n) for n in (1, 4))
    assert dealt.memory.weight_bytes == split.memory.weight_bytes
    narrow, whole = (named_steps(d, prefill(1, 4096))["expert MLP up"] for d in (split, dealt))
    assert (narrow.kernel.n, narrow.kernel.batch) == (2 * 14336 // 4, 8)
    assert (whole.kernel.n, whole.kernel.batch) == (2 * 14336, 2)
    assert 1 < whole.flops / narrow.flops < 1.05  # the busiest card's


def test_routing_formulas_agree_with_random_draws():
    draws = np.random.default_rng(0)
    for picks, groups in ((64, 2), (64, 8), (1000, 4)):
        busiest = draws.multinomial(picks, [1 / groups] * groups, 2000).max(axis=1).mean() / picks
        assert busiest_share(picks, groups) == approx(busiest, rel=0.06)
    experts = deploy("qwen3-30b-a3b").experts
    reached = (draws.poisson(draws.gamma(1 / 2, 2, 100_000) * 64 * 8 / 128) > 0).mean()
    assert reached_share(experts, 64, 2) * (1 - (1 - 8 / 128) ** 64) == approx(reached, rel=0.04)
    assert reached_share(experts, 1, 2) == approx(1)


def test_fp4_runs_on_its_own_units_or_is_widened():
    for gpu, unit in (("b200", "fp4"), ("h100-sxm", "bf16")):
        deployment = deploy("gpt-oss-20b", gpu, weights="fp4")
        steps = named_steps(deployment, decode(1, 100))
        assert (steps["expert MLP up"].unit, steps["Q, K, V"].unit) == (unit, "bf16")
        assert len(deployment.precision.substitutions) == (unit == "bf16")


@pytest.mark.parametrize(
    ("weights", "config"),
    [
        ("int4", {"quant_method": "awq", "group_size": 32}),
        ("int8", {"load_in_8bit": True}),
        ("fp8", {"quant_method": "fp8", "weight_block_size": [128, 128]}),
        ("fp4", {"quant_method": "mxfp4"}),
        ("fp4", {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.*", "*self_attn*"]}),
    ],
)
def test_a_checkpoint_is_served_as_it_is_stored(weights, config):
    loaded = load.from_text(
        json.dumps(load.presets()["gpt-oss-20b"] | {"quantization_config": config})
    )
    plan = planned(loaded)
    assert plan.settings.weights == weights
    stored_bytes = report(loaded, 1, 1, 10**12).weight_bytes
    assert plan.deployment.memory.weight_bytes == approx(stored_bytes, rel=1e-3)
    assert plan.changed(weights="bf16").deployment.memory.weight_bytes == 2 * loaded.parameters


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, body = self.server.files.get(self.path.rpartition("/")[2], (404, {}))
        self.send_response(status)
        self.send_header("X-Error-Code", "EntryNotFound" * (status == 404))
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


def test_a_hub_model_is_quantized_by_the_file_beside_its_config(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        template = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/{{revision}}/{{filename}}"
        for module in (constants, file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub.files = {"config.json": (200, load.presets()["llama-3.2-1b"])}
        assert load.from_hub("us/open", anonymous=True).weights == "bf16"
        hub.files["hf_quant_config.json"] = 200, {"quantization": {"quant_algo": "NVFP4"}}
        assert load.from_hub("us/open", anonymous=True).weights == "fp4"
        hub.files["hf_quant_config.json"] = 503, {}  # which must not pass for bf16
        with pytest.raises(PerfcoreError, match="503"):
            load.from_hub("us/open", anonymous=True)
        hub.shutdown()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("llama-3.1-8b tp=3", "tp=3"),
        ("llama-3.1-8b tp=2 ep=2", "ep=2"),
        ("mixtral-8x7b tp=2 ep=4", "tp=2"),
        ("llama-3.1-8b engine=tgi", "trtllm"),
        ("llama-3.1-8b request_rate=1:4:1", "list"),
        ("llama-3.1-8b --tpot fast", "tpot"),
        ("llama-3.1-8b --prices h100-sxm=0", "price"),
        ("llama-3.1-8b --prices b200=5 --gpu l4", "l4"),
        ("llama-3.1-8b --ttft 1s concurrency=4 request_rate=1", "not both"),
        ("llama-3.1-8b --ttft 1s --gpu l4 ep=2", "experts"),
        ("tp=2", "name a model"),
    ],
)
def test_bad_settings_get_one_line(capsys, words, named):
    assert main(["infer", *words.split()]) == 2
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and named in error


def test_a_points_file_may_name_models_cards_and_timings(rows, tmp_path):
    path = tmp_path / "runs.csv"
    path.write_text("Model;GPU;request_rate;tpot_s\nqwen3-8b;b200;1,500;0,004\ngpt2;l4;2;\n")
    first, second = rows("--points", path)
    assert [first["params"][n] for n in ("model", "gpu", "request_rate")] == [
        "qwen3-8b",
        "b200",
        1.5,
    ]
    assert (
        first["tpot_error"] == approx(first["tpot_s"] / 0.004 - 1) and second["tpot_error"] is None
    )
    assert rows("gpt2", "--points", path) == [second]


@pytest.mark.parametrize("demand", [{}, {"concurrency": 700}, {"request_rate": 40}])
def test_the_search_finds_what_trying_every_plan_does(monkeypatch, demand):
    loaded, targets = load.from_preset("llama-3.1-8b"), search.Targets(0.4, 0.015)
    prices = {"h100-sxm": 2.5, "l40s": 0.8}
    cards = [(sources.predicted(gpu).card(), price) for gpu, price in prices.items()]
    given = {"weights": "fp8", **demand}
    monkeypatch.setattr(search, "MOST_OFFERS", 1)
    (best,) = search.cheapest(loaded, cards, [given], targets).offers
    each = [
        search.cheapest(loaded, [c], [given | {"tp": tp}], targets)
        for c in cards
        for tp in (1, 2, 4, 8)
    ]
    assert best.rank == min(offer.rank for found in each for offer in found.offers)
    assert targets.met_by(best.plan.outcome)
    figures, settings = best.figures(), best.plan.settings
    assert (
        figures["price_per_hour"] == best.replicas * settings.tp * prices[best.plan.params["gpu"]]
    )
    for name, load_given in demand.items():
        assert best.replicas * getattr(settings, name) >= load_given - 1e-9


def test_a_search_without_an_answer_says_what_comes_closest():
    cards = [(sources.predicted("l4").card(), None)]
    slow = search.cheapest(
        load.from_preset("llama-3.2-1b"), cards, [{}], search.Targets(tpot_s=1e-4)
    )
    assert not slow.offers and search.verdict(slow).figures["tpot_s"] > 1e-4
    large = search.cheapest(load.from_preset("deepseek-v3"), cards, [{}], search.Targets())
    assert search.verdict(large).cause == "does not fit"
    assert (large.nearest.settings.tp, large.nearest.settings.weights) == (8, "fp8")


def test_prices_as_people_type_them():
    typed = "H100 SXM = $2,50; b200:5,l4=.4 t4=1"
    assert search.parse_prices(typed) == {"h100-sxm": 2.5, "b200": 5, "l4": 0.4, "t4": 1}


def test_benchmark_results_give_the_load(rows, tmp_path):
    burst = BENCH | {"max_concurrency": None, "request_rate": math.inf}
    paced = BENCH | {"max_concurrency": None, "request_rate": 2.5, "completed": 100}
    (tmp_path / "all.json").write_text("\n".join(map(json.dumps, (BENCH, burst))), "utf-8-sig")
    (tmp_path / "one.json.gz").write_bytes(gzip.compress(json.dumps(paced, indent=2).encode()))
    found = rows(
        "qwen3-8b", "--bench", tmp_path / "all.json", tmp_path / "one.json.gz", "tp=2", *H100
    )
    names = ("concurrency", "request_rate", "input_tokens", "requests_per_client", "tp")
    loads = [[row["params"][name] for name in names] for row in found]
    assert loads == [[32, None, 1000, 5, 2], [160, None, 1000, 1, 2], [None, 2.5, 1600, 1, 2]]
    assert found[0]["ttft_error"] == approx(found[0]["ttft_s"] / 0.15 - 1)
    assert [len(row["notes"]) for row in found] == [0, 0, 1]


def test_detailed_arrays_stand_in_for_missing_means():
    arrays = {"ttfts": [0.1, 0.3, 0], "itls": [[0.01, 0.03], [0.06], []], "output_lens": [3, 4, 0]}
    result = {name: value for name, value in BENCH.items() if "mean" not in name} | arrays
    (run,) = bench_results.parse(json.dumps(result), "a")
    assert run.measured == approx({"ttft_s": 0.2, "tpot_s": 0.02, "tokens_per_s": 2500})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "empty"),
        ("[" * 100_000, "nested"),
        (json.dumps(BENCH) + "\n" + json.dumps(BENCH)[:-9], "line 2"),
        ('{"model_type": "llama"}', "completed"),
        ('[{"benchmark": {}, "metric": {}}]', "pytorch"),
        (json.dumps([BENCH, BENCH | {"completed": 0}]), "run 2"),
        (json.dumps(BENCH | {"mean_tpot_ms": "fast"}), "mean_tpot_ms"),
        (json.dumps(BENCH | {"total_output_tokens": 0}), "total_output_tokens"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_result_is_refused_by_its_cause(text, named):
    with pytest.raises(InputError, match=named):
        bench_results.parse(text, "a")


def test_python_gives_the_commands_rows_and_charts(rows, tmp_path):
    result = perfcore.infer("qwen3-8b", gpu="b200", tp=[1, 2], concurrency=range(8, 17, 8))
    assert result.to_dict()["rows"] == rows(
        "qwen3-8b", "tp=1,2", "concurrency=8,16", "--gpu", "b200"
    )
    assert list(result.to_frame().tpot_s) == [row["tpot_s"] for row in result]
    (tmp_path / "a.json").write_text(json.dumps(BENCH))
    marks = (
        perfcore.infer("qwen3-8b", tp=2, bench=tmp_path / "a.json")
        .chart()
        .to_dict()["data"]["values"]
    )
    (point,) = (mark for mark in marks if mark["kind"] == "measured")
    assert (point["x"], point["y"]) == approx((1000 / 12, 1250))
    cheapest = perfcore.infer("qwen3-8b", tpot_s=0.05, prices={"l4": 0.5}, tp=1)
    assert cheapest.charts == ("cheapest",) and cheapest[0]["params"]["weights"] == "fp8"


@pytest.mark.skipif(not RUNS.is_file(), reason="needs the reference data")
def test_deployments_that_the_fit_has_not_seen():
    runs = [run for run in serving_runs.read(RUNS) if run.held_out]
    ttft, tpot = abs(np.expm1(serving_runs.log_errors(runs, fitted().engines))).T
    assert tpot.mean() < 0.15 and np.median(ttft) < 0.35
    assert all(run.plan.fits for run in runs)
