"""The serving simulation against closed forms, and against a server that takes every step."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from inference_helpers import deploy
from pytest import approx

from perfcore.llm.inference.forward import decode, prefill
from perfcore.llm.model_memory import Cache, CachedLayer
from perfcore.llm.serving import paging, speculation
from perfcore.llm.serving.engine import POLICIES, STEP_TOKENS, simulate
from perfcore.llm.serving.overheads import Overheads
from perfcore.llm.serving.server import Server, percentiles_s
from perfcore.llm.serving.steady_state import SteadyState
from perfcore.llm.serving.step_times import PredictedTimes
from perfcore.llm.serving.traffic import Traffic

NO_OVERHEADS = Overheads(
    step_s=0, eager_launch_s=0, sequence_s=0, expert_math_ratio=0, routing_skew=1e-9
)


@dataclass
class Times:
    prompt_s: float = 0.0
    decode_s: float = 1.0
    cached_token_s: float = 0.0
    mixes: bool = True
    intake_s: float = 0.0

    def step_s(self, batch, context, chunk=0, prompt=1):
        decoding_s = self.decode_s + self.cached_token_s * batch * context if batch else 0
        return decoding_s + self.prompt_s * chunk

    def delay_s(self, batch, context):
        return 0


def step_by_step(requests, times, slots, policy):
    """Each request's finishing time."""
    queue, now_s = list(range(len(requests.arrival_s))), 0.0
    left, made, finish_s = {}, {}, {}
    while queue or left or made:
        now_s = now_s if left or made else max(now_s, requests.arrival_s[queue[0]])
        admits = policy == "in-flight" or not (left or made)
        while (
            admits and queue and len(left | made) < slots and requests.arrival_s[queue[0]] <= now_s
        ):
            left[queue[0]] = requests.prompt_tokens[queue[0]]
            queue.pop(0)
        decoding = [*made] if not left or (times.mixes and policy == "in-flight") else []
        contexts = [requests.prompt_tokens[r] + made[r] for r in decoding]
        chunk = 0
        for request in [*left]:
            part = min(left[request], STEP_TOKENS - len(decoding) - chunk)
            chunk, left[request] = chunk + part, left[request] - part
            if not left[request]:
                del left[request]
                made[request] = 1
        now_s += times.step_s(len(decoding), np.mean(contexts or 0), chunk)
        made |= {request: made[request] + 1 for request in decoding}
        for request in [r for r in made if made[r] == requests.output_tokens[r]]:
            finish_s[request] = now_s
            del made[request]
    return [finish_s[request] for request in sorted(finish_s)]


@pytest.mark.parametrize(("prompt", "mixes"), [(20, True), (9000, True), (9000, False)])
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("slots", "rate_per_s"), [(1, 0.03), (4, 0.05), (4, 0.3), (7, None)])
def test_jumping_between_events_equals_taking_every_step(policy, slots, rate_per_s, prompt, mixes):
    requests = Traffic(prompt, 12, 0.99, seed=3).draw(60, rate_per_s)
    times = Times(1 / prompt, 1, 0.2 / prompt, mixes)
    run = simulate(requests, times, slots, policy)
    assert run.finish_s == approx(step_by_step(requests, times, slots, policy))
    assert run.tokens == requests.output_tokens.sum()
    assert (run.start_s >= requests.arrival_s).all()
    for slot in range(slots):  # no slot holds two requests at once
        assert (run.start_s[run.slot == slot][1:] >= run.finish_s[run.slot == slot][:-1]).all()


@pytest.mark.parametrize(("spread", "load"), [(0, 0.3), (0, 0.7), (0.9, 0.6)])
def test_one_slot_waits_as_pollaczek_and_khinchine_say(spread, load):
    """With no spread that is M/D/1: load · service / (2 · (1 − load))."""
    rate_per_s = load / 10  # a prompt of one second, and nine steps on average
    run = Server(Traffic(1, 10, spread), Times(1), 1, "in-flight").run(20_000, rate_per_s)
    mean_square = 100 + (0 if spread == 0 else (19**2 - 1) / 12)
    waiting_s = (run.start_s - run.requests.arrival_s).mean()
    assert waiting_s == approx(rate_per_s * mean_square / (2 * (1 - load)), rel=0.05)


@pytest.mark.parametrize("policy", POLICIES)
def test_littles_law(policy):
    run = Server(Traffic(50, 20, 0.8), Times(0.01), 4, policy).run(10_000, 0.11)
    queued = run.waiting(np.linspace(0, run.duration_s, 50_000)).mean()
    assert queued == approx(0.11 * (run.start_s - run.requests.arrival_s).mean(), rel=0.03)


def test_a_lighter_load_is_simulated_for_as_long_with_fewer_requests():
    counts = [Server(None, None, n, "static").requests_at(0.5) for n in (8, 200, 1000, 8192)]
    assert counts == [1000, 2000, 2500, 12_288]


def test_capacity_follows_the_mean_answer_in_flight_and_the_longest_when_static():
    traffic = Traffic(1, 501, 0.998)  # 0 to 1,000 steps
    static, in_flight = (Server(traffic, Times(), 8, name).capacity_per_s() for name in POLICIES)
    assert in_flight == approx(8 / 500, rel=0.01)
    assert static == approx(8 / (1000 * 8 / 9), rel=0.03)


def test_the_queue_grows_at_the_excess_rate_above_capacity_only():
    server = Server(Traffic(50, 20, 0.8), Times(0.01), 4, "in-flight")
    capacity_per_s = server.capacity_per_s()
    for load, growth in ((0.8, 0), (1.5, 0.5)):
        run = server.run(5000, load * capacity_per_s)
        end_s = run.requests.arrival_s[-1:]
        assert run.waiting(end_s) / end_s / capacity_per_s == approx(growth, abs=0.05)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("clients", "prompt", "output"), [(8, 1024, 256), (128, 500, 100), (16, 20_000, 500)]
)
def test_the_steady_state_is_the_simulations_mean_under_clients(engine, clients, prompt, output):
    """With all requests waiting, each slot is a client that sends its next one at once."""
    times = PredictedTimes(deploy("llama-3.1-8b"), engine, replace(NO_OVERHEADS, intake_s=0))
    run = Server(Traffic(prompt, output, 0.3), times, clients, "in-flight").run(10 * clients)
    solved = SteadyState(times, prompt, output, clients).with_clients(clients, 10)
    assert solved.tpot_s == approx(run.tpot_s.mean(), rel=0.06)
    ttft_s = (run.first_token_s - run.start_s).mean() + run.delay_s
    assert solved.ttft_s == approx(ttft_s, rel=0.15)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(("slots", "load"), [(1, 0.5), (8, 0.7), (256, 0.3), (256, 0.8)])
def test_the_steady_state_is_the_simulations_mean_at_a_rate(engine, slots, load):
    times = PredictedTimes(deploy("llama-3.1-8b"), engine)
    server, solved = (
        Server(Traffic(2000, 200, 0.2), times, slots, "in-flight"),
        SteadyState(times, 2000, 200, slots),
    )
    assert solved.saturated.requests_per_s == approx(server.capacity_per_s(), rel=0.05)
    rate_per_s = load * solved.saturated.requests_per_s
    run, outcome = server.run(1500, rate_per_s), solved.at_rate(rate_per_s)
    assert outcome.tpot_s == approx(run.tpot_s.mean(), rel=0.1)
    assert outcome.ttft_s == approx(run.ttft_s.mean(), rel=0.25)


def test_a_seed_decides_the_requests():
    first, again, other = (Traffic(100, 100, 0.5, seed=seed).draw(50, 2.0) for seed in (1, 1, 2))
    assert (first.arrival_s == again.arrival_s).all()
    assert (first.output_tokens == again.output_tokens).all()
    assert (first.output_tokens != other.output_tokens).any()


def test_percentiles_leave_out_the_warm_up():
    assert percentiles_s(np.array([0.0] * 10 + [5.0] * 90)) == {50: 5, 90: 5, 99: 5}
    run = Server(Traffic(5, 1), Times(1), 2, "static").run(10)
    assert percentiles_s(run.tpot_s) == {}


@pytest.mark.parametrize("name", ["llama-3.1-8b", "gpt-oss-20b", "deepseek-v2-lite", "qwen3.5-27b"])
def test_interpolated_times_stay_near_the_predictions(name):
    deployment = deploy(name)
    times = PredictedTimes(deployment, overheads=NO_OVERHEADS)
    for batch, tokens in np.random.default_rng(0).integers(1, (256, 9000), (30, 2)).tolist():
        exact_s = deployment.time(decode(batch, tokens)).time_s
        assert times.step_s(batch, tokens) == approx(exact_s, rel=0.03)
        for prompt in (batch, tokens):
            exact_s = deployment.time(prefill(1, prompt)).time_s
            assert times.step_s(0, 0, prompt, prompt) == approx(exact_s, rel=0.03)


def test_interpolation_smooths_the_calibrated_models_waves_without_a_bias():
    deployment = deploy("llama-3.1-8b", calibrated=True)
    times, errors = PredictedTimes(deployment, overheads=NO_OVERHEADS), []
    for batch, tokens in np.random.default_rng(0).integers(1, (256, 9000), (50, 2)).tolist():
        errors.append(times.step_s(batch, tokens) / deployment.time(decode(batch, tokens)).time_s)
        errors.append(
            times.step_s(0, 0, tokens, tokens) / deployment.time(prefill(1, tokens)).time_s
        )
    assert np.abs(np.array(errors) - 1).mean() < 0.01


def test_mean_page_waste_is_half_a_page_less_half_a_token():
    traffic = Traffic(400, 200, 0.9)
    run = Server(traffic, Times(0.001), 32, "in-flight").run(1000)
    tokens = paging.cached_tokens(run, paging.moments_s(run))
    assert tokens.max() < traffic.longest_tokens
    one_byte, longest = Cache((CachedLayer(1, None),)), traffic.longest_tokens
    held = paging.holdings(tokens, one_byte, "fp8", longest=longest, page=16, prefix=0)
    assert held["paged"].empty_bytes.sum() / (tokens > 0).sum() == approx(7.5, rel=0.03)
    assert held["contiguous"].total_bytes.max() == 32 * longest
    assert held["contiguous"].sequences_in(100 * longest + 1, (tokens > 0).sum(1).mean()) == 100


def test_a_cache_grows_by_a_token_a_step():
    run = Server(Traffic(10, 5), Times(0.1), 1, "static").run(1)
    at_s = np.array([0.5, 1.5, 2.5, 4.5, 5.5])
    assert paging.cached_tokens(run, at_s)[:, 0].tolist() == [10, 10, 11, 13, 0]


def test_prefixes_windows_and_state_in_closed_form():
    cache = Cache((CachedLayer(1, None), CachedLayer(100, 6)), state_bytes=10_000)
    held = paging.holdings(np.array([[13, 16, 0]]), cache, "fp8", longest=20, page=4, prefix=10)
    assert [holding.total_bytes[0] for holding in held.values()] == [
        20_000 + 2 * 20 + 100 * 2 * 6,
        20_000 + 32 + 100 * (12 + 8),  # the windows touch three pages and two
        20_000 + 32 - 8 + 100 * (12 + 8),  # two whole pages of the prefix are shared
    ]
    assert {holding.needed_bytes[0] for holding in held.values()} == {20_000 + 29 - 10 + 1200}
    assert paging.reusable_tokens(cache, 10, 4) == 0
    assert paging.reusable_tokens(Cache(cache.layers[:1]), 10, 4) == 8


@pytest.mark.parametrize("acceptance", [0, 0.3, 0.8, 0.95, 1])
def test_tokens_per_round_follow_the_geometric_sum(acceptance):
    for drafted, tokens in enumerate(speculation.simulated_tokens(acceptance, seed=0)):
        total = sum(acceptance**power for power in range(drafted + 1))
        assert speculation.expected_tokens(acceptance, drafted) == approx(total)
        assert tokens == approx(total, rel=0.015)


def test_speculation_pays_while_decoding_is_memory_bound():
    target, draft = deploy("llama-3.1-8b"), deploy("llama-3.2-1b")
    tokens = speculation.simulated_tokens(0.8, seed=0)
    alone, crowded = (speculation.rounds(target, draft, batch, 128) for batch in (1, 1024))
    cost = alone[0].draft_step_s / alone[0].time_s
    assert speculation.speedups(alone, tokens)[4] == approx(tokens[4] / (4 * cost + 1), rel=0.01)
    assert max(speculation.speedups(crowded, tokens)) == 1
