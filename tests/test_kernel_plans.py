"""The CUDA C++ matmul for Hopper, and the rules that choose its plan."""

from random import Random

import pytest
import torch
from kernel_helpers import assert_near, on_hopper, randn
from test_thread_kernels import machine_code

from perfcore.analysis import mixes
from perfcore.hardware import local
from perfcore.kernels._matmul_hopper import kernel_name
from perfcore.kernels.matmul import matmul
from perfcore.kernels.plans import RULES, STEP, Plan, best_plan, layout, plans
from perfcore.measure.green_context import on_sms


def operands(m, n, k, layout="nt", dtype=torch.bfloat16):
    b = randn(n, k, dtype=dtype).T if layout == "nt" else randn(k, n, dtype=dtype)
    return randn(m, k, dtype=dtype), b


def assert_right_and_repeatable(a, b, **options):
    """Element by element: a norm would hide one wrong row among thousands."""
    expected = a.double() @ b.double()
    torch.full(expected.shape, torch.nan, dtype=a.dtype, device=a.device)  # in the next block
    product = matmul(a, b, **options)
    torch.testing.assert_close(product.double(), expected, rtol=2**-8, atol=1e-3 * len(b) ** 0.5)
    assert torch.equal(product, matmul(a, b, **options))


@pytest.mark.parametrize(
    ("shape", "tile", "splits"),
    [
        ((8, 768, 4096), (16, 64), True),
        ((8, 8192, 768), (16, 64), False),
        ((1536, 1536, 1536), (144, 128), False),  # 132 tiles on 132 SMs
        ((4096, 4096, 4096), (256, 128), False),
    ],
)
def test_the_rule_fills_an_h100(shape, tile, splits):
    plan = best_plan("split_k", shape, True, 132)
    assert (plan.tile, plan.split > 1) == (tile, splits)


@pytest.mark.parametrize(
    ("plan", "shape", "band"),
    [
        (Plan(64, 128, wide=2), (1472, 704, 3072), 1),
        (Plan(128, 64, high=2), (1024, 1024, 7168), 16),
        (Plan(64, 128, wide=2), (2048, 4096, 3072), 8),  # several waves
    ],
)
def test_neighbours_in_one_wave_share_the_operand_that_they_load_more_of(plan, shape, band):
    assert layout(plan, shape, 132).band == band


def test_every_plan_fits_an_sm_and_covers_its_product():
    rng = Random(0)
    for _case in range(150):
        shape = _, n, k = tuple(mixes.size(rng, 1, 20000, rng.choice((1, 8))) for _ in range(3))
        sms, transposed = rng.choice((1, 8, 114, 132)), rng.random() < 0.5
        offered = [*plans(rng.choice(RULES), shape, transposed, sms)]
        assert offered
        for plan in offered:
            laid = layout(plan, shape, sms)
            assert plan.swapped or (transposed and n % 8 == 0 and plan.split == 1)
            assert plan.stages >= 4 and plan.resident * (plan.shared_bytes + 1024) <= 228 * 1024
            assert plan.split == 1 or 4 * plan.cols * (plan.rows + 4) < plan.shared_bytes - 256
            assert (laid.parts - 1) * laid.part_steps < k / STEP <= laid.parts * laid.part_steps
            assert plan.pair * laid.parts * laid.clusters <= sms
            last_row = min((laid.down * plan.high - 1) * plan.rows, laid.last_row)
            last_col = min((laid.across * plan.wide - 1) * plan.cols, laid.last_col)
            assert last_row + plan.rows >= laid.rows and last_col + plan.cols >= laid.cols


@pytest.mark.parametrize(
    "name",
    [
        kernel_name("bf16", Plan(192, 192), True, False),  # these two need the most registers
        kernel_name("fp16", Plan(128, 256), False, True),
        kernel_name("bf16", Plan(128, 32, split=2, resident=2), True, False),
    ],
)
def test_the_tensor_cores_run_unbroken_and_nothing_spills(name, tmp_path):
    code = "\n".join(map(str, machine_code("_matmul_hopper.cu", name, (9, 0), tmp_path)))
    # Where ptxas cannot prove an overlap safe, it waits after each of a step's four instructions.
    assert [code.count(each) for each in ("HGMMA", "WARPGROUP.DEPBAR", "STL")] == [4, 2, 0]


@on_hopper
@pytest.mark.parametrize(
    "plan",
    [
        Plan(64, 16, resident=2),
        Plan(128, 256, high=2),
        Plan(128, 208, wide=2),
        Plan(192, 160, wide=2),
        Plan(64, 16, split=3, in_cluster=True),
        Plan(128, 128, high=2, split=4, in_cluster=True),
        Plan(192, 128, wide=2, split=5),
    ],
    ids=str,
)
@pytest.mark.parametrize(("layout", "n"), [("nt", 1000), ("nn", 1003)])
def test_each_kind_of_plan_on_ragged_shapes(plan, layout, n):
    """On six SMs, so that a block takes several tiles, and with fewer steps than chunks."""
    for m, k in ((531, 1093), (3, 72), (plan.cols - 1, 640)):
        assert_right_and_repeatable(*operands(m, n, k, layout), plan=plan, sms=6)


@on_hopper
@pytest.mark.parametrize("plan", [Plan(128, 144, False, high=2), Plan(64, 48, False, wide=2)])
def test_an_unswapped_plan(plan):
    for shape in ((531, 1000, 1093), (3, 8, 72)):
        assert_right_and_repeatable(*operands(*shape, dtype=torch.float16), plan=plan, sms=6)
    with pytest.raises(ValueError, match="only a swapped plan"):
        matmul(*operands(8, 9, 8), plan=plan)


@on_hopper
def test_the_rules_own_choices():
    rng = Random(1)
    for mix in (mixes.llm, mixes.aligned, mixes.ragged) * 5:
        assert_right_and_repeatable(*operands(*mix(rng).values()))


@on_hopper
def test_clusters_launch_on_a_stream_with_few_sms():
    a, b = operands(8, 64, 8192)
    with on_sms(8, local.find()):
        assert_right_and_repeatable(a, b, sms=8)


@on_hopper
@pytest.mark.parametrize(("m", "width"), [(8, 2048), (256, 1001), (2048, 2048)])
def test_a_chain_of_overlapped_launches_waits_for_each_result(m, width):
    """In graphs on two streams at once. Each product reads the last, and reuses its memory."""
    inputs = randn(2, m, width, dtype=torch.bfloat16)
    weight = (randn(width, width) / width**0.5).bfloat16().T

    def chain(x, between=lambda: None):
        for _ in range(6):
            x = matmul(x, weight)
            between()
        return x

    expected = [chain(x, torch.cuda.synchronize) for x in inputs]
    assert_near(matmul(inputs[0], weight), inputs[0].double() @ weight.double())
    assert torch.equal(chain(inputs[0]), expected[0])
    graphs, products = [torch.cuda.CUDAGraph() for _ in inputs], []
    for graph, x in zip(graphs, inputs, strict=True):
        with torch.cuda.graph(graph):
            products.append(chain(x))
    streams = [torch.cuda.Stream() for _ in inputs]
    for turn in range(1, 21):
        inputs.mul_(2)  # exactly, so that anything left from the last replay would show
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for product, first in zip(products, expected, strict=True):
            assert torch.equal(product, first * 2**turn)
