"""Operators and branches that mixtures of experts, graph networks and their like bring."""

import pytest
import torch
import torch.nn.functional as F
from test_module_following import TRAIN, Lambda, follower, names, row_of
from torch import nn

from perfcore import sources
from perfcore.costmodel.steps.timing import step_time, timed
from perfcore.errors import InputError
from perfcore.modules.advice import advise, largest_batch
from perfcore.modules.setup import Setup

FP32 = Setup(train=True, dtype="fp32")


def after_linear(function, batch=64):
    return Lambda(lambda m, x: function(m.first(x)), first=nn.Linear(64, 64)), torch.randn(
        batch, 64
    )


def only(function, *sizes, dtype=torch.float32):
    """The function's last operation, with its kernels."""
    inputs = torch.empty(sizes, dtype=dtype, device="meta")
    return row_of(
        lambda: (Lambda(lambda _, x: function(x)), inputs), Setup(dtype="fp32")
    ).operations[-1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sort(0).values + x.topk(64).values.cumprod(1),
        lambda x: torch.fft.irfft(torch.fft.rfft(x)),
        lambda x: F.grid_sample(x[None, None], F.affine_grid(x[None, :2, :3], [1, 1, 8, 8])),
        lambda x: torch.cdist(x, x),
        lambda x: x[(*torch.triu_indices(64, 64, device=x.device),)],
        lambda x: F.embedding_bag(torch.ones(8, 4, dtype=torch.long, device=x.device), x),
    ],
)
def test_common_operators_have_a_model_in_both_directions(function):
    row = row_of(lambda: after_linear(function), FP32)
    assert row.unpriced == [] and row.priced_share == pytest.approx(1)


def test_a_long_row_is_sorted_through_dram_a_byte_of_its_keys_at_a_time():
    short, long = only(torch.sort, 1024, 4096), only(torch.sort, 1024 * 4096)
    pair_bytes = 1024 * 4096 * (4 + 8)
    passes = [
        [k.traffic_bytes for k in each.kernels].count(2 * pair_bytes) for each in (short, long)
    ]
    assert passes == [1, 4]
    assert short.operation.work.workspace_bytes == 0 < long.operation.work.workspace_bytes


def test_topk_selects_in_one_kernel_or_over_several_and_then_sorts():
    router, logits = only(lambda x: x.topk(2), 4096, 8), only(lambda x: x.topk(2), 8, 50_000)
    unsorted = only(lambda x: x.topk(2, sorted=False), 4096, 8)
    assert [len(each.kernels) for each in (unsorted, router, logits)] == [1, 2, 10]
    assert router.operation.work.traffic_bytes == 4096 * (8 * 4 + 2 * (4 + 8))


def test_a_scan_down_long_columns_is_serial():
    down, along = only(lambda x: x.cumsum(0), 8192, 64), only(lambda x: x.cumsum(1), 8192, 64)
    assert down.kernel_time_s > 20 * along.kernel_time_s


def test_an_fft_and_a_complex_product_count_real_flops():
    assert only(torch.fft.fft, 8, 1024, dtype=torch.cfloat).operation.work.flops == 5 * 8192 * 10
    row = row_of(
        lambda: (nn.Linear(64, 32, False, dtype=torch.cfloat), torch.ones(16, 64) * 1j), TRAIN
    )
    assert row.unpriced == [] and row.flops == 2 * 8 * 16 * 64 * 32


def test_a_router_spreads_its_tokens_evenly_and_is_listed_as_a_guess():
    def forward(m, x):
        chosen = x[:, :8].topk(2).indices
        return [expert(x[(chosen == at).any(1)]) for at, expert in enumerate(m.experts)]

    def build():
        experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
        return Lambda(forward, experts=experts), torch.randn(1024, 64)

    row = row_of(build)
    assert row.flops == 2 * (2 * 1024) * 64 * 64
    assert [each.calls for each in row.unpriced] == [8]


def test_experts_in_fp32_wait_for_their_offsets():
    def build():
        offsets = torch.tensor([32, 64], dtype=torch.int32)
        experts = Lambda(lambda m, x, at: torch._grouped_mm(x, m.weight, at))
        experts.weight = nn.Parameter(torch.randn(2, 64, 64))
        return experts, (torch.randn(64, 64), offsets)

    assert row_of(build, Setup(dtype="fp32")).recording.waits_at
    assert not row_of(build).recording.waits_at


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.distributions.Normal(x, 1.0, validate_args=True).rsample(),
        lambda x: x if x.isfinite().all() else None,
        lambda x: x.masked_select(x > 0),
        lambda x: F.ctc_loss(x[:, None], x[:1, :4].long(), [64], [4]),
    ],
)
def test_checks_masks_and_ctc_are_followed_to_the_end(function):
    row = row_of(lambda: after_linear(function), FP32)
    assert row.partial and names(row)["_fused_adamw_"] == 1


@pytest.mark.parametrize("add", [lambda x, i: x.index_add(0, i, x), lambda x, i: x[i]])
def test_compiling_keeps_atomic_adds(add):
    def build():
        return after_linear(lambda x: add(x, torch.arange(64, device=x.device)))

    assert {"index_add", "index_add_"} & {*names(row_of(build, TRAIN.with_changes(["compile"])))}


def test_a_step_that_is_cut_short_gets_no_advice():
    def build(batch):
        return nn.Embedding(100, 8, sparse=True), torch.randint(100, (batch,))

    row = row_of(build, TRAIN, batch=4)
    assert row.recording.is_cut_short
    assert (advise(follower(build), row), largest_batch(follower(build), row)) == ([], None)


def test_a_sparse_input_is_refused():
    def build():
        return nn.Identity(), torch.sparse_coo_tensor([[0], [0]], [1.0], (2, 2))

    with pytest.raises(InputError, match="sparse"):
        row_of(build)


def test_fused_attention_is_not_offered_where_it_finds_nothing_to_fuse():
    def build():
        return after_linear(lambda x: (x[None] @ x[None]).softmax(1))

    assert "fused_attention" not in [each.change for each in advise(follower(build), row_of(build))]


def test_a_ctc_loss_of_unknown_lengths_leaves_the_backward_pass_priced():
    def loss(x):
        lengths, scores = x[:4, 0].long(), x.view(16, 4, 64).float().log_softmax(-1)
        return F.ctc_loss(scores, x[:4, :5].long(), lengths, lengths)

    row = row_of(lambda: after_linear(loss), TRAIN)
    assert not row.recording.is_cut_short and row.flops == 2 * 2 * 64**3


@pytest.mark.parametrize(
    ("network", "hidden_weights"),
    [
        (lambda: nn.GRU(32, 512, 2, bidirectional=True), 3 * 512 * 2 * (32 + 1024 + 2 * 512)),
        (lambda: nn.LSTM(32, 512, proj_size=64), 4 * 512 * (32 + 64) + 512 * 64),
        (lambda: nn.RNN(32, 64, bias=False), 64 * (32 + 64)),  # in one persistent kernel
    ],
)
def test_a_recurrent_layer_multiplies_by_each_weight_at_each_step(network, hidden_weights):
    row = row_of(lambda: (network(), torch.randn(10, 4, 32)), TRAIN)
    assert row.flops == 3 * 2 * 10 * 4 * hidden_weights and row.unpriced == []
    units = {each.work.unit for each in row.recording.operations if "rnn" in each.name}
    assert units == {"fp16"}  # as autocast runs it, whatever its own dtype


def test_a_compiled_kernel_pays_for_its_slowest_function_and_for_a_second_pass():
    def compiled(module):
        setup = Setup(changes=("compile",))
        return row_of(lambda: (module(), torch.randn(32, 64, 128, 128)), setup).operations[-1]

    relu, gelu = compiled(nn.ReLU), compiled(lambda: nn.Sequential(nn.GELU(), nn.ReLU()))
    assert (
        gelu.kernels[0].kernel.kind == "compiled gelu" and gelu.kernel_time_s > relu.kernel_time_s
    )
    norm = compiled(lambda: nn.GroupNorm(8, 64))
    assert len(norm.kernels) == 3 and norm.host_s == pytest.approx(3 * relu.host_s)


def test_a_checkpoint_calls_a_hook_to_drop_to_remake_and_to_read_each_saved_tensor():
    def hooks(*changes):
        def build():
            blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
            return nn.Sequential(*blocks), torch.randn(4, 8, requires_grad=True)

        row = row_of(build, Setup(train=True, changes=changes))
        operations = row.recording.operations
        return sum(each.hooks for each in operations), sum(each.checkpoints for each in operations)

    assert hooks() == (0, 0)
    # Each of the two blocks saves its input, its weight and its result, and runs twice.
    assert hooks("checkpointing") == (2 * 3 * 3, 2 * 2)


def test_catalogued_cards_share_one_host():
    operations = row_of(lambda: after_linear(torch.relu)).recording.operations
    cards = [sources.predicted(gpu).card() for gpu in ("h100-sxm", "h200-sxm", "a100-sxm-80gb")]
    assert len({step_time(timed(operations, card)).host_s for card in cards}) == 1


def test_a_hosts_scalar_is_no_operand():
    by_tensor = only(lambda x: x / torch.tensor(8.0).sqrt(), 4096, 4096)
    assert by_tensor.kernels == only(lambda x: x / 8, 4096, 4096).kernels


def test_a_packed_sequence_costs_its_tokens_and_not_its_padding():
    def forward(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 10, 6], enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(m.lstm(packed)[0])[0]

    def build():
        return Lambda(forward, lstm=nn.LSTM(8, 16)), torch.randn(10, 3, 8, requires_grad=True)

    inference, training = row_of(build), row_of(build, TRAIN)
    assert inference.flops == 2 * 18 * (8 + 16) * 4 * 16
    assert training.flops == 3 * inference.flops and not training.recording.is_cut_short


@pytest.mark.parametrize("setup", [Setup(), TRAIN])
def test_flex_attention_ends_the_prediction_by_name(setup):
    from torch.nn.attention.flex_attention import flex_attention

    row = row_of(lambda: after_linear(lambda x: flex_attention(*[x[None, None]] * 3)), setup)
    assert row.recording.is_cut_short and "flex_attention" in row.unpriced[0].reason


def test_an_operator_that_refuses_bf16_is_told_the_steps_dtype():
    with pytest.raises(RuntimeError, match=r"BFloat16.*bf16"):
        row_of(lambda: after_linear(torch.fft.fft))


def test_cdist_holds_one_matrix_of_distances():
    row = row_of(lambda: after_linear(lambda x: torch.cdist(x, x), 8192), Setup(dtype="fp32"))
    assert row.predicted_memory_bytes == pytest.approx(4 * 8192**2, rel=0.06)


def test_the_gradient_of_a_selection_is_scattered_into_its_zeros():
    row = row_of(lambda: after_linear(lambda x: x.max(1).values), FP32)
    assert (names(row)["scatter_"], names(row)["scatter"]) == (1, 0)
