"""Loading users' files, checking their variants, and what an edit changes."""
# ruff: noqa: F401, F811

import json
import os
import pickle
import runpy
import subprocess
import sys
import textwrap

import pytest
import torch
from helpers import finish, point
from plugin_helpers import EXAMPLE, HEAD, in_process, loaded, one, timed, write

import perfcore
from perfcore.cli.main import main
from perfcore.experiments import registry
from perfcore.experiments.spec import Case
from perfcore.hardware import local
from perfcore.plugins import files, plugin
from perfcore.workloads import comparing
from perfcore.workloads import factory as workloads

X = "torch.randn(n, n, dtype=dtype)"
SOUND = one(X, "torch.relu")
quick = pytest.mark.usefixtures("in_process", "write")


def test_the_public_names():
    assert {"__version__", "experiment", "param"} <= {*perfcore.__all__}
    declared = perfcore.experiment(lambda: None)
    assert [name for name in dir(declared) if name[0] != "_"] == ["reference", "variant"]
    assert declared.variant(abs) is abs


@quick
@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x = 1\ndef (:", "mine.py line 3: SyntaxError"),
        ("\nx = 1\nraise KeyError('k')", "mine.py line 3: KeyError: 'k'"),
        ("import absent_package", "mine.py line 2: ModuleNotFoundError"),
        ("raise SystemExit(3)", "mine.py line 2: SystemExit: 3"),
        ("import time\ntime.sleep(60)", "mine.py line 3: still loading after 0.2 s"),
        ("x = 1", "mine.py declares no experiment"),
        (SOUND.replace("mine", "matmul"), "line 2: matmul already names a built-in experiment"),
        (f"{SOUND}\n{SOUND}", "line 5: a second experiment is named mine"),
        (SOUND.replace("mine.reference", "mine.variant"), "marked @mine.reference, and has 0"),
        (SOUND + "\nmine.variant(abs, name='plain')", "line 5: mine already has a variant plain"),
        (SOUND + "\nmine.variant(abs, name='![x](y)')", "line 5: '![x](y)' cannot name a variant"),
        (SOUND + "\nmine.variant(abs, timing='fast')", "line 5: timing is graph, eager or host"),
        (SOUND + "\nmine.variant(abs, colour=1)", "line 5: TypeError"),
        (SOUND.replace("n=64", "n=0.5"), "line 2: n needs a default that is a whole number"),
        (SOUND.replace("n=64", "n=perfcore.param(9, high=8)"), "from 1 to 8, got '9'"),
        (SOUND.replace("n=64", "token=64"), "the name token means something else"),
        (one("None", "abs"), "line 2: mine must return the inputs"),
        (one("torch.randn(m)", "abs"), "mine.py line 3: NameError"),
        (one(X, "abs", options="flops=-1"), "line 2: flops must be a number from 0, got '-1'"),
        (one(X, "lambda x: __import__('time').sleep(60)"), "line 4: still counting mine n=64"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_faulty_file_gets_one_line(write, capsys, monkeypatch, code, message):
    if "sleep" in code:
        monkeypatch.setattr(plugin, "LOADING_LIMIT_S", 0.2)
        monkeypatch.setattr(plugin, "COUNTING_LIMIT_S", 0.2)
    assert main(["predict", "mine", "--plugin", str(write(code))]) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and message in err


@quick
def test_files_that_are_missing_clash_or_print(write, capsys, tmp_path):
    first, second = write("print('hi')\n" + SOUND), write(SOUND, "other.py")
    for words, message in [
        (["serve", "--port", 8639, "--plugin", tmp_path / "absent.py"], "absent.py: No such file"),
        (["list", "--plugin", tmp_path], "is not a file"),
        (["list", "--plugin", first, "--plugin", second], "names the experiment at mine.py line 3"),
        (["predict", "mine", "n=1:999:1", "--plugin", second], "the limit is 500"),
    ]:
        assert main(list(map(str, words))) == 2
        assert message in capsys.readouterr().err
    assert main(["list", "--json", "--plugin", str(first), "--plugin", str(first)]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["experiments"][-1]["name"] == "mine"
    assert "mine.py line 2 prints 'hi'" in err


@quick
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_loads_however_it_was_saved(write, encoding):
    revision = registry.revision(loaded(path := write(SOUND)).name)
    path.write_bytes((HEAD + SOUND).replace("\n", "\r\n").encode(encoding))
    assert registry.revision(loaded(path).name) == revision


@quick
def test_arguments_become_parameters_and_reach_the_code_as_written(write):
    code = """
        @perfcore.experiment
        def Mine(device, N=8, block=perfcore.param(64, choices=[32, 64]), twice=False):
            assert block == 32 and twice is True
            return torch.ones(N, device=device), 2.0
        Mine.reference(lambda x, by: x * by, name="plain")
        Mine.variant(lambda x, by, *, block: x * (block / 16), name="blocked")
    """
    results = timed(loaded(write(code)), n="5", block="32", twice="yes")
    assert [result.status for result in results] == ["ok", "ok"]
    assert results[0].params == {"n": 5, "block": "32", "twice": True}


@quick
def test_each_wrong_variant_costs_only_itself(write, monkeypatch):
    monkeypatch.setattr(comparing, "_SAMPLE", 100)  # so that the one wrong element is not in it
    wrong = {
        "lambda x: x.relu_()": "mine.py line 5: it changes its input 1",
        "lambda x: x.relu()[1:]": "returns shape [299, 300], and the reference returns shape",
        "lambda x: x.relu().index_put_((torch.tensor(7),) * 2, x.new_tensor(9))": "relative error",
        "lambda x: x.relu() / 0": "NaN",
        "lambda x: x.rellu()": "mine.py line 9: AttributeError",
    }
    plain, *others = timed(loaded(write(one(X, "torch.relu", *wrong))), n=300, dtype="bf16")
    assert plain.time_s > 0 and plain.details == {"reference": "higher precision"}
    assert [each.status for each in others] == ["wrong_result"] * 4 + ["failed"]
    for result, message in zip(others, wrong.values(), strict=True):
        assert message in result.reason


@quick
@pytest.mark.parametrize(
    ("expressions", "options", "statuses"),
    [
        (("torch.relu", "lambda x: x.relu() * 1.001"), "", ["ok", "wrong_result"]),
        (("torch.relu", "lambda x: x.relu() * 1.001"), "tolerance_factor=50", ["ok", "ok"]),
        (("lambda x: x.argmax(0)", "lambda x: x.argmax(1)"), "", ["ok", "wrong_result"]),
        (("lambda x: x @ torch.ones(64, 64)", "lambda x: x.sum(1, True) + 0 * x"), "", ["ok"] * 2),
        (("lambda x: x.rellu()", "torch.relu"), "", ["failed", "failed"]),
    ],
)
def test_the_check(write, expressions, options, statuses):
    results = timed(loaded(write(one(X, *expressions, options=options))))
    assert [result.status for result in results] == statuses


@quick
def test_waiting_for_the_gpu_is_named_before_a_capture_is_tried(write, monkeypatch):
    """With CUDA's check for synchronisation played by the plugin."""
    modes = ["default"]
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    code = """
        def waits(x):
            if torch.cuda.get_sync_debug_mode() == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            return x.relu()
    """
    experiment = loaded(write(textwrap.dedent(code) + one(X, "waits")))
    cpu = local.find("cpu")
    workload = workloads.build(experiment.name, Case(experiment.resolve({}, cpu), "plain", cpu))
    workload._captured, inputs = True, workload.inputs()
    with pytest.raises(ValueError, match=r'line 4: it waits for the GPU.*timing="eager"'):
        workload.compare(inputs, workload.bind(inputs)())
    assert modes == ["default", "error", "default"]


@quick
def test_an_edit_makes_timings_stale_and_never_mixes_versions(write, pretend):
    gpu, code = pretend(), one(X, "lambda x: x * __import__('torch').ones(())")
    helper = write("BY = 1", "parts/scale.py")
    path = write("def later():\n    from parts import scale\n" + code)
    old = point(loaded(path).name, gpu.device)

    def edit_meanwhile(job):
        helper.write_text("BY = 2")
        loaded(path)

    gpu.before = edit_meanwhile
    finish(gpu.source.measure("test", gpu.source.rows([old])))
    new = point("mine", gpu.device)
    assert [bool(row.time_s) for row in gpu.source.rows([old]) + gpu.source.rows([new])] == [1, 0]
    write("BY = 1", "parts/scale.py")
    assert gpu.source.rows([point(loaded(path).name, gpu.device)])[0].time_s


@quick
def test_a_worker_runs_the_version_that_was_asked_for(write):
    write("def scaled(x): return x * 2", "helper.py")
    code = "def own(x):\n    from helper import scaled\n    return scaled(x)\n"
    old = loaded(path := write(code + one(X, "lambda x: x + x", "own")))
    write("def scaled(x): return x * 3", "helper.py")
    new = loaded(path)
    sent = [registry.find(pickle.loads(pickle.dumps(each.name))) for each in (old, new, old)]
    assert [timed(each)[1].status for each in sent] == ["ok", "wrong_result", "ok"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_examples_kernel(dtype):
    example = runpy.run_path(str(EXAMPLE))
    gate, up = 8 * torch.randn(2, 7, 333, dtype=dtype, device=local.find().address)
    expected = example["eager"](gate.double(), up.double()).to(dtype)
    torch.testing.assert_close(example["fused"](gate, up), expected)


def test_the_example_runs_from_a_command_line_that_never_imports_torch(tmp_path):
    script = "import sys, perfcore.cli.main as m; sys.exit(m.main() or 'torch' in sys.modules)"
    words = ["run", "swiglu", "rows=4,4000000", "--device", "cpu", "--plugin", EXAMPLE, "--json"]
    command, environment = [sys.executable, "-c", script, *words], {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, check=True, env=os.environ | environment)
    eager, builtin, fused, huge, *_ = json.loads(done.stdout)["rows"]
    assert eager["time_s"] > 0 and eager["predicted_s"] > 0 and eager["flops"] == 3 * 4 * 4096
    assert builtin["kernels"] == ["aten::silu", "aten::mul"] and builtin["check_error"] < 1e-6
    assert (fused["status"], fused["reason"]) == (
        "unsupported",
        "Triton kernels need an NVIDIA GPU",
    )
    assert huge["status"] == "out_of_memory"
    assert not list(tmp_path.glob("perfcore-*/"))


def test_a_file_that_cannot_be_interrupted_is_ended(write, monkeypatch):
    monkeypatch.setattr(plugin, "LOADING_LIMIT_S", 0.2)
    monkeypatch.setattr(plugin, "GRACE_S", 0.2)
    code = "import signal, time\nsignal.signal(signal.SIGALRM, signal.SIG_IGN)\ntime.sleep(60)"
    assert [str(fault) for fault in files.refresh([write(code)])[1]] == ["mine.py hung for 0.2 s"]


@pytest.mark.gpu
def test_on_a_card(write, capsys):
    waits = "lambda x: x.relu() * (x.max().item() > -1e9)"
    path = write(one(X, "torch.relu", waits, f"{waits}, timing='eager'", "torch.compile(F.relu)"))
    assert main(["run", "mine", "n=4096", "--plugin", str(path), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "ok"]
    assert "mine.py line 5: it waits for the GPU" in rows[1]["reason"]
    assert main(["run", "swiglu", "--plugin", str(EXAMPLE), "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["launches"] for row in rows] == [3, 2, 1]
    assert all(row["peak_memory_bytes"] == row["predicted_memory_bytes"] for row in rows)
    assert all(row["error"] < 0.25 or row["contended"] for row in rows)
