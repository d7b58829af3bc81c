import json
import os
import re
import shutil
import subprocess
import sys

import fake_driver
import psutil
import pytest
from test_runner import wait_until

from perfcore.errors import InputError
from perfcore.hardware import condition, host, local, modes, telemetry, torch_build
from perfcore.hardware.device import Device


@pytest.mark.parametrize("address", ["gpu", "cuda:-1", "cuda:99", "cuda:٣"])
def test_a_device_that_is_not_there(address):
    with pytest.raises(InputError, match=r"unknown device|no GPU|no cuda:99"):
        local.find(address)


def test_telemetry_of_a_card_that_nvml_does_not_know():
    assert telemetry.read(Device("cuda", "ghost", 1, uuid="GPU-0")) is None


@pytest.fixture(scope="module")
def under_driver(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder = tmp_path_factory.mktemp("driver")
    environment = fake_driver.build(folder) | {"PERFCORE_HOME": str(folder)}

    def look(visible, *arguments, **more):
        command = [sys.executable, fake_driver.__file__, *arguments]
        variables = environment | {"CUDA_VISIBLE_DEVICES": visible} | more
        return json.loads(subprocess.check_output(command, env=variables))

    return look


def test_telemetry_lock_worker_and_store_follow_the_uuid(under_driver):
    first = under_driver("2,1", "measure")["cards"]
    assert [(card["address"], card["uuid"][:6], card["gpu"]) for card in first] == [
        ("cuda:0", "GPU-a2", "h200-sxm"),
        ("cuda:1", "GPU-a1", "h100-sxm"),
    ]
    assert [card["state"]["temperature_c"] for card in first] == [42, 41]
    assert [card["state"]["throttle"] for card in first] == [[], ["temperature"]]
    for card in first:
        assert card["stored"] == [{"worker": card["uuid"], "locked": [card["uuid"]]}]
    assert condition.Condition(**first[1]["condition"]) == condition.Condition(
        600, 700, 89, True, 30, 1, 2, 4, None, True, False, 4, 5, 8, 16, False
    )

    moved, twin, mig = under_driver("1,0,3")["cards"]
    assert moved == first[1] | {"address": "cuda:0"}
    assert (twin["gpu"], twin["stored"], twin["state"]["temperature_c"]) == ("h100-sxm", [], 40)
    # A slice has its own memory, results and datasheet, and the heat and errors of its card.
    assert (mig["gpu"], mig["stored"]) == ("h200-sxm-mig-1g.18gb", [])
    assert (mig["state"]["memory_used_bytes"], mig["state"]["temperature_c"]) == (1003, 42)
    assert mig["condition"]["mig_enabled"]


def test_a_hidden_card_and_a_broken_nvml_are_explained(under_driver):
    found = under_driver("")
    assert (found["cards"], found["default"]) == ([], "cpu")
    assert found["unused"] == {
        "kind": "hidden",
        "card": "NVIDIA H100 80GB HBM3",
        "cause": "the NVIDIA driver says: no device is detected, with CUDA_VISIBLE_DEVICES=''",
        "remedy": "Run `unset CUDA_VISIBLE_DEVICES`, and start again",
    }
    (card,) = under_driver("0", FAKE_NVML_ERROR="18")["cards"]
    assert card["state"] is None and "differ in version" in card["silence"]


def test_modes_are_read_and_what_nvml_lacks_is_unknown(under_driver):
    mig, gb10, vgpu = under_driver("3,5,6")["cards"]
    assert [card["modes"] for card in (mig, gb10, vgpu)] == [["mig"], ["unified_memory"], ["vgpu"]]
    assert gb10["state"]["memory_used_bytes"] is None
    assert set(vgpu["condition"].values()) == {None} and vgpu["state"]["throttle"] is None
    (shared,) = under_driver("0", FAKE_COMPUTE_MODE="3", FAKE_MPS="1")["cards"]
    assert shared["modes"] == ["exclusive_process", "mps"]


@pytest.mark.parametrize(
    ("kernel", "wsl"), [("5.15.167.4-microsoft-standard-WSL2", True), ("6.8.0-1021-azure", False)]
)
def test_wsl_is_told_by_its_kernel(kernel, wsl, monkeypatch):
    monkeypatch.setattr(modes.platform, "release", lambda: kernel)
    monkeypatch.setattr(modes.driver, "attribute", lambda device, name: None)
    monkeypatch.setattr(modes.nvml, "handles", lambda device: None)
    device = Device("cuda", "NVIDIA GeForce RTX 4090", 24 * 2**30, 128, (8, 9))
    assert modes.read.__wrapped__(device) == modes.Modes(wsl=wsl)


def test_the_default_device_is_one_that_torch_can_use(under_driver, tmp_path):
    path = fake_driver.pretend_torch(tmp_path, "2.13.0+cu130", "13.0")
    cuda_13 = {"PYTHONPATH": path, "FAKE_CUDA_VERSION": "13000"}
    found = under_driver("4,0", **cuda_13)  # a V100, then an H100
    assert (found["default"], found["unused"]) == ("cuda:1", None)
    found = under_driver("0", **cuda_13, FAKE_COMPUTE_MODE="2")
    assert (found["default"], found["unused"]["kind"]) == ("cpu", "prohibited")


@pytest.mark.parametrize(
    ("version", "cuda", "capability", "driver_cuda", "kind", "wheels"),
    [
        ("2.13.0+cpu", None, (9, 0), (13, 0), "cpu_build", "cu130"),
        ("2.13.0+cu130", (13, 0), (8, 0), (12, 8), "old_driver", "cu126"),
        ("2.13.0+cu130", (13, 0), (10, 0), (12, 8), "old_driver", "cu128"),
        ("2.13.0+cu126", (12, 6), (8, 0), (11, 8), "old_driver", None),
        ("2.13.0+cu130", (13, 0), (7, 0), (13, 0), "old_card", "cu126"),
        ("2.11.0+cu128", (12, 8), (7, 0), (13, 0), "old_card", "cu126"),
        ("2.13.0+cu126", (12, 6), (12, 0), (13, 0), "new_card", "cu130"),
        ("2.13.0+cu126", (12, 6), (7, 0), (12, 2), None, None),
        ("2.13.0+cu132", (13, 2), (7, 5), (13, 0), None, None),
    ],
)
def test_which_builds_suit_a_card(version, cuda, capability, driver_cuda, kind, wheels):
    card = Device("cuda", "card", 1, capability=capability)
    found = torch_build.obstacle(torch_build.Build(version, cuda), card, driver_cuda)
    named = found and re.search(r"whl/(\w+)", found.remedy)
    assert (found and found.kind, named and named[1]) == (kind, wheels)


def test_a_card_on_the_bus_without_a_driver(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "_PCI", tmp_path)
    monkeypatch.setattr(local.nvml, "first_card_name", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    write(tmp_path, {"bridge/vendor": "0x10de", "bridge/class": "0x068000"})
    assert local._unseen_card.__wrapped__() is None
    write(tmp_path, {"card/vendor": "0x10de", "card/class": "0x030200"})
    assert local._unseen_card.__wrapped__().kind == "no_driver"


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


MIB = 2**20
SLURM_V1 = {
    "cgroup": "4:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm/job_7/step_0\n0::/",
    "mountinfo": "1 0 0:1 / {0}/memory rw shared:9 - cgroup cgroup rw,memory\n"
    "2 0 0:2 / {0}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "3 0 0:3 / {0}/unified rw - cgroup2 cgroup2 rw",
    "memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job_7/memory.limit_in_bytes": 64 * MIB,
    "memory/slurm/job_7/memory.usage_in_bytes": 60 * MIB,
    "memory/slurm/job_7/memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MIB}\n"
    f"total_active_file {6 * MIB}",
    "cpu/slurm/job_7/step_0/cpu.cfs_quota_us": -1,
    "cpu/slurm/job_7/step_0/cpu.cfs_period_us": 100000,
    "cpu/slurm/job_7/cpu.cfs_quota_us": 50000,
    "cpu/slurm/job_7/cpu.cfs_period_us": 100000,
}
SLURM_V2 = {
    "cgroup": "0::/job_7/step_0/task_0",
    "mountinfo": "1 0 0:1 / {0} rw - cgroup2 cgroup2 rw,nsdelegate",
    "job_7/step_0/task_0/memory.max": "max",
    "job_7/step_0/task_0/cpu.max": "max 100000",
    "job_7/memory.max": 64 * MIB,
    "job_7/memory.current": 60 * MIB,
    "job_7/memory.stat": f"inactive_file {30 * MIB}\nactive_file {6 * MIB}",
    "job_7/cpu.max": "50000 100000",
}
# The container's own cgroup is mounted as the root, and its path is still the host's.
DOCKER_V1 = {name.replace("slurm/job_7/", ""): text for name, text in SLURM_V1.items()} | {
    "cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "mountinfo": SLURM_V1["mountinfo"].replace(" / ", " /docker/abc "),
}


@pytest.mark.parametrize(("tree", "version"), [(SLURM_V1, 1), (SLURM_V2, 2), (DOCKER_V1, 1)])
def test_a_limit_on_any_cgroup_above_binds(monkeypatch, tmp_path, tree, version):
    write(tmp_path, tree | {"mountinfo": tree["mountinfo"].format(tmp_path)})
    monkeypatch.setattr(host, "_PROC", tmp_path)
    assert host.memory() == (64 * MIB, f"cgroup v{version}", 24 * MIB)
    assert host.available_bytes() == 40 * MIB
    assert host.cores() == (0.5, f"cgroup v{version}", 0)
    assert local.cpu.__wrapped__().memory_bytes == 64 * MIB


def test_slurm_limits_hold_without_cgroups(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(os, "environ", {"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "1"})
    assert (host.memory()[:2], host.cores().amount) == ((50 * MIB, "Slurm"), 1)


def test_a_workers_ranks_are_not_other_processes():
    with subprocess.Popen(["sh", "-c", "cat; true"], stdin=subprocess.PIPE) as worker:
        wait_until(psutil.Process(worker.pid).children)
        (rank,) = psutil.Process(worker.pid).children()
        pids = (worker.pid, rank.pid, os.getppid())
        assert [telemetry._process(pid, None).ours for pid in pids] == [True, True, False]


@pytest.mark.gpu
def test_nvml_knows_every_real_card():
    for gpu in local.gpus():
        assert telemetry.read(gpu).temperature_c > 0
        assert condition.read(gpu).default_power_limit_w > 0
