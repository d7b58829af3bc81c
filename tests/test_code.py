"""`--code`, its scripts and the Code section. All share one child process."""

import ast
import json
import os
import runpy
import sys
import threading
from dataclasses import replace

import pytest
import torch
from helpers import finish, measured, point, predicted
from kernel_helpers import quiet
from page_helpers import charts, press, visit
from plugin_helpers import EXAMPLE

import perfcore
from perfcore import sources
from perfcore.analysis.code import findings, instructions, profiled
from perfcore.analysis.code.listing import CUDA, TRITON, Code, Kernel
from perfcore.cli.main import main
from perfcore.experiments import registry, timed_code
from perfcore.hardware import host, local
from perfcore.measure.check import check
from perfcore.measure.code import syntax
from perfcore.plugins import files
from perfcore.processes.child import ChildDiedError
from perfcore.runner import code_reader
from perfcore.ui.frame.code_view import wave_cells
from perfcore.workloads import factory

H100 = sources.predicted("h100-sxm").device
LONG, ALONE = pytest.mark.long, pytest.mark.alone
PLUGIN = """
import ctypes
import torch, triton, triton.language as tl
import perfcore

@perfcore.experiment
def twice(n=perfcore.param(3000, low=2), dtype=torch.float32):
    return torch.randn(n, dtype=dtype)

@twice.reference
def plain(x):
    return x * 2

@triton.autotune([triton.Config({"BLOCK": b}, num_warps=2) for b in (512, 1024)], key=["n"])
@triton.jit
def double(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) * 2, at < n)

@twice.variant
def tuned(x):
    y = torch.empty_like(x)
    double[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y, len(x))
    return y

twice.variant(lambda x, *, n: x + x[:n], name="added")

@twice.variant(name="once_more")
@lambda function: lambda x: function(x) + x
@twice.variant(name="once")
def _(x):
    return x.clone()

@twice.variant(gpu_only=True)
def uneven(x):
    double.fn[(1,)](x, x, len(x), BLOCK=1000)

@twice.variant(gpu_only=True)
def crashes(x):
    return ctypes.string_at(x.data_ptr(), 8)
"""


def code_of(experiment, variant, gpu="h100-sxm", /, **given):
    return code_reader.read(predicted(experiment, variant, gpu, **given))


def loaded(script, tmp_path, monkeypatch, device="cpu", name="script", stem="script"):
    """Its globals, once it has run with nothing but torch, Triton, NumPy and cuda-core."""
    nodes = list(ast.walk(ast.parse(script)))
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = {"torch", "triton", "numpy", "cuda", *sys.stdlib_module_names}
    assert {module.partition(".")[0] for module in modules} <= allowed
    (path := tmp_path / f"{stem}.py").write_text(script)
    monkeypatch.setattr(sys, "argv", [str(path), device])
    return runpy.run_path(str(path), run_name=name)


@pytest.fixture
def codes(capsys):
    def run(*words):
        assert main([*map(str, words), "--code", "--json"]) == 0
        return {row["variant"]: row["code"] for row in json.loads(capsys.readouterr().out)["rows"]}

    yield run
    files.refresh([])


@pytest.fixture(autouse=True)
def one_child(monkeypatch):
    """A command would end it."""
    monkeypatch.setattr(code_reader, "close", lambda: None)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("\t@%p1 ld.global.v4.b32 { %r1, %r2, %r3, %r4 }, [ %rd1 + 0 ];", "global load"),
        ("\tld.global.nc.L1::no_allocate.u32 %r1, [%rd2];", "global load"),
        ("\tcp.async.cg.shared.global [ %r9 + 0 ], [ %rd4 + 0 ], 0x10, %r8;", "global load"),
        (
            "@%p3 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%rd1], [%r2];",
            "global store",
        ),
        ("\twgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {%r1}, %rd1;", "tensor core"),
        ("\twgmma.fence.sync.aligned;", "other"),
        ("\tcp.async.wait_group 2;", "other"),
        ("\tld.param.u64 %rd1, [kernel_param_0];", "other"),
        ("\t.reg .b32 %r<10>;", None),
        ("\t// ld.global.u32 %r1;", None),
        ("/*0130*/ @!P0 LDG.E.128 R8, desc[UR4][R14.64] ;", "global load"),
        ("/*0140*/ LDGDEPBAR ;", "other"),
        ("/*0000*/ LDC R1, c[0x0][0x28] ;", "other"),
        ("/*0150*/ HFMA2.MMA R2, -RZ, RZ, 0, 0 ;", "other"),
        ("/*0160*/ REDUX UR4, R2 ;", "other"),
        ("/*0170*/ HGMMA.64x256x16.F32.BF16 R24, gdesc[UR4], R24 ;", "tensor core"),
        ("/*0180*/ STL.64 [R1+0x8], R4 ;", "local memory"),
        ("/*0190*/ LDSM.16.M88.4 R4, [R2] ;", "shared load"),
    ],
)
def test_instructions_are_told_apart(line, kind):
    assert instructions.marked(line) == [(kind, line)]


def test_gelu_from_source_to_sass(codes):
    found = codes("predict", "fusion", "elements=1Mi", "--gpu", "h100-sxm")
    eager, compiled, triton, cuda = (found[n] for n in ("eager", "compiled", "triton", "cuda"))
    written = timed_code.excerpt("workloads/fusion.py", "_gelu").text
    assert written in eager["source"] and written in compiled["source"]
    assert eager["operators"] == {"aten::mul": 6, "aten::add": 2, "aten::tanh": 1}
    assert eager["ptx"] is eager["generated"] is triton["generated"] is None
    assert "gelu(*inputs, approximate='tanh')" in found["builtin"]["source"]
    assert timed_code.excerpt("kernels/gelu.py", "_gelu_kernel").text in triton["source"]
    assert "libdevice.tanh" in compiled["generated"] and not compiled["operators"]
    assert "__global__ void gelu_kernel" in cuda["source"]
    assert all(
        ".target sm_90" in each["ptx"] and not each["notes"] for each in (compiled, triton, cuda)
    )
    (kernel,) = triton["kernels"]  # 32 bytes a thread, in two loads
    assert (kernel["grid"], kernel["threads"], kernel["spill_bytes"]) == ([512, 1, 1], 128, 0)
    assert kernel["waves"] == 512 / 132 / kernel["blocks_per_sm"]
    for listing in (kernel["ptx_instructions"], kernel["sass_instructions"]):
        assert (listing["global load"], listing["global store"], listing["tensor core"]) == (
            2,
            2,
            0,
        )


def test_the_kernel_is_the_one_that_the_card_gets(codes):
    given = "predict", "matmul", "m=1792", "n=1792", "k=1792", "--variants", "triton_128x256"
    (ampere,) = codes(*given, "--gpu", "a100-sxm-40gb").values()
    (kernel,) = ampere["kernels"]
    assert (kernel["grid"], kernel["shared_bytes"]) == ([98, 1, 1], 2 * (128 + 256) * 64 * 2)
    assert (kernel["blocks_per_sm"], kernel["waves"]) == (1, 98 / 108)
    each_warp = 128 * 256 * 64 // (16 * 8 * 16) // (kernel["threads"] // 32)
    assert kernel["ptx_instructions"]["tensor core"] == each_warp
    assert kernel["sass_instructions"]["tensor core"] == each_warp
    script = ast.parse(ampere["script"])  # holds neither Hopper's path nor the padding
    jitted = [node.name for node in script.body if getattr(node, "decorator_list", None)]
    assert [name for name in jitted if name.endswith("_kernel")] == [kernel["name"]]
    assert len(ampere["script"].splitlines()) < 150


def test_rows_of_whole_vectors_are_loaded_wide_without_tma():
    (kernel,) = code_of("matmul", "triton", "a100-sxm-40gb", n=4104, k=4104).kernels
    assert "cp.async.cg" in kernel.ptx and "global.b16" not in kernel.ptx


@LONG
def test_hopper_gets_its_own_path_on_as_many_sms_as_are_asked_for(codes):
    (hopper,) = codes("predict", "matmul", "sms=64", "--variants", "triton").values()
    assert "wgmma.mma_async" in hopper["ptx"] and "UTMALDG" in hopper["sass"]
    assert hopper["kernels"][0]["waves"] == 1 and "num_sms=64" in hopper["script"]
    assert compile(hopper["script"], "script.py", "exec")


@LONG
@pytest.mark.parametrize("gpu", ["h100-sxm", "h200-sxm"])
def test_the_kernels_are_those_that_were_profiled_on_the_card(gpu):
    source = sources.RecordedSource(gpu)
    profiles = [p for p in source.profiles("fusion").values() if p.kernels]
    for profile in (p for p in profiles if p.variant in ("triton", "cuda", "compiled")):
        (row,) = source.rows([point("fusion", source.device, [profile.variant], **profile.params)])
        own = code_reader.read(row).kernels
        assert len(own) == len(profile.kernels)
        # Another version of Inductor names its kernels, and splits rows, in its own way.
        if profile.variant != "compiled" or profile.params["op"] == "gelu":
            assert [list(kernel.grid) for kernel in own] == profile.grids


def test_a_librarys_kernels_come_from_the_profile():
    source = sources.RecordedSource("h100-sxm")
    profile = next(p for p in source.profiles("profiler").values() if p.params["op"] == "add")
    (row,) = source.rows([point("profiler", source.device, **profile.params)])
    (kernel,) = code_reader.read(row).kernels
    seen = next(e for e in json.loads(profile.trace)["traceEvents"] if e.get("cat") == "kernel")
    assert (kernel.name, [*kernel.grid], kernel.ptx) == (seen["name"], seen["args"]["grid"], None)
    assert kernel.registers == seen["args"]["registers per thread"] and kernel.occupancy(H100)
    assert profiled.kernels(replace(profile, blocks=None))[0].occupancy(H100) is None


def test_run_on_the_cpu(codes, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("perfcore.cli.jobs.measure_ceilings", lambda *_: None)
    given = ["run", "fusion", "elements=4096", "--variants", "eager,triton", "--device", "cpu"]
    found = codes(*given, "--out", tmp_path / "run.json")
    assert "torch.tanh" in found["eager"]["source"] and found["eager"]["ptx"] is None
    assert "tl.load" in found["triton"]["source"] and found["triton"]["ptx"] is None
    assert main(["compare", *[str(tmp_path / "run.json")] * 2]) == 0
    assert main(["predict", "fusion", "elements=1Mi", "--code", "--gpu", "h100-sxm"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("torch.tanh", "libdevice.tanh", "gelu_kernel<bf16>"))
    assert main(["predict", "matmul", "m=1:300:1", "--code"]) == 2


def test_on_the_cpu_a_tile_for_16_bit_types_has_its_source():
    source = sources.live(local.find("cpu"))
    (row,) = source.predict([point("matmul", source.device, ["triton_128x256"], dtype="fp32")])
    code = code_reader.read(row)
    assert "tl.dot" in code.source and not (code.kernels or code.script)


@LONG
@pytest.mark.cold
def test_the_cpus_generated_code_is_what_torch_compile_runs():
    from torch._inductor import config
    from torch._inductor.utils import run_and_get_code

    code_reader._BUILT_IN.rest()
    source = sources.live(local.find("cpu"))
    (row,) = source.predict([point("fusion", source.device, ["compiled"], op="softmax")])
    workload = factory.build("fusion", row.case)
    with config.patch({"cpp.threads": host.timing_threads(torch.get_num_threads())}):
        _, (real,) = run_and_get_code(workload.bind(workload.inputs()))
    own = code_reader.read(row).generated
    assert "vec_reduce_all" in own and own.splitlines()[1:] == real.splitlines()[1:]


def test_a_plugin(codes, tmp_path, monkeypatch):
    (path := tmp_path / "twice.py").write_text(PLUGIN)
    variants = "plain,tuned,added,once,once_more,uneven"
    found = codes("predict", "twice", "--plugin", path, "--variants", variants, "--gpu", "h100-sxm")
    (kernel,) = found["tuned"]["kernels"]
    assert (kernel["grid"], kernel["threads"]) == ([6, 1, 1], 64) and kernel["note"]
    assert "def double" in found["tuned"]["source"] and "double" not in found["plain"]["script"]
    assert "def double" in found["uneven"]["source"] and "power of 2" in found["uneven"]["notes"][0]
    assert "--plugin twice.py" in found["plain"]["script"]
    for variant, factor in {"plain": 2, "added": 2, "once": 1, "once_more": 2}.items():
        script = loaded(found[variant]["script"], tmp_path, monkeypatch)
        (x,) = inputs = script["inputs"]()
        assert len(x) == 3000 and script["bind"](inputs)().equal(factor * x)


@LONG
def test_a_variant_that_kills_the_child_keeps_its_source(codes, tmp_path):
    (path := tmp_path / "twice.py").write_text(PLUGIN.replace("data_ptr()", "data_ptr() + 8"))
    found = codes("predict", "twice", "--plugin", path, "--variants", "crashes,plain")
    assert "signal 11" in found["crashes"]["notes"][0] and "string_at" in found["crashes"]["source"]
    assert found["plain"]["operators"] == {"aten::mul": 1}


@LONG
@quiet
def test_the_examples_script_runs_from_python(tmp_path, monkeypatch, capsys):
    given = {"rows": 4, "width": 300, "dtype": "fp32", "variants": "fused"}
    (code,) = perfcore.predict("swiglu", plugin=EXAMPLE, gpu="h100-sxm", **given).code()
    files.refresh([])
    script = loaded(code["script"], tmp_path, monkeypatch, str(local.find().address))
    gate, up = inputs = script["inputs"]()
    assert script["bind"](inputs)().allclose(gate * gate.sigmoid() * up, atol=1e-5)


# Small enough for Triton's interpreter. Other experiments take their defaults for a CPU.
SMALL = {
    "matmul": {"m": 130, "n": 72, "k": 41, "dtype": "fp16"},
    "attention": {"batch": 1, "heads": 2, "kv_heads": 1, "seq": 70, "head_dim": 16},
    "decode": {"batch": 1, "heads": 2, "kv_heads": 1, "context": 300, "head_dim": 16},
    "linear": {"tokens": 2, "n": 32, "k": 256},
    "precision": {"m": 16, "n": 32, "k": 256},
    "fusion": {"elements": 5000, "width": 50},
    "sigmoids": {"elements": 5000},
    "accumulation": {"length": 64, "sums": 64},
    "ceilings": {"size": 64, "elements": 4096},
}
SECOND = [
    ("attention", {"direction": "backward"}),
    ("linear", {"tokens": 40}),
    ("matmul", {"dtype": "fp32"}),
    *(("fusion", {"op": op}) for op in ("sincos", "softmax", "rmsnorm")),
    *(("profiler", {"op": op}) for op in registry.find("profiler").param("op").choices),
    *(("columnar", {"op": op}) for op in ("sort", "filter", "group_sum")),
    *((name, {}) for name in registry.EXPERIMENTS),
]
SAMPLE = {("fusion", "triton"), ("checkpointing", "checkpointed"), ("attention", "naive")}
SAMPLE |= {("attention", "cuda")}
NO_SCRIPT = {"latency", "collectives", "generate", "kv_cache", "train_step"}
IN_CUDA = {"working_set", "coalescing", "tiling", "divergence"}


def every_case():
    for name, more in SECOND:
        for variant in registry.find(name).variants:
            own = [] if (name, variant.name) in SAMPLE and not more else [LONG]
            label = "-".join([name, variant.name, *map(str, more.values())])
            yield pytest.param(name, variant.name, more, marks=own, id=label)


@quiet
@pytest.mark.parametrize(("name", "variant", "more"), list(every_case()))
def test_a_script_gives_the_right_result(name, variant, more, tmp_path, monkeypatch):
    experiment, cpu = registry.find(name), local.find("cpu")
    if local.gpus():
        pytest.skip("the interpreter is off, and the next test runs them on the card")
    given = (
        {} if name in NO_SCRIPT | IN_CUDA else experiment.resolve(SMALL.get(name, {}) | more, cpu)
    )
    row = predicted(name, variant, **given)
    code = code_reader.read(row)
    if row.status == "unsupported" or (experiment.cannot_run(row.case) and not code.source):
        assert code.why_no_script and code.notes and code.source is None
        return
    assert code.source and not any("could not" in note for note in code.notes)
    assert bool(code.why_no_script) == (name in NO_SCRIPT) != bool(code.script)
    if not code.script:
        return
    script = loaded(code.script, tmp_path, monkeypatch)
    if in_cuda := [kernel.name for kernel in code.kernels if kernel.origin == CUDA]:
        files = {path.name: path.read_text() for path in script["CUDA_FOLDER"].glob("*.cu")}
        file = next(file for file, text in files.items() if in_cuda[0].split("<")[0] in text)
        assert script["compiled"](file, in_cuda[0], (9, 0)).code
        launch = script["_configuration"](6, 64, 0, 2, False, 0)
        assert (launch.gridDimX, launch.blockDimX) == (6, 64)
        return
    on_a_card_only = ("torch_int4", "cudnn", "fp8", "pinned", "gpu_transfer")
    in_bf16 = code.kernels and (variant == "bf16" or name == "precision")
    if variant in on_a_card_only or in_bf16:  # which the interpreter computes wrongly
        return
    inputs = script["inputs"]()
    workload = factory.build(name, row.case._replace(device=cpu))
    check(workload, inputs, script["bind"](inputs)())


@pytest.mark.parametrize(
    ("name", "variant", "given"),
    [
        ("attention", "cuda", {"batch": 1, "seq": 100, "head_dim": 64}),
        pytest.param("attention", "cuda", {"seq": 100, "direction": "backward"}, marks=LONG),
        pytest.param("matmul", "cuda", {"m": 129, "n": 1001, "k": 1003}, marks=LONG),
        pytest.param("linear", "int4", {"tokens": 7, "n": 100, "k": 1001}, marks=LONG),
    ],
)
def test_a_script_launches_hoppers_kernels(name, variant, given, tmp_path, monkeypatch):
    code, launched = code_of(name, variant, **given), []
    script = loaded(code.script, tmp_path, monkeypatch)["bind"].__globals__
    script["launch"] = lambda file, kernel, *_, **__: launched.append(kernel)
    call = script["bind"](script["inputs"]())
    launched.clear()
    call()
    assert launched == [kernel.name for kernel in code.kernels] != []


def test_a_script_prints_its_time(tmp_path, monkeypatch, capsys):
    script = code_of("elementwise", "relu", elements=1000).script
    made, randn = [], torch.randn
    monkeypatch.setattr(torch, "randn", lambda *a, **k: made.append(a) or randn(*a, **k))
    loaded(script, tmp_path, monkeypatch, name="__main__")
    assert len(made) == 2  # one x and y: only a GPU rotates its inputs
    assert float(capsys.readouterr().out.split()[0].replace(",", "")) > 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("matmul", "attention", "fusion") else [LONG, ALONE])
        for name in sorted(registry.EXPERIMENTS.keys() - NO_SCRIPT)
    ],
)
def test_on_the_card_the_kernels_are_the_profiled_ones_and_a_script_runs(
    name, tmp_path, monkeypatch, capsys
):
    source = sources.live(local.find())
    rows = [row for row in measured(source, name).values() if row.time_s]
    finish(source.profile("test", rows))
    for row in source.rows([point(name, source.device, [row.variant for row in rows])]):
        code, seen = code_reader.read(row), profiled.kernels(row.profile)
        for kernel in (kernel for kernel in code.kernels if kernel.ptx):
            ran = {(k.grid, k.threads, k.registers, k.shared_bytes) for k in seen}
            own = kernel.grid, kernel.threads, kernel.registers, kernel.shared_bytes
            assert own in ran or (kernel.note and kernel.grid in {k.grid for k in seen})
        if code.script:
            with torch.cuda.stream(torch.cuda.current_stream()):  # a script sets its own
                loaded(code.script, tmp_path, monkeypatch, "cuda", "__main__", row.variant)
            time_s = float(capsys.readouterr().out.split()[0].replace(",", "")) / 1e6
            shares_the_card = "PYTEST_XDIST_WORKER" in os.environ
            assert time_s > 0 if shares_the_card else 0.5 < time_s / row.time_s < 2, row.variant


def test_the_last_wave_is_spread_over_the_sms():
    states = [cell["series"] for cell in wave_cells(blocks=8 + 5, per_sm=2, sms=4)]
    assert states == ["full"] * 4 + ["full", "part full", "part full", "part full"]
    assert [cell["series"] for cell in wave_cells(1, 1, 2)] == ["full", "idle"]
    assert {cell["y"] for cell in wave_cells(10**9, 1, 1)} == {10**9 - n for n in range(8)}


@pytest.mark.parametrize(
    ("blocks", "figures"),
    [
        (132 * 8 + 1, {"last": 1, "room": 132 * 8}),
        (132 * 16, {}),
        (200, {"busiest": 2, "reached_share": 0.25}),
        (1, {"idle": 131, "busiest": 1, "reached_share": 0.125}),
        (0, {"idle": 132}),
    ],
)
def test_a_grid_that_does_not_fill_the_card(blocks, figures):
    kernel = Kernel("k", TRITON, (blocks, 1, 1), threads=256, registers=32, shared_bytes=0)
    found = findings.residence(kernel, H100, 132).figures
    assert {
        k: found[k] for k in found.keys() & {"last", "room", "idle", "busiest", "reached_share"}
    } == figures


def test_only_values_that_nothing_reads_are_dropped():
    kept = ["a = 1", "a += 1", "x.y = 2", "c = f()", "g = lambda: late", "late = 3", "return g"]
    body = ast.parse("\n".join(["b = 0", "d, e = (b, 2)", "said = f'{f()}'", *kept])).body
    assert [*map(ast.unparse, syntax.without_dead_values(body))] == kept
    definitions = ["import os", "import re", "A = re.M", "B = os.sep", "def f():\n    return A"]
    assert syntax.needed_by("f", definitions) == [definitions[i] for i in (1, 2, 4)]


@pytest.fixture
def unread(monkeypatch):
    """Nothing is known yet, and nothing that the test makes up is kept."""
    monkeypatch.setattr(code_reader, "_known", {})


def test_a_plugin_that_hangs_stalls_no_other_experiment(unread, monkeypatch):
    is_over = threading.Event()
    monkeypatch.setattr(
        code_reader._PLUGINS.child, "call", lambda *_, **__: is_over.wait() and Code()
    )
    monkeypatch.setattr(code_reader._BUILT_IN.child, "call", lambda *_, **__: Code())
    (row,) = perfcore.predict("swiglu", plugin=EXAMPLE, gpu="h100-sxm", variants="fused")._rows
    try:
        hung = code_reader.request(row)
        assert code_reader.request(predicted("fusion", "eager")).result(10) == Code()
        assert not hung.done()
    finally:
        is_over.set()
        files.refresh([])


def test_a_failure_is_shown_and_not_tried_again_at_each_redraw(unread, monkeypatch):
    tries = []

    def dies(*arguments, **_):
        tries.append(arguments)
        raise ChildDiedError("no memory")

    monkeypatch.setattr(code_reader._BUILT_IN.child, "call", dies)
    monkeypatch.setattr(code_reader._BUILT_IN.child, "stop", lambda: None)
    app = visit("fusion", source="predicted-h100-sxm", elements=2**20)
    press(app, "Read the code")
    for _ in range(2):
        assert all(future.exception() for future in app.session_state["code requests"])
        assert sum("no memory" in caption.value for caption in app.run().caption) == 2
    assert len(tries) == 4
    code_reader._BUILT_IN.rest()
    assert not code_reader._known


def test_an_empty_grid_has_no_waves(unread, monkeypatch):
    code = Code(kernels=[Kernel("k", TRITON, (0, 1, 1), 128, 32, shared_bytes=0)] * 2)
    monkeypatch.setattr(code_reader._BUILT_IN.child, "call", lambda *_, **__: code)
    app = visit("fusion", source="predicted-h100-sxm", elements=2**20)
    press(app, "Read the code")
    assert all(future.result() for future in app.session_state["code requests"])
    app.session_state["code view"] = "Occupancy and waves"
    assert not (app.run().exception or app.error)
    assert [len(set(box.options)) for box in app.selectbox if box.label == "Kernel"] == [2, 2]


def test_the_section_reads_only_on_request(monkeypatch):
    asked, request = [], code_reader.request

    def noted(row, **options):
        asked.append(row.variant)
        return request(row, **options)

    monkeypatch.setattr(code_reader, "request", noted)
    app = visit("fusion", source="predicted-h100-sxm", elements=2**20)
    assert not asked
    press(app, "Read the code")
    assert set(asked) == {"eager", "triton"}
    for future in app.session_state["code requests"]:
        future.result()
    assert ["torch.tanh" in block.value for block in app.run().code] == [True, False]
    for view in ("PTX", "SASS", "Copy as a script", "Occupancy and waves"):
        app.session_state["code view"] = view
        assert not app.run().exception
    assert len(charts(app)["Waves of triton"]) == 132
    app.session_state["code view"] = "torch.compile"
    for future in app.run().session_state["code requests"]:
        future.result()
    generated, written = (block.value for block in app.run().code)
    kernel, runner = ast.parse(generated).body  # as code, and not inside a string
    assert "libdevice.tanh" in ast.unparse(kernel) and "def _gelu_kernel" in written
    assert [method.name for method in runner.body] == ["call"]
