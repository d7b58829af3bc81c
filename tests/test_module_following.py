"""A model's step on meta tensors: its operators as CUDA runs them, its FLOPs and its memory."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from perfcore import sources
from perfcore.costmodel.steps.operations import held_bytes
from perfcore.errors import InputError
from perfcore.modules.advice import advise, largest_batch, predict_step
from perfcore.modules.attention import with_fused_attention
from perfcore.modules.following import follow_model
from perfcore.modules.setup import Setup

TRAIN = Setup(train=True)


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def follower(build):
    def follow(params, setup):
        doubled = {"batch": 2 * params["batch"]} if "larger_batch" in setup.changes else {}
        return follow_model(lambda: build(**params | doubled), setup)

    return follow


def row_of(build, setup=None, gpu="h100-sxm", **params):
    return predict_step(follower(build), params, setup or Setup(), sources.predicted(gpu).card())


def names(row):
    return Counter(each.name for each in row.recording.operations)


def mlp(batch=4096, width=1024, depth=2):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)]
    return nn.Sequential(*blocks), torch.randn(batch, width)


def convolutions(norm, batch=64):
    blocks = [nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), norm(64), nn.ReLU()) for _ in "abc"]
    return nn.Sequential(*blocks), torch.randn(batch, 64, 128, 128)


def test_inference_holds_bf16_weights_and_two_activations():
    row, activation_bytes = row_of(mlp), 2 * 4096 * 1024
    assert (row.parameters, row.flops) == (2 * 1025 * 1024, 2 * 2 * 4096 * 1024**2)
    assert names(row) == {"addmm": 2, "gelu": 2} and not row.partial
    # The input, the first block's output, and the second's two tensors.
    assert row.predicted_memory_bytes == 2 * row.parameters + 4 * activation_bytes


def test_training_casts_as_autocast_does_and_holds_the_optimizers_state():
    row = row_of(mlp, TRAIN)
    products = [each for each in row.recording.operations if each.name in ("mm", "addmm")]
    assert {each.work.unit for each in products} == {"bf16"}
    assert row.flops == (2 + 3) * 2 * 4096 * 1024**2  # the input needs no gradient
    assert held_bytes(row.recording) == 12 * row.parameters + 4 * 4 + 4 * 4096 * 1024
    assert row.memory[-1]["gradients_bytes"] == 4 * row.parameters
    assert [each.name for each in row.recording.operations[-2:]] == [
        "_foreach_add_",
        "_fused_adamw_",
    ]


def test_autocast_casts_a_weight_once_and_keeps_norms_and_its_disabled_regions_in_fp32():
    def forward(self, x):
        y = F.layer_norm(self.linear(self.linear(x)), [64])
        with torch.autocast(x.device.type, enabled=False):
            return y @ y.T

    row = row_of(lambda: (Lambda(forward, linear=nn.Linear(64, 64)), torch.randn(8, 64)), TRAIN)
    forward_pass = [each for each in row.recording.operations if each.phase == "forward"]
    assert [(each.name, each.call.results[0].dtype) for each in forward_pass[:8]] == [
        *[("_to_copy", "bf16")] * 3,
        *[("addmm", "bf16")] * 2,
        ("_to_copy", "fp32"),
        ("native_layer_norm", "fp32"),
        ("mm", "fp32"),
    ]
    assert not torch.is_autocast_enabled("cuda")


def test_layers_hold_their_backward_pass_and_add_up():
    row = row_of(mlp, TRAIN)
    layers = {part.name: part for part in row.layers}
    assert list(layers) == ["", "0", "0.0", "0.1", "1", "1.0", "1.1"]
    assert (layers["1.0"].type, layers["1.0"].parameters) == ("Linear", 1025 * 1024)
    assert layers["1.0"].flops == pytest.approx(1.5 * layers["0.0"].flops, rel=0.01)
    assert 0 < layers["1.1"].predicted_backward_s < layers["1.1"].predicted_s
    for total_s in (layers[""].predicted_s, sum(part.predicted_s for part in row.operators)):
        assert total_s == pytest.approx(row.predicted.kernel_time_s)


def attention(dtype="bf16", kv_heads=8, mask=lambda x: None, **options):
    def forward(_, q, k):
        return F.scaled_dot_product_attention(q, k, k, mask(q), enable_gqa=kv_heads != 8)

    def build():
        return Lambda(forward), (torch.randn(2, 8, 256, 64), torch.randn(2, kv_heads, 256, 64))

    row = row_of(build, Setup(dtype=dtype, **options))
    return [name.split("_")[4] for name in names(row) if "attention" in name] or names(row)["bmm"]


def test_attention_takes_the_backend_that_cuda_would():
    def transposed(q):
        return q.new_zeros(256, 256).T

    assert attention() == attention(kv_heads=2) == ["cudnn"]
    assert attention("fp32") == ["efficient"]
    assert attention("fp32", kv_heads=2) == attention(mask=transposed) == 2
    assert attention(mask=transposed, changes=("fused_attention",)) == ["cudnn"]


@pytest.mark.parametrize(
    ("layer", "setup", "expected"),
    [
        (nn.Dropout, TRAIN, {"native_dropout", "native_dropout_backward"}),
        (
            lambda: nn.RMSNorm(64),
            Setup(True, "fp32"),
            {"_fused_rms_norm", "_fused_rms_norm_backward"},
        ),
        (lambda: nn.TransformerEncoderLayer(64, 2, batch_first=True), None, {"_addmm_activation"}),
    ],
)
def test_composite_operators_are_taken_apart_as_on_cuda(layer, setup, expected):
    row = row_of(lambda: (nn.Sequential(nn.Linear(64, 64), layer()), torch.randn(2, 9, 64)), setup)
    assert expected <= names(row).keys() and not row.partial


def test_a_branch_on_a_mask_is_followed_and_one_on_data_is_listed():
    def forward(_, x, mask):
        positions = torch.arange(8, device=x.device)
        assert positions.diff().tolist() == [1] * 7
        x = x.sin() if mask.all() else x.cos()
        return x.exp() if x.sum() > 0 else x.tanh()

    full, padded = (
        row_of(lambda m=m: (Lambda(forward), (torch.randn(8), torch.tensor([1, m]))))
        for m in (1, 0)
    )
    assert (names(full)["sin"], names(full)["cos"], names(padded)["cos"]) == (1, 0, 1)
    line = forward.__code__.co_firstlineno + 4
    assert [each.name for each in full.unpriced] == [f"test_module_following.py line {line}"]
    with pytest.raises(InputError, match="waits for the GPU"):
        row_of(
            lambda: (Lambda(forward), (torch.randn(8), torch.ones(2))), Setup(changes="cuda_graphs")
        )


def test_a_known_mask_selects_as_many_rows_as_it_does():
    def forward(_, x, labels):
        assert 7 in labels[[0, -1]]
        return x[labels != -100].relu()

    row = row_of(lambda: (Lambda(forward), (torch.randn(3, 64), torch.tensor([1, -100, 7]))))
    assert row.recording.operations[-1].call.results[0].sizes == (2, 64) and not row.partial


def test_a_closure_over_a_new_model_sees_the_weights_that_are_followed():
    def build():
        linear = nn.Linear(8, 8)
        return Lambda(lambda _, x: linear(x), linear=linear), torch.randn(4, 8)

    assert held_bytes(row_of(build).recording) == 2 * (72 + 32)


def test_a_function_that_loads_its_weights_is_followed(tmp_path):
    torch.save(nn.Linear(8, 8), tmp_path / "weights.pt")
    row = row_of(
        lambda: (torch.load(tmp_path / "weights.pt", weights_only=False), torch.randn(4, 8))
    )
    assert (row.parameters, row.flops, held_bytes(row.recording)) == (72, 512, 2 * (72 + 32))


def test_an_lstm_has_the_products_of_its_formula():
    row = row_of(lambda: (nn.LSTM(32, 64, batch_first=True), torch.randn(4, 10, 32)))
    assert row.flops == 2 * 4 * 10 * (32 + 64) * 4 * 64
    (network,) = (each for each in row.operations if each.operation.name == "_cudnn_rnn")
    assert [each.count for each in network.kernels] == [1, 10, 10]  # a GEMM and a cell a step


def test_an_operator_without_a_formula_and_a_triton_kernel_leave_the_rest_priced():
    from perfcore.kernels import gelu

    def forward(_, x):
        return torch.linalg.inv(gelu.gelu(x.float())).relu()

    row = row_of(lambda: (Lambda(forward), torch.randn(64, 64)))
    assert row.partial and names(row)["relu"] == 1
    assert {"linalg_inv_ex"} < {each.name for each in row.unpriced}


def test_a_live_model_is_left_as_it_was_and_a_huge_one_allocates_nothing():
    live = mlp(8, 64)
    before = [each.clone() for each in live[0].parameters()]
    changed = Setup(train=True, changes=("checkpointing",))
    assert row_of(lambda: live, changed).parameters == 2 * 65 * 64
    assert all(map(torch.equal, before, live[0].parameters())) and "forward" not in vars(live[0][0])
    huge = row_of(mlp, TRAIN, width=2**17)
    assert huge.predicted_memory_bytes > 16 * 2 * 2**34 and not huge.fits


@pytest.mark.parametrize("gpu", ["h100-sxm", "l4"])
def test_the_largest_batch_is_the_last_that_fits(gpu):
    batch = largest_batch(follower(mlp), row_of(mlp, TRAIN, gpu, batch=64))
    assert [row_of(mlp, TRAIN, gpu, batch=n).fits for n in (batch, batch + 1)] == [True, False]


def test_checkpointing_trades_a_forward_pass_for_memory(monkeypatch):
    def build():
        blocks = [nn.Sequential(*mlp(1)[0], nn.Linear(1024, 1024)) for _ in range(4)]
        return nn.Sequential(*blocks), torch.randn(2**16, 1024)

    def by_hand():
        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=False)

        return Lambda(forward, inner=mlp()[0]), torch.randn(8, 1024)

    plain, saving = row_of(build, TRAIN), row_of(build, TRAIN.with_changes(["checkpointing"]))
    assert 1.15 < saving.flops / plain.flops < 1.35
    assert saving.predicted_memory_bytes < 0.7 * plain.predicted_memory_bytes
    monkeypatch.setattr(torch.cuda, "_initialized", True)  # as in a process that has used its GPU
    assert not row_of(by_hand, TRAIN).partial


def verdicts(build, setup, **params):
    return {
        each.change: each.verdict
        for each in advise(follower(build), row_of(build, setup, **params))
    }


def test_channels_last_is_advised_with_batch_norm_and_not_with_group_norm():
    for norm, is_advised in ((nn.BatchNorm2d, True), (lambda c: nn.GroupNorm(8, c), False)):
        verdict = verdicts(lambda norm=norm: convolutions(norm), TRAIN)["channels_last"]
        assert (verdict == "faster") == is_advised


def test_graphs_and_a_larger_batch_are_advised_only_where_the_host_is_the_limit():
    small, large = (verdicts(mlp, Setup(), batch=n, depth=8) for n in (1, 2**16))
    assert (small["cuda_graphs"], small["larger_batch"]) == ("faster", "faster")
    assert (large["cuda_graphs"], large["larger_batch"]) == ("no gain", "no gain")


def test_precision_padding_and_the_optimizer_are_advised_where_they_apply():
    def build():
        return nn.Linear(2048, 50257), torch.randn(8192, 2048)

    slow = verdicts(mlp, Setup(True, "fp32", "adamw"), width=4096)
    assert slow["bf16"] == "faster" and "fused_optimizer" in slow and "padding" not in slow
    assert verdicts(build, TRAIN)["padding"] == "faster"


def test_compiling_stores_only_what_a_product_reads_or_writes():
    def forward(self, x):
        y = self.first(x)
        return self.second(0.5 * y * (1 + torch.tanh(y + 0.04 * y * y * y)))

    def build():
        layers = {"first": nn.Linear(1024, 4096), "second": nn.Linear(4096, 1024)}
        return Lambda(forward, **layers), torch.randn(8192, 1024)

    _, fused, _ = row_of(build, Setup(changes=("compile",))).recording.operations
    assert fused.work.traffic_bytes == 2 * 2 * 8192 * 4096
    eager, compiled = (row_of(build, s) for s in (TRAIN, TRAIN.with_changes(["compile"])))
    assert compiled.flops == eager.flops
    assert compiled.predicted.kernel_time_s < 0.7 * eager.predicted.kernel_time_s
    assert compiled.predicted_memory_bytes < 0.7 * eager.predicted_memory_bytes


MASK = torch.ones(8, 8).triu(1).bool()


def _by_einsum(scoring, mixing, q, k):
    return torch.einsum(mixing, (torch.einsum(scoring, q, k) / 4).softmax(-1), k)


@pytest.mark.parametrize(
    ("written", "fused_calls"),
    [
        (lambda q, k: (q @ k.mT / 4).softmax(-1) @ k, 1),
        (lambda q, k: F.softmax((q @ k.mT).masked_fill_(MASK, -torch.inf), dim=-1).matmul(k), 1),
        (
            lambda q, k: torch.bmm(
                F.dropout((q[0] @ k[0].mT + q[0, ..., :8]).softmax(2), 0.0), k[0]
            ),
            1,
        ),
        (lambda q, k: _by_einsum("bihd,bjhd->bhij", "bhij,bjhd->bihd", q, k), 1),
        (lambda q, k: _by_einsum("b h i d, b h j d -> b h i j", "bhij,bhjd->bhid", q, k), 1),
        (lambda q, k: _by_einsum("bhid,bhjd->bhij", "bhij,bhid->bhjd", q, k), 0),
        (lambda q, k: _by_einsum("bhid,bhjd->bij", "bij,bhjd->bhid", q, k), 0),
        (lambda q, k: (q @ k.mT).softmax(-2) @ k, 0),
        (lambda q, k: (2 - (q @ k.mT * 3).tanh())[0], 0),
        (lambda q, k: (q @ k.mT).softmax(-1), 0),
    ],
)
def test_attention_that_is_written_out_is_fused_with_the_same_result(
    written, fused_calls, monkeypatch
):
    q, k, calls, fused = (
        torch.randn(2, 3, 8, 16),
        torch.randn(2, 3, 8, 16),
        [],
        F.scaled_dot_product_attention,
    )
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *a, **o: calls.append(1) or fused(*a, **o)
    )
    torch.testing.assert_close(with_fused_attention(written, q, k), written(q, k))
    assert len(calls) == fused_calls
