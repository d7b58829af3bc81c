import json
import shutil
import subprocess
import sys

import fake_driver
import pytest

from perfcore.errors import InputError
from perfcore.hardware import catalogue, condition, local, telemetry
from perfcore.hardware.device import Device


@pytest.mark.parametrize(
    ("name", "sm_count", "key"),
    [
        ("NVIDIA H100 80GB HBM3", 132, "h100-sxm"),
        ("NVIDIA H200", 132, "h200-sxm"),
        ("NVIDIA GH200 480GB", 132, "gh200-96gb"),
        ("Tesla T4", 40, "t4"),
        ("NVIDIA A100-SXM4-40GB", 108, "a100-sxm-40gb"),
        ("NVIDIA A10G", 80, None),
        ("NVIDIA L40", 142, None),
        ("NVIDIA GB200", 148, None),
        ("NVIDIA H200 NVL", 132, None),
        ("NVIDIA H100 80GB HBM3", 60, None),
    ],
)
def test_a_card_is_matched_whole_or_not_at_all(name, sm_count, key):
    sheet = catalogue.identify(Device("cuda", name, 1, sm_count))
    assert (sheet and sheet.key) == key


def test_peaks_are_dense_with_fp32_accumulation():
    assert catalogue.by_key("H100-SXM").peak_flops_per_s["bf16"] == 989.4e12
    assert catalogue.by_key("rtx-4090").peak_flops_per_s["fp16"] == 165.2e12


@pytest.mark.parametrize("sheet", catalogue.catalogue().values(), ids=lambda sheet: sheet.key)
def test_a_datasheet_lists_the_dtypes_of_its_architecture(sheet):
    dtypes = ("fp32", "tf32", "fp16", "bf16", "fp8")
    assert {d for d in dtypes if not sheet.as_device().lacks(d)} == set(sheet.peak_flops_per_s)


@pytest.mark.parametrize("address", ["gpu", "cuda:-1", "cuda:99", "cuda:٣"])
def test_a_device_that_is_not_there(address):
    with pytest.raises(InputError, match=r"unknown device|no GPU|no cuda:99"):
        local.find(address)


def test_telemetry_of_a_card_that_nvml_does_not_know():
    assert telemetry.read(Device("cuda", "ghost", 1, uuid="GPU-0")) is None


@pytest.fixture
def under_driver(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    environment = fake_driver.build(tmp_path) | {"PERFCORE_HOME": str(tmp_path)}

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
    # A slice has its own memory, results and no datasheet, and the heat and errors of its card.
    assert (mig["gpu"], mig["stored"]) == ("NVIDIA H200 MIG 1g.18gb", [])
    assert (mig["state"]["memory_used_bytes"], mig["state"]["temperature_c"]) == (1003, 42)
    assert mig["condition"]["mig_enabled"]


def test_hidden_cards_and_a_broken_nvml_are_explained(under_driver):
    assert under_driver("") == {
        "cards": [],
        "why": "the NVIDIA driver says: no device is detected, with CUDA_VISIBLE_DEVICES=''",
    }
    (card,) = under_driver("0", FAKE_NVML_ERROR="18")["cards"]
    assert card["state"] is None and "differ in version" in card["silence"]


@pytest.mark.gpu
def test_nvml_knows_every_real_card():
    for gpu in local.gpus():
        assert telemetry.read(gpu).temperature_c > 0
        assert condition.read(gpu).default_power_limit_w > 0
