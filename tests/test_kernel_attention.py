from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_helpers import (
    BF16,
    ON_GPU,
    TOLERANCE,
    assert_near,
    dtypes,
    error,
    halves,
    on_hopper,
    quiet,
    randn,
)

from perfcore.experiments.attention import ATTENTION
from perfcore.experiments.spec import Case
from perfcore.hardware import catalogue, local
from perfcore.kernels import _attention_blocks, _attention_hopper, _nvrtc, attention_plans
from perfcore.kernels.attention import attention
from perfcore.measure.code import launches

pytestmark = quiet
masks = pytest.mark.parametrize("causal", [False, True])
LONG = partial(pytest.param, marks=pytest.mark.long)
paths = pytest.mark.parametrize("tma", [True, False])


def library(q, k, v, causal=False):
    if q.dtype == torch.float32 and q.is_cuda:  # its fused fp32 backend has no grouped queries
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def operands(heads, kv_heads, seq, head_dim, dtype, spread=4):
    """Q, K, V and dO, with Q and dO strided as a transformer's are."""
    q, d_out = (randn(2, seq, heads, head_dim, dtype=dtype).transpose(1, 2) for _ in range(2))
    return q * spread, *(randn(2, kv_heads, seq, head_dim, dtype=dtype) for _ in "kv"), d_out


def passes(function, tensors):
    """O, dQ, dK and dV."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, tensors[3])


def assert_within_twice_pytorchs_error(tensors, causal, tma=True, specialized=False):
    reference = partial(library, causal=causal)
    exact = passes(reference, [tensor.double() for tensor in tensors])
    ours = passes(partial(attention, causal=causal, tma=tma, specialized=specialized), tensors)
    for name, own, theirs, expected in zip(
        ("O", "dQ", "dK", "dV"), ours, passes(reference, tensors), exact, strict=True
    ):
        assert error(own, expected) <= 2 * error(theirs, expected), name


@masks
@pytest.mark.parametrize("dtype", [ON_GPU(torch.float32), torch.float16, BF16], ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 1, 131, 64), ON_GPU((6, 2, 256, 40)), (1, 1, 200, 128)], ids=str
)
@pytest.mark.grid
def test_output_and_gradients(shape, dtype, causal):
    assert_within_twice_pytorchs_error(operands(*shape, dtype), causal)


@masks
@halves
@pytest.mark.parametrize("shape", [(4, 2, 70, 64), ON_GPU((1, 1, 200, 128))], ids=str)
@pytest.mark.grid
def test_as_on_a_card_without_tma(shape, dtype, causal):
    assert_within_twice_pytorchs_error(operands(*shape, dtype), causal, tma=False)


@paths
@pytest.mark.parametrize("head_dim", [8, 256])
def test_the_smallest_and_largest_heads(head_dim, tma):
    assert_within_twice_pytorchs_error(operands(1, 1, 70, head_dim, torch.float16), True, tma)


def summed_in_order(a, b, dtype):
    terms = range(a.shape[-1])
    return sum(a[..., :, i, None].astype(dtype) * b[..., None, i, :].astype(dtype) for i in terms)


@dtypes
@pytest.mark.grid
def test_large_logits(dtype, monkeypatch):
    # The backward pass needs K·Qᵀ to round as Q·Kᵀ did, which the interpreter's BLAS may not.
    monkeypatch.setattr("numpy.matmul", summed_in_order)
    assert_within_twice_pytorchs_error(operands(6, 1, 50, 64, dtype, spread=100), True)


@halves
def test_logits_in_the_millions(dtype):
    q, k, v, _ = operands(2, 1, 50, 64, dtype, spread=1000)
    assert_near(
        attention(q, k * 1000, v, True), library(q.double(), (k * 1000).double(), v.double(), True)
    )


def test_heads_in_several_bands_and_a_short_last_one(monkeypatch):
    tensors = operands(4, 4, 70, 16, torch.float16)
    monkeypatch.setattr(_attention_blocks, "_BAND_BYTES", 3 * 2 * tensors[1][0, 0].nbytes)
    assert_within_twice_pytorchs_error(tensors, True)


@pytest.mark.gpu
@masks
@paths
@pytest.mark.parametrize("shape", [(8, 2, 3001, 64), (4, 4, 4096, 128)], ids=str)
def test_long_sequences(shape, tma, causal):
    assert_within_twice_pytorchs_error(operands(*shape, torch.bfloat16, spread=1), causal, tma)


@on_hopper
@masks
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 63, 8), torch.float16),
        ((7, 1, 193, 64), torch.float16),
        ((5, 5, 1025, 40), torch.bfloat16),
        ((3, 1, 81, 72), torch.float16),
        ((12, 2, 1409, 128), torch.bfloat16),
        ((2, 1, 321, 136), torch.float16),
        ((12, 3, 1000, 256), torch.bfloat16),
    ],
    ids=str,
)
def test_specialized_kernels_on_ragged_shapes(shape, dtype, causal):
    assert_within_twice_pytorchs_error(operands(*shape, dtype), causal, specialized=True)


@on_hopper
@masks
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("share", [1, 2, 6])
def test_every_order_of_the_sums_is_right_and_repeats(share, head_dim, causal, monkeypatch):
    monkeypatch.setattr(_attention_hopper, "shared_heads", lambda *sizes: share)
    monkeypatch.setattr(_attention_hopper, "_BAND_TOKENS", 3 * 900)
    monkeypatch.setattr(_attention_hopper, "_BAND_BYTES", 3 * 4 * 900 * head_dim)
    tensors = operands(24, 4, 900, head_dim, torch.bfloat16, spread=1)
    assert_within_twice_pytorchs_error(tensors, causal, specialized=True)
    first, *others = (passes(partial(attention, causal=causal), tensors) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)


@on_hopper
@pytest.mark.parametrize("head_dim", [64, 256])
def test_specialized_kernels_keep_large_logits_and_nans_to_their_own_head(head_dim):
    q, k, v, d_out = operands(2, 2, 300, head_dim, torch.bfloat16)
    exact = passes(library, [t[:, 1:].double() for t in (q.abs(), -8 * k.abs(), v, d_out)])
    q[:, 0] = k[:, 0] = v[:, 0] = torch.nan  # and in the other head every score is far below 0
    out, dq, _, dv = passes(attention, (q.abs(), -8 * k.abs(), v, d_out))
    assert_near(out[:, 1:], exact[0])
    assert_near(dv[:, 1:], exact[3])
    assert dq[:, 1:].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, LONG(torch.float16)], ids=str)
@pytest.mark.parametrize("head_dim", [LONG(64), 128, LONG(256)])
def test_specialized_kernels_compile_with_products_that_overlap(head_dim, dtype, monkeypatch):
    listings = []

    def compile_only(file, name, *arguments, **options):
        listings.append(launches.cuda_facts(file, name, (9, 0))["sass"])

    monkeypatch.setattr(_nvrtc, "launch", compile_only)
    q = torch.ones(1, 1, 70, head_dim, dtype=dtype)
    _attention_hopper.forward(True, q, q, q, None)
    _attention_hopper.gradients(True, q, q, q, q, q, torch.ones(1, 1, 70))
    with_products = [sass for sass in listings if "HGMMA" in sass]
    assert len(with_products) == (3 if head_dim == 256 else 2)
    for sass in with_products:  # short of registers, ptxas waits after every single wgmma
        assert sass.count("HGMMA") > 2 * sass.count("WARPGROUP.DEPBAR")


def test_heads_share_a_block_only_while_every_sm_has_work():
    def share(heads, group):
        return attention_plans.shared_heads(heads, group, 4096, 128, True, 132)

    assert [share(8, 8), share(4096, 8), share(4096, 7), share(4096, 1)] == [1, 8, 7, 1]


def test_the_specialized_backward_pass_is_counted_with_its_workspace():
    def cost(device, **given):
        sizes = {"batch": 64, "heads": 8, "kv_heads": 2, "seq": 1024, "direction": "backward"}
        return ATTENTION.cost(Case(ATTENTION.resolve(sizes | given, device), "cuda", device))

    h100, rows = catalogue.by_key("h100-sxm").as_device(), 64 * 8 * 1024
    narrow, wide = cost(h100), cost(h100, head_dim=256)
    # For each row: dQ, a quarter of a row of dK and of dV, its log-sum and δ, and dQ's fp32 sums.
    assert narrow.memory_bytes == rows * (256 + 128 + 8 + 512)
    assert wide.memory_bytes == rows * (512 + 256 + 8)
    assert narrow.executed_flops == narrow.flops
    assert wide.executed_flops == pytest.approx(wide.flops * 7 / 5)
    assert cost(local.find("cpu"), head_dim=128).flops == narrow.flops


@masks
@dtypes
def test_one_token_returns_its_value(dtype, causal):
    tensors = operands(1, 1, 1, 64, dtype)
    out, dq, dk, dv = passes(partial(attention, causal=causal), tensors)
    assert_near(out, tensors[2].double())
    assert_near(dv, tensors[3].double())
    assert max(dq.abs().max(), dk.abs().max()) < 10 * TOLERANCE[dtype]


def test_heads_that_tma_cannot_address_and_no_autograd():
    q, k, v, _ = operands(3, 1, 77, 13, torch.float16)
    assert_near(attention(q, k, v, True), library(q.double(), k.double(), v.double(), True))
    shifted = randn(1 + 77 * 64, dtype=torch.float16)[1:].view(1, 1, 77, 64)
    assert_near(attention(*[shifted] * 3), library(*[shifted.double()] * 3))


@masks
@halves
@pytest.mark.grid
def test_packed_sequences_attend_only_to_themselves(dtype, causal):
    lengths = [70, 1, 0, 29]

    def one_by_one(*qkv):
        pieces = zip(*(t.split(lengths, dim=2) for t in qkv), strict=True)
        return torch.cat([library(*each, causal) for each in pieces if each[0].numel()], dim=2)

    tensors = operands(2, 1, sum(lengths), 64, dtype, spread=1)
    packed = partial(attention, causal=causal, lengths=lengths)
    exact = passes(one_by_one, [tensor.double() for tensor in tensors])
    for own, expected in zip(passes(packed, tensors), exact, strict=True):
        assert_near(own, expected)
    for tensor in tensors:
        tensor[:, :, 70] = torch.nan
    for own, expected in zip(passes(packed, tensors), exact, strict=True):
        assert_near(own[:, :, :70], expected[:, :, :70])
        assert_near(own[:, :, 71:], expected[:, :, 71:])


def test_a_summed_output_and_one_leaf():
    q, k, v, _ = operands(2, 1, 20, 16, torch.float32)
    exact = v.double().requires_grad_()
    attention(q, k, v.requires_grad_()).sum().backward()
    library(q.double(), k.double(), exact).sum().backward()
    assert_near(v.grad, exact.grad)


def test_no_tokens():
    assert [t.numel() for t in passes(attention, operands(2, 1, 0, 16, torch.float16))] == [0] * 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: attention(randn(1, 3, 4, 16), *[randn(1, 2, 4, 16)] * 2), "divide heads"),
        (lambda: attention(randn(1, 1, 4, 16), *[randn(1, 1, 5, 16)] * 2), "kv_heads, seq"),
        (lambda: attention(*[randn(1, 1, 4, 512)] * 3), "head_dim ≤ 256"),
        (lambda: attention(*[randn(1, 1, 4, 16).double()] * 3), "got torch.float64"),
        (lambda: attention(*[randn(1, 1, 4, 16)] * 3, specialized=True), "fp16 or bf16"),
        (lambda: attention(*[randn(1, 1, 4, 16)] * 3, lengths=[1, 2]), "add up to 3"),
        (lambda: attention(*[randn(1, 1, 4, 16)] * 3, lengths=[5, -1]), "the least is -1"),
        (lambda: attention(*[randn(1, 1, 4, 16)] * 3, lengths=[1.5, 2.5]), "whole numbers"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
