"""FLOPs and bytes of users' code, against numbers worked out here."""
# ruff: noqa: F401, F811

import pytest
import torch
from helpers import predicted
from plugin_helpers import EXAMPLE, in_process, loaded, one, write
from torch.utils.flop_counter import FlopCounterMode

from perfcore.plugins import counter
from perfcore.plugins.outline import limit_of, with_origins

pytestmark = pytest.mark.usefixtures("in_process", "write")
X = "torch.randn(n, n, dtype=dtype)"
TENSOR = 64 * 64 * 2


@pytest.fixture
def row(write):
    def row(*expressions, variant="plain", options="", gpu="h100-sxm", **given):
        loaded(write(one(*expressions, options=options)))
        return predicted("mine", variant, gpu, **given)

    return row


def test_the_example_counts_each_operator_and_takes_triton_for_one_kernel():
    loaded(EXAMPLE)
    eager, builtin, fused = (predicted("swiglu", name) for name in ("eager", "builtin", "fused"))
    elements = 8192 * 4096
    assert [r.cost.traffic_bytes / (2 * elements) for r in (eager, builtin, fused)] == [8, 5, 3]
    assert {r.cost.flops for r in (eager, builtin, fused)} == {3 * elements}
    assert (eager.cost.memory_bytes, fused.cost.memory_bytes) == (4 * elements, 2 * elements)
    assert fused.roofline_s == pytest.approx(6 * elements / 3350e9)
    assert (eager.cost.traffic_origin.kind, fused.cost.traffic_origin.kind) == (
        "counted",
        "assumed",
    )


def test_a_matmul_and_an_attention_cost_what_the_built_in_ones_do(row):
    ours = row(f"{X}, {X}", "lambda a, b: a @ b.T", n=4096)
    theirs = predicted("matmul", "torch")
    assert (ours.cost.flops, ours.roofline_s) == (theirs.cost.flops, theirs.roofline_s)
    assert ours.predicted_s == theirs.predicted_s
    heads = "[torch.randn(2, 8, n, 128, dtype=dtype) for _ in 'qkv']"
    ours = row(heads, "lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)", n=65536)
    shape = {"batch": 2, "heads": 8, "kv_heads": 8, "seq": 65536, "head_dim": 128, "causal": True}
    theirs = predicted("attention", "flash", **shape)
    assert ours.status == "ok" and ours.cost.flops == theirs.cost.flops
    assert ours.cost.traffic_bytes == pytest.approx(theirs.cost.traffic_bytes, rel=0.01)


def test_a_network_agrees_with_torchs_counter(row):
    layers = ["Conv2d(3, 8, 3)", "ReLU()", "MaxPool2d(2)", "Flatten()", "Linear(72, 10)"]
    network = f"torch.nn.Sequential({', '.join(f'torch.nn.{layer}' for layer in layers)})"
    with FlopCounterMode(display=False) as theirs:
        eval(network)(torch.randn(64, 3, 8, 8))
    ours = row(f"{network}, torch.randn(n, 3, 8, 8)", "lambda net, x: net(x).topk(2)")
    assert ours.cost.flops == theirs.get_total_flops()


@pytest.mark.parametrize(
    ("inputs", "function", "traffic_bytes"),
    [
        (X, "lambda x: x * x", 2 * TENSOR),
        (X, "lambda x: x.T.contiguous()", 2 * TENSOR),
        (X, "lambda x: x[0].expand(64, 64) + 1", TENSOR + 128),
        (X, "lambda x: F.rms_norm(x, (64,))", 2 * TENSOR),
        (f"{X}, torch.arange(4)", "lambda x, i: F.embedding(i, x)", 2 * 4 * 128 + 32),
        ("torch.randn(int(torch.tensor([n, n]).sum()))", "torch.relu", 2 * 128 * 4),
        ("torch.rand(n, generator=torch.Generator('cuda'), device='cuda')", "torch.relu", 512),
        (X, "lambda x, w=torch.ones(64, 64, dtype=torch.bfloat16): x @ w", 3 * TENSOR),
        (X, "lambda x: x + 1 if x.is_cuda else x + 1 + 1", 2 * TENSOR),
    ],
)
def test_bytes(row, inputs, function, traffic_bytes):
    assert row(inputs, function).cost.traffic_bytes == traffic_bytes


@pytest.mark.parametrize(
    ("variant", "cause"),
    [
        ("lambda x: torch.empty_like(x)", "outside torch's operators"),
        ("lambda x: x.data_ptr()", "address"),
        ("lambda x: x * x.max().item()", "depends on the data"),
        ("torch.relu, gpu_only=True", "gpu_only"),
    ],
)
def test_a_variant_that_cannot_be_followed_moves_the_inputs_and_outputs(row, variant, cause):
    cost = row(X, "lambda x: x.sin().cos()", variant, variant="v0").cost
    assert (cost.flops, cost.traffic_bytes) == (2 * 64 * 64, 2 * TENSOR)
    assert cost.traffic_origin.kind == "assumed" and cause in cost.traffic_origin.text


@pytest.mark.parametrize(
    ("function", "unknown"),
    [
        ("lambda x: torch.linalg.inv(x.float())", ["flops"]),
        ("lambda x: x.median(0)", ["flops"]),
        ("lambda x: x[x > 0]", ["flops", "traffic_bytes"]),
    ],
)
def test_what_cannot_be_counted_is_null_until_it_is_stated(row, function, unknown):
    lost = row(X, function)
    record = with_origins(lost, lost.to_json())
    assert [name for name in ("flops", "traffic_bytes") if record[name] is None] == unknown
    assert (lost.status, lost.roofline_s, lost.predicted_s) == ("ok", None, None)
    assert limit_of(lost).figures == {"lacking": unknown}
    stated = row(X, function, options="flops=lambda n: 5 * n, traffic_bytes=1000")
    record = with_origins(stated, stated.to_json())
    assert (record["flops"], record["traffic_bytes"]) == (320, 1000) and stated.predicted_s
    assert record["flops_origin"] == record["traffic_origin"] == "stated"


def test_the_peak_follows_the_files_tf32_setting_which_reaches_nothing_else(write):
    setting = "torch.backends.cuda.matmul.allow_tf32 = True\n"
    loaded(write(setting + one(f"{X}, {X}", "torch.mm")))
    units = [predicted("mine", "plain", gpu, dtype="fp32").cost.unit for gpu in ("h100-sxm", "t4")]
    assert units == ["tf32", "fp32"]
    assert not torch.backends.cuda.matmul.allow_tf32


def test_sizes_that_cannot_run_are_refused_without_allocating(row):
    assert row(X, "torch.relu", n=2**20).status == "out_of_memory"
    numpy = row("torch.from_numpy(__import__('numpy').ones((n, n)))", "torch.relu", n=2**15)
    assert numpy.status == "unsupported" and "mine.py line 3: MemoryError" in numpy.reason
    assert "only a view" in row(X, "lambda x: x.T").reason


def test_a_point_is_counted_once(row, monkeypatch):
    row(X, "torch.relu", "torch.relu")
    monkeypatch.delattr(counter, "count")
    assert predicted("mine", "v0").cost.traffic_bytes == 2 * TENSOR


HEADS = "[torch.randn(2, 8, n, 128, dtype=dtype) for _ in 'qkv']"
SDPA = "lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)"


def only(backend):
    attention = "torch.nn.attention"
    chosen = (
        f"__import__('{attention}') and {attention}.sdpa_kernel({attention}.SDPBackend.{backend})"
    )
    return f"({chosen})({SDPA})"


@pytest.mark.parametrize(
    ("function", "gpu", "variant"),
    [
        (SDPA, "h100-sxm", "cudnn"),
        (SDPA, "a100-sxm-80gb", "flash"),
        (f"torch.inference_mode()({SDPA})", "h100-sxm", "cudnn"),
        (only("FLASH_ATTENTION"), "h100-sxm", "flash"),
        (only("CUDNN_ATTENTION"), "a100-sxm-80gb", "cudnn"),
    ],
)
def test_sdpa_costs_what_the_backend_that_torch_chooses_does(row, function, gpu, variant):
    shape = {"batch": 2, "heads": 8, "kv_heads": 8, "seq": 4096, "head_dim": 128, "causal": True}
    theirs = predicted("attention", variant, gpu, **shape)
    assert row(HEADS, function, gpu=gpu, n=4096).predicted_s == theirs.predicted_s


def test_attention_is_fused_inside_torchs_own_layers_unless_that_is_switched_off(row):
    inputs = "torch.nn.MultiheadAttention(64, 2, dtype=dtype), torch.randn(n, 1, 64, dtype=dtype)"
    steps = row(inputs, "lambda net, x: net(x, x, x, need_weights=False)[0]").cost.kernels
    assert sum("attention" in step.name for step in steps) == 1
    stored = row(HEADS, only("MATH")).cost
    assert [step.name for step in stored.kernels].count("bmm") == 2, stored.traffic_origin


def test_inference_mode_and_autocast_are_followed(row):
    plain = row(f"{X}, {X}", "lambda x, w: F.linear(x, w)")
    assert (
        row(f"{X}, {X}", "torch.inference_mode()(lambda x, w: F.linear(x, w))").cost == plain.cost
    )
    cast = row(
        f"{X}, {X}", "torch.autocast('cuda', torch.float16)(lambda a, b: a @ b)", dtype="fp32"
    )
    assert (cast.cost.unit, cast.cost.traffic_origin.kind) == ("fp16", "counted")
    assert cast.cost.traffic_bytes == 2 * 3 * TENSOR + 3 * TENSOR  # two casts and the product


def test_compiled_operators_become_one_kernel(row):
    chain = "lambda x: (x.sin().cos() + x).relu()"
    cost = row(X, chain, f"torch.compile({chain})", variant="v0").cost
    assert (cost.launches, cost.traffic_bytes, cost.memory_bytes) == (1, 2 * TENSOR, TENSOR)
    assert (cost.flops, cost.traffic_origin.kind) == (4 * 64 * 64, "counted")


def test_a_backward_pass_is_counted(row):
    gradients = "lambda a, b: torch.autograd.grad((a @ b).sum(), (a, b))"
    cost = row(f"{X}.requires_grad_(), {X}.requires_grad_()", gradients).cost
    assert cost.flops == 3 * 2 * 64**3
