"""The decoder against transformers' own models, on a GPU or in Triton's interpreter."""

import json
from functools import partial

import pytest
import torch
from helpers import point
from kernel_helpers import DEVICE, ON_GPU, assert_near, dtypes, error, quiet, randn

from perfcore import sources
from perfcore.experiments import generate
from perfcore.experiments.generate import FAMILIES
from perfcore.experiments.spec import Case
from perfcore.experiments.whole_model import running_model
from perfcore.hardware import local
from perfcore.kernels._decoder_layer import add_rmsnorm, rotate_and_store, swiglu
from perfcore.kernels._launch import hardware
from perfcore.kernels._matvec import AddNorm, matvec
from perfcore.llm.configs.describe import describe
from perfcore.llm.inference.precision import Precision
from perfcore.measure.check import check
from perfcore.measure.point import measure
from perfcore.workloads import decoder
from perfcore.workloads.decoder import (
    Decoder,
    FusedDecoder,
    Layer,
    Linear,
    OneTokenDecoder,
    ReferenceDecoder,
    Weights,
    rotary_turns,
)
from perfcore.workloads.generate import Generate

transformers = pytest.importorskip("transformers")
pytestmark = quiet
HOPPER = hardware(randn(1))[1] == (9, 0)
hopper = pytest.mark.skipif(not HOPPER, reason="needs Hopper")

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 40,
    "vocab_size": 50,
    "rms_norm_eps": 1e-5,
    "pad_token_id": None,
    "eos_token_id": None,
}
OWN = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 6},
    "mistral": {"num_key_value_heads": 1},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
}


def joined(parent, *names):
    parts = [getattr(parent, name) for name in names if hasattr(parent, name)]
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    return Linear(torch.cat([part.weight for part in parts]), bias)


def copied_layer(layer):
    mixer, norms = layer.self_attn, None
    if hasattr(mixer, "q_norm"):
        norms = torch.stack([mixer.q_norm.weight, mixer.k_norm.weight])
    return Layer(
        layer.input_layernorm.weight,
        joined(mixer, "qkv_proj", "q_proj", "k_proj", "v_proj"),
        norms,
        joined(mixer, "o_proj"),
        layer.post_attention_layernorm.weight,
        joined(layer.mlp, "gate_up_proj", "gate_proj", "up_proj"),
        joined(layer.mlp, "down_proj"),
    )


def both(family, capacity):
    """transformers' model with every weight random, and the same weights as ours."""
    config = {"model_type": family} | SMALL | OWN.get(family, {})
    block = describe(config, "small").model.layers[0].mixer
    parsed = transformers.CONFIG_MAPPING[family].from_dict(config)
    theirs = transformers.AutoModelForCausalLM.from_config(parsed).requires_grad_(False).eval()
    for name, weight in theirs.to(DEVICE).named_parameters():
        weight.normal_("norm" in name, 0.2)
    inner, turns = theirs.model, rotary_turns(capacity, block.head_dim).to(DEVICE)
    layers, head = tuple(map(copied_layer, inner.layers)), Linear(theirs.lm_head.weight)
    return theirs, Weights(block, inner.embed_tokens.weight, layers, inner.norm.weight, head, turns)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.grid
def test_its_logits_are_transformers(family):
    theirs, ours = both(family, capacity=9)
    tokens = torch.randint(SMALL["vocab_size"], (2, 7), device=DEVICE)
    expected, cache = theirs(tokens).logits.double(), ours.new_cache(2, 9)
    plain_cache = cache.clone()
    for start, stop in ((0, 5), (5, 6), (6, 7)):  # a prompt, then token by token
        lengths = torch.full((2,), stop, device=DEVICE)
        new, last = tokens[:, start:stop], expected[:, stop - 1]
        if stop - start == 1 and HOPPER:
            alone = OneTokenDecoder(ours, lengths[:1]).logits(new[:1], cache[:, :, :1].clone())
            assert_near(alone, last[:1], 1e-4)
        assert_near(FusedDecoder(ours, lengths).logits(new, cache), last, 1e-4)
        if DEVICE == "cpu":  # on a GPU, SDPA's fused backends refuse heads this small
            assert_near(Decoder(ours).logits(new, plain_cache[..., :stop, :]), last, 1e-4)
    reference = ReferenceDecoder(ours, torch.float64)
    assert_near(reference.logits(tokens[:, 6:], cache[..., :7, :]), expected[:, 6], 1e-4)
    assert_near(reference.logits(tokens), expected[:, 6], 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch", "stepper"), [(2, FusedDecoder), pytest.param(1, OneTokenDecoder, marks=hopper)]
)
def test_one_graph_decodes_what_transformers_does(batch, stepper):
    theirs, ours = both("qwen3", capacity=24)
    prompt = torch.randint(SMALL["vocab_size"], (batch, 8), device=DEVICE)
    cache, lengths = ours.new_cache(batch, 24), torch.full((batch,), 8, device=DEVICE)
    token = FusedDecoder(ours, lengths).logits(prompt, cache).argmax(-1, keepdim=True)
    stepper(ours, lengths + 1).logits(token, cache)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        token.copy_(stepper(ours, lengths.add_(1)).logits(token, cache).argmax(-1, keepdim=True))
    made = [prompt, token.clone()]
    for _ in range(15):
        graph.replay()
        made.append(token.clone())
    assert torch.equal(torch.cat(made, 1), theirs.generate(prompt, max_new_tokens=16))


@dtypes
def test_the_fused_kernels_on_rows_longer_than_a_block(dtype):
    stream, branch, gain = (randn(*shape, dtype=dtype) for shape in [(3, 2500)] * 2 + [(2500,)])
    total = stream.double() + branch.double()
    normed = torch.nn.functional.rms_norm(total, (2500,), gain.double(), 1e-5)
    assert_near(add_rmsnorm(stream, branch, gain, 1e-5), normed)
    assert_near(stream, total)
    gate, up = branch.double().chunk(2, -1)
    assert_near(swiglu(branch), gate * gate.sigmoid() * up)


@hopper
@pytest.mark.parametrize(
    ("n", "k", "dtype"),
    [
        (3, 50, torch.float32),
        (23, 2512, torch.float16),
        ON_GPU(4099, 3584, torch.bfloat16),
        ON_GPU(1001, 16384, torch.bfloat16),
    ],
)
def test_a_matvec_with_its_residual_sum_norm_and_swiglu(n, k, dtype):
    x, branch, total, gain, bias = (randn(size, dtype=dtype) for size in (k, k, k, k, 2 * n))
    weight = randn(2 * n, k, dtype=dtype) * k**-0.5
    assert_near(matvec(x, weight)[0], weight.double() @ x.double())
    gated = matvec(x, weight, bias, AddNorm(branch, total, gain, 0.5), gated=True)
    assert_near(total, summed := x.double() + branch.double())
    normed = torch.nn.functional.rms_norm(summed, (k,), gain.double(), 0.5)
    gate, up = (weight.double() @ normed + bias).chunk(2)
    assert_near(gated[0], gate * gate.sigmoid() * up)


@pytest.mark.parametrize(
    ("gpu", "given", "fused"),
    [
        ("h100-sxm", {}, True),
        ("h200-sxm", {"model": "llama-3.1-70b", "dtype": "fp16"}, True),
        ("a100-sxm-80gb", {}, False),
        ("h100-sxm", {"batch": 2}, False),
        ("h100-sxm", {"phase": "prefill"}, False),
        ("h100-sxm", {"weights": "int8"}, False),
        ("h100-sxm", {"model": "llama-3.1-405b"}, False),  # its MLP's rows are too long
        ("h100-sxm", {"model": json.dumps({"model_type": "llama"} | SMALL)}, False),  # misaligned
    ],
)
def test_the_prediction_is_for_matvecs_where_they_run(gpu, given, fused):
    source = sources.predicted(gpu)
    asked = point("generate", source.device, ["graph", "cublas"], layers=2, **given)
    graph, cublas = source.predict([asked])
    assert cublas.cost.launches - graph.cost.launches == fused * (2 * 3 + 1)  # norms and SwiGLU
    assert (graph.predicted_s < cublas.predicted_s) == fused


@pytest.mark.parametrize(
    ("model", "context", "measured_s"),
    [("llama-3.1-8b", 8192, 4.13e-3), ("qwen3-0.6b", 300, 0.818e-3)],
)
def test_the_prediction_is_near_an_h200s_time(model, context, measured_s):
    source = sources.predicted("h200-sxm")
    asked = point("generate", source.device, ["graph"], model=model, context=context)
    assert source.predict([asked])[0].predicted_s == pytest.approx(measured_s, rel=0.05)


@hopper
@pytest.mark.gpu
def test_overlapped_kernels_wait_for_their_inputs():
    """A kernel that read too early would find the last replay's values, of another token."""
    model = running_model({"model": "qwen3-0.6b", "layers": 4})
    weights = decoder.random_weights(model, Precision(), torch.device(DEVICE), 1500)
    cache, lengths = weights.new_cache(1, 1500).normal_(), torch.full((1,), 1500, device=DEVICE)
    step = partial(OneTokenDecoder(weights, lengths).logits, cache=cache)
    tokens = torch.arange(2, device=DEVICE).view(2, 1, 1)
    expected = [step(token) for token in tokens]
    reference = ReferenceDecoder(weights, torch.float32).logits(tokens[1], cache.clone())
    assert_near(expected[1], reference, 0.02)
    token = tokens[0].clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step(token)
    for turn in range(200):
        token.copy_(tokens[turn % 2])
        graph.replay()
        assert torch.equal(logits, expected[turn % 2])


def test_each_sequence_is_stored_at_its_own_length_and_never_outside_the_cache():
    heads, kv_heads, lengths = 15, 3, torch.tensor([1, 4, 5, 0], device=DEVICE)
    qkv, cache = randn(4, 1, (heads + 2 * kv_heads) * 8), randn(2, 4, kv_heads, 4, 8) * 0
    rotate_and_store(qkv, cache, lengths, rotary_turns(4, 8).to(DEVICE), None, 1e-5)
    assert cache.any(4).any(2).any(0).nonzero().tolist() == [[0, 0], [1, 3]]
    assert torch.equal(cache[1, 1, :, 3].flatten(), qkv[1, 0, -kv_heads * 8 :])


def small_point(**given):
    config = json.dumps(
        {"model_type": "qwen2"}
        | SMALL
        | {"num_hidden_layers": 1, "vocab_size": 16, "intermediate_size": 32}
    )
    return point("generate", local.find(), ["graph"], model=config, dtype="fp16", **given)


def checked(**given):
    return measure(small_point(**given), local.find(), lambda stage: None)[0]


@pytest.fixture(params=[swiglu, pytest.param(matvec, marks=hopper)])
def kernel(request, monkeypatch):
    """One that only the chosen decoder runs."""
    monkeypatch.setattr(generate, "runs_matvecs", lambda case: request.param is matvec)
    return request.param


def test_the_experiment_checks_it_and_times_it(kernel):
    result = checked(context=3)
    assert (result.status, result.reason) == ("ok", None)
    assert result.time_s > 0 and result.check_error < 4e-3


@pytest.mark.parametrize(("phase", "weights"), [("prefill", "int8"), ("decode", "int4")])
def test_integer_weights_pass_the_check(phase, weights):
    params = small_point(phase=phase, weights=weights, batch=2, context=3).params
    workload = Generate(Case(params, "graph", local.find()))
    inputs = workload.inputs()
    assert check(workload, inputs, workload.bind(inputs)()) < 4e-3


def test_a_wrong_kernel_is_never_timed(monkeypatch, kernel):
    monkeypatch.setattr(decoder, kernel.__name__, lambda *a, **named: kernel(*a, **named) * 1.1)
    result = checked(context=3)
    assert (result.status, result.time_s) == ("wrong_result", None)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_attention_to_a_long_cache_weighs_more_than_the_check_allows_in_bf16(family):
    model = describe({"model_type": family} | SMALL | {"num_hidden_layers": 16}, "deep").model
    weights = decoder.random_weights(model, Precision(dtype="fp32"), torch.device(DEVICE), 4097)
    cache, token = weights.new_cache(4, 4097).normal_(), torch.arange(4, device=DEVICE)[:, None]
    reference = ReferenceDecoder(weights, torch.float32)
    expected = reference.logits(token, cache)
    cache[:, 1] = 0  # as if the values were never read
    assert error(reference.logits(token, cache), expected) > 0.06  # and 0.05 is allowed
