import pytest

from perfcore.errors import InputError
from perfcore.hardware import catalogue, local, telemetry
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
