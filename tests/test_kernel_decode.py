import pytest
import torch
import torch.nn.functional as F
from kernel_helpers import DEVICE, assert_near, dtypes, quiet, randn

from perfcore.kernels import decode
from perfcore.kernels.decode import decode_attention
from perfcore.kernels.splits import decode_splits

pytestmark = quiet


def operands(batch, heads, kv_heads, context, head_dim, dtype=torch.float16):
    cache = (randn(batch, kv_heads, context, head_dim, dtype=dtype) for _ in "kv")
    return randn(batch, heads, head_dim, dtype=dtype) * 4, *cache


def exact(q, k, v):
    tensors = (q[:, :, None].double(), k.double(), v.double())
    return F.scaled_dot_product_attention(*tensors, enable_gqa=True)[:, :, 0]


def indices(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def into_pages(k, v, page_size):
    """The same caches as shuffled pools, and the table that finds them."""
    order = torch.randperm(len(k) * k.shape[2] // page_size, device=DEVICE)
    pools = [t.unflatten(2, (-1, page_size)).transpose(1, 2).flatten(0, 1)[order] for t in (k, v)]
    return *pools, order.argsort().view(len(k), -1)


@dtypes
@pytest.mark.parametrize(
    "shape",
    [(1, 1, 1, 1, 64), (1, 4, 1, 1100, 128), (2, 40, 2, 300, 40), (1, 2, 1, 600, 256)],
    ids=str,
)
def test_a_contiguous_cache(shape, dtype):
    q, k, v = operands(*shape, dtype)
    assert_near(decode_attention(q, k, v), exact(q, k, v))
    assert_near(decode_attention(q * 50, k, v), exact(q * 50, k, v))


def test_the_blocks_of_other_cards(monkeypatch):
    monkeypatch.setattr(decode, "hardware", lambda tensor: (108, (8, 0)))
    q, k, v = operands(2, 4, 2, 608, 128)
    *pools, pages = into_pages(k, v, 16)
    assert_near(decode_attention(q, k, v), exact(q, k, v))
    assert_near(decode_attention(q, *pools, pages=pages), exact(q, k, v))


def test_strided_caches():
    q, k, v = operands(2, 4, 2, 400, 64)
    by_token = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in (k, v)]
    for cache in ((k[:, :, :333], v[:, :, :333]), by_token, (k, by_token[1])):
        assert_near(decode_attention(q, *cache), exact(q, *cache))


@dtypes
@pytest.mark.parametrize("page_size", [None, 1, 16, 48])
def test_what_lies_past_a_length_is_never_read(page_size, dtype):
    lengths = [1056, 300, 1, 0, 129]
    q, k, v = operands(5, 4, 1, 1056, 64, dtype)
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = torch.nan
    *cache, pages = into_pages(k, v, page_size) if page_size else (k, v, None)
    if page_size:
        pages[2, 1:] = -1
    out = decode_attention(q, *cache, indices(lengths), pages=pages)
    for row, length in enumerate(lengths):
        filled = (t[row : row + 1, :, :length] for t in (k, v))
        assert_near(out[row], exact(q[row : row + 1], *filled)[0])


@pytest.mark.parametrize("context", [64, 1024])
def test_a_length_or_page_out_of_range_gives_nan_for_that_sequence(context):
    q, k, v = operands(5, 2, 1, context, 64)
    *pools, pages = into_pages(k, v, 16)
    pages[3, 1], pages[4, -1] = -1, 2**40
    lengths = indices([context, context + 1, -1, context, context])
    out = decode_attention(q, *pools, lengths, pages=pages)
    assert_near(out[0], exact(q, k, v)[0])
    assert out[1:].isnan().all()


@pytest.mark.gpu
def test_a_graph_follows_the_lengths():
    (q, k, v), lengths = operands(1, 4, 1, 4096, 64), indices([4096])
    decode_attention(q, k, v, lengths)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = decode_attention(q, k, v, lengths)
    lengths.fill_(777)
    graph.replay()
    assert_near(out, exact(q, k[:, :, :777], v[:, :, :777]))


@pytest.mark.parametrize(
    ("batch", "context", "splits"),
    [(1, 100, 1), (1, 4096, 16), (16, 4096, 1), (17, 4096, 5), (38, 768, 1)],
)
def test_splits_fill_the_sms_unless_they_get_too_short(batch, context, splits):
    assert decode_splits(batch, 32, 8, context, 132) == splits


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: decode_attention(*[randn(1, 1, 4, 16)] * 3), r"q as \(batch, heads, head_dim"),
        (lambda: decode_attention(*operands(1, 3, 2, 4, 16)), "divide heads"),
        (lambda: decode_attention(*operands(1, 1, 1, 4, 512)), "head_dim ≤ 256"),
        (lambda: decode_attention(*operands(2, 1, 1, 4, 16), [4, 4]), "lengths as a 1-D tensor"),
        (lambda: decode_attention(*operands(2, 1, 1, 4, 16), indices([4])), "each of the 2"),
        (lambda: decode_attention(*operands(1, 1, 1, 4, 16), pages=randn(1, 1)), "int32 or int64"),
    ],
)
def test_unsupported_input_is_refused_with_the_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
