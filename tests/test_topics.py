"""The topics' worked figures, their own terms, and their workloads where a CPU can run them."""

from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from helpers import finish, measured, point, predicted
from kernel_helpers import DEVICE, assert_near, dtypes, quiet, randn
from pretend_gpu import OFF_BY
from topic_helpers import takeaway
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from perfcore import sources
from perfcore.analysis.explain import caveats
from perfcore.costmodel.counts.access import blocks_touched, thread_intensity
from perfcore.costmodel.terms import Term, solve, total
from perfcore.experiments.columnar import break_even
from perfcore.experiments.registry import EXPERIMENTS
from perfcore.experiments.spec import Case, no_terms
from perfcore.experiments.sweeps import opening_points
from perfcore.hardware import local, power
from perfcore.kernels._running_sum import running_sum
from perfcore.kernels._sigmoids import sigmoids
from perfcore.measure.check import check
from perfcore.measure.point import measure
from perfcore.results.runs import COLUMNS
from perfcore.workloads import factory as workloads
from perfcore.workloads.base import WrongResultError

CPU = local.cpu()
TOPICS = {name: each for name, each in EXPERIMENTS.items() if each.page}


def on_cpu(experiment, **given):
    declared, params = EXPERIMENTS[experiment], point(experiment, CPU, **given).params
    cases = [Case(params, name, CPU) for name in declared.choose_variants() if name != "compiled"]
    variants = [case.variant for case in cases if not declared.why_unsupported(case)]
    results = measure(point(experiment, CPU, variants, **given), CPU, lambda stage: None)
    assert [result.reason for result in results] == [None] * len(variants) != []
    return {result.variant: result for result in results}


@pytest.mark.parametrize(
    ("variant", "dtype", "intensity"),
    [("axpy", "fp64", 1 / 12), ("relu", "fp32", 1 / 8), ("relu", "fp16", 1 / 4)],
)
def test_intensities_at_the_foot_of_the_roofline(variant, dtype, intensity):
    assert predicted("elementwise", variant, dtype=dtype).cost.intensity_flops_per_byte == intensity


def test_a_threads_intensity_in_fp16():
    k = 1000
    assert thread_intensity(1, 1, k, 2) == 2 * k / (2 * (2 * k + 1))
    assert thread_intensity(1, 2, k, 2) == 4 * k / (2 * (3 * k + 2))
    assert thread_intensity(2, 2, k, 2) == 8 * k / (2 * (4 * k + 4))


@pytest.mark.parametrize("stride", range(1, 20))
def test_sectors_are_those_of_the_addresses(stride):
    assert blocks_touched(32, 4 * stride, 32) == len(
        {4 * stride * lane // 32 for lane in range(32)}
    )


def test_eight_passes_against_five():
    rows = [predicted("sigmoids", name, elements=1000) for name in ("stored", "recomputed")]
    assert [row.cost.traffic_bytes / 4000 for row in rows] == [8, 5]


def test_a_small_mlp_scales_with_steps_and_layers_only():
    def ratio(**given):
        base_s = predicted("overhead", "eager").predicted_s
        return predicted("overhead", "eager", **given).predicted_s / base_s

    assert ratio(steps=8) == pytest.approx(4) and ratio(layers=16) == pytest.approx(4, rel=0.05)
    assert ratio(batch=1024) == ratio(width=1024) == pytest.approx(1)
    assert ratio(width=16384) > 5


def test_costs_are_solved_from_probes_that_share_terms():
    def terms(size):
        return [
            Term("call", "launch", 1, "call", 1.0, {}),
            Term("link", "memory", size, "B", 1.0, {}),
        ]

    probes = {"call": (terms(10), 5 + 10 * 0.01), "link": (terms(10_000), 5 + 10_000 * 0.01)}
    priced = solve(terms(2000), probes, "measured")
    assert total(priced).parts_s == pytest.approx({"launch": 5, "memory": 20, "compute": 0})
    assert solve(terms(1), {"link": (terms(10), 0.5)}, "measured")[1].each_s == 0


@pytest.mark.parametrize("name", TOPICS)
def test_no_probe_is_a_point_of_a_page(name):
    source, topic = sources.predicted("h100-sxm"), TOPICS[name]
    for axis in topic.axes:
        rows = source.predict(opening_points(topic, source.device, axis))
        assert not any(row.is_probe for row in rows)
        assert all(row.status == "ok" for row in source.predict(p for r in rows for p in r.probes))


@pytest.mark.parametrize("name", TOPICS)
def test_a_run_file_with_reordered_columns_can_tell_its_parameters(name):
    row = predicted(name, EXPERIMENTS[name].variants[0].name)
    assert row.record().keys() - COLUMNS == row.case.params.keys()


def test_probes_are_measured_first_and_replace_what_was_assumed(pretend):
    source = pretend().source
    measured(source, "ceilings")
    (before,) = source.predict([point("copies", source.device, ["pinned"])])
    row = measured(source, "copies")["pinned"]
    assert {each.origin for each in before.priced} == {"assumed"}
    assert {each.origin for each in row.priced} == {"measured"}
    assert row.predicted_s / before.predicted_s == pytest.approx(OFF_BY, rel=0.05)
    assert row.error < 0.05 and not row.to_json()["is_probe"]
    assert "probe" in [each.cause for each in caveats(source.rows(row.probes)[0])]


def test_a_contended_probe_prices_nothing(pretend):
    gpu = pretend()
    measured(gpu.source, "ceilings")
    gpu.changes = {"contended": True}
    assert "assumed" in [each.cause for each in caveats(measured(gpu.source, "copies")["pinned"])]


def test_a_takeaway_never_divides_a_measurement_by_a_prediction(pretend):
    source = pretend().source
    measured(source, "divergence", ["within_warp"])
    assert takeaway(source, "divergence")[0].origin.startswith("predicted")
    within, across = measured(source, "divergence").values()
    (found,) = takeaway(source, "divergence")
    assert (found.origin, found.figures["ratio"]) == ("measured", within.time_s / across.time_s)


@pytest.mark.parametrize(("power_w", "blamed"), [(180, False), (698, True)])
def test_the_power_limit_is_blamed_only_where_it_was_reached(pretend, power_w, blamed):
    gpu, topic = pretend(), TOPICS["power"]
    gpu.changes = {"details": {"power_w": power_w, "power_limit_w": 700}}
    points = opening_points(topic, gpu.device)[:2]
    finish(gpu.source.measure("test", gpu.source.rows(points)))
    assert (takeaway(gpu.source, "power")[0].cause == "capped") == blamed


@pytest.mark.parametrize("experiment", ["overhead", "checkpointing"])
def test_a_deep_narrow_mlp_passes_its_check_and_a_wrong_one_does_not(experiment):
    def checked(scale, **given):
        where = point(experiment, CPU, dtype="bf16", batch=32, **given)
        workload = workloads.build(experiment, Case(where.params, where.variants[0], CPU))
        output = workload.bind(inputs := workload.inputs())()
        (output if experiment == "overhead" else output[0]).mul_(scale)
        return check(workload, inputs, output)

    assert all(checked(1, layers=32, width=16) < 1 for _ in range(20))
    with pytest.raises(WrongResultError):
        checked(1.2, layers=4, width=64)


@pytest.mark.parametrize(
    ("ratios", "rows"),
    [((0.1, 0.5, 2), 10**2.5), ((2, 0.5, 2), 10**2.5), ((2, 3, 4), 10), ((2, 2, 0.9), None)],
)
def test_break_even(ratios, rows):
    assert break_even((10, 100, 1000), ratios) == pytest.approx(rows)


@pytest.mark.parametrize(
    ("experiment", "given"),
    [
        ("elementwise", {"elements": 1, "dtype": "fp64"}),
        ("elementwise", {"elements": 1001, "dtype": "bf16"}),
        ("overhead", {"steps": 1, "layers": 1, "batch": 1, "width": 1}),
        ("overhead", {"layers": 64, "batch": 3, "width": 64, "dtype": "fp16"}),
        ("overhead", {"batch": 8, "dtype": "bf16"}),
        ("sigmoids", {"elements": 1001, "dtype": "bf16"}),
        ("checkpointing", {"layers": 7, "segment": 3, "batch": 5, "width": 33}),
        ("checkpointing", {"batch": 16, "dtype": "bf16"}),
        ("checkpointing", {"layers": 128, "batch": 4, "width": 16, "dtype": "fp16"}),
        ("power", {"size": 33}),
        *(("columnar", {"op": op, "rows": 257}) for op in ("filter", "sort", "group_sum")),
    ],
)
def test_workloads_pass_their_checks(experiment, given):
    assert all(result.time_s > 0 for result in on_cpu(experiment, **given).values())


@pytest.mark.parametrize(
    ("experiment", "given", "within"),
    [
        ("precision", {"m": 64, "n": 64}, 0.1),
        ("accumulation", {"length": 128, "sums": 256}, 0.25),
        ("accumulation", {"length": 8192, "sums": 256}, 0.25),
    ],
)
def test_numerical_errors_are_as_predicted(experiment, given, within):
    declared = EXPERIMENTS[experiment]
    for name, result in on_cpu(experiment, **given).items():
        expected = declared.readings[0].of_case(Case(result.params, name, CPU))
        if (experiment, name) == ("precision", "fp32"):  # libraries sum in blocks, which errs less
            assert result.details["result_deviation"] < 1.1 * expected
        else:
            assert result.details["result_deviation"] == pytest.approx(expected, rel=within)


@pytest.mark.parametrize(
    ("experiment", "variant", "given"),
    [
        ("sigmoids", "eager", {"elements": 4096}),
        ("overhead", "eager", {"layers": 1}),
        ("overhead", "eager", {}),
        *(
            (
                "checkpointing",
                variant,
                {"layers": layers, "segment": 4, "batch": batch, "width": 64},
            )
            for variant in ("stored", "checkpointed")
            for layers, batch in ((16, 512), (10, 512), (1, 512), (8, 4))
        ),
    ],
)
def test_peak_memory_is_what_the_allocator_sees(experiment, variant, given):
    case = Case(point(experiment, CPU, **given).params, variant, CPU)
    workload = workloads.build(experiment, case)
    call = workload.bind(workload.inputs())
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak_bytes = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    assert EXPERIMENTS[experiment].cost(case).memory_bytes == pytest.approx(peak_bytes, rel=0.01)


@pytest.mark.parametrize("variant", ["stored", "checkpointed"])
def test_checkpointing_runs_the_kernels_that_its_cost_lists(variant):
    case = Case(point("checkpointing", CPU, layers=10, batch=4).params, variant, CPU)
    workload = workloads.build("checkpointing", case)
    call = workload.bind(workload.inputs())
    ran = []

    class Listening(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            ran.append(operator.overloadpacket.__name__)
            return operator(*arguments, **options or {})

    with Listening():
        call()
    ran = sum(name in ("mm", "gelu", "gelu_backward") for name in ran)
    assert ran == EXPERIMENTS["checkpointing"].cost(case).launches


@quiet
@dtypes
@pytest.mark.parametrize("store", [True, False])
def test_the_sigmoid_kernels(store, dtype):
    x, dy = 4 * randn(2500, dtype=dtype), randn(2500, dtype=dtype)
    y = (leaf := x.double().requires_grad_()).sigmoid().sigmoid().sigmoid()
    exact = y.detach(), *torch.autograd.grad(y, leaf, dy.double())
    for own, expected in zip(sigmoids(x, dy, store=store), exact, strict=True):
        assert_near(own, expected)


@dtypes
def test_the_running_sum_rounds_after_every_addition(dtype):
    x, expected = torch.rand(37, 300, device=DEVICE), torch.zeros(300, dtype=dtype)
    for row in x.cpu():
        expected += row
    assert torch.equal(running_sum(x, dtype).cpu(), expected)


@pytest.mark.parametrize("has_counter", [True, False])
def test_power_is_taken_between_steps_of_the_energy_counter(monkeypatch, has_counter):
    """A card at 600 W, whose counter moves every 100 ms and whose sensor lags at 450 W."""
    clock = SimpleNamespace(now_ms=1030)

    def wait(pause_s):
        clock.now_ms += 5
        return clock.now_ms > 1990

    def ask(name, *arguments):
        energy_mj = 600 * (clock.now_ms // 100 * 100) if has_counter else None
        return energy_mj if name == "TotalEnergyConsumption" else 1500

    monkeypatch.setattr(power, "handles", lambda device: SimpleNamespace(card=1))
    monkeypatch.setattr(power, "ask", ask)
    monkeypatch.setattr(power, "watts", lambda name, card: 450 if name == "PowerUsage" else 700)
    monkeypatch.setattr(power, "time", SimpleNamespace(perf_counter=lambda: clock.now_ms / 1e3))
    meter = power.Meter(CPU)
    meter._stop = SimpleNamespace(wait=wait, set=lambda: None)
    with meter:
        pass
    watts = 600 if has_counter else 450
    expected = {"clock_hz": 1.5e9, "power_w": watts, "energy_j": watts / 100, "power_limit_w": 700}
    assert meter.readings(0.01) == pytest.approx(expected)


def test_a_meter_without_nvml_reads_nothing():
    with power.Meter(CPU) as meter:
        pass
    assert meter.readings(1.0) == {}


@pytest.mark.gpu
@pytest.mark.alone
def test_on_a_card_sustained_load_is_metered():
    source = sources.live(local.find("cuda:0"))
    points = [replace(point("power", source.device), load="sustained")]
    finish(source.measure("test", source.rows(points), again=True))
    random, zeros = (row.measurement.details for row in source.rows(points))
    assert 0 < zeros["power_w"] < random["power_w"] < 1.1 * random["power_limit_w"]
    assert zeros["clock_hz"] >= random["clock_hz"] and zeros["energy_j"] < random["energy_j"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",  # a probe that shared the card is not used
    [
        pytest.param(name, marks=[] if each.terms is no_terms else pytest.mark.alone)
        for name, each in TOPICS.items()
    ],
)
def test_on_a_card_each_default_is_checked_timed_and_read(name):
    source = sources.live(local.find("cuda:0"))
    rows = [row for row in measured(source, name).values() if row.measurable]
    assert [row.reason for row in rows] == [None] * len(rows) != []
    assert not any(each.term.probe and each.origin == "assumed" for r in rows for each in r.priced)
    for reading in (each for each in rows[0].experiment.readings if each.of_time or each.of_case):
        assert None not in [reading.measured(row) for row in rows]
