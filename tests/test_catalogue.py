import json
from dataclasses import replace

import pytest
from pytest import approx

from perfcore.cli.main import main
from perfcore.costmodel.counts.access import fp32_lanes
from perfcore.errors import InputError
from perfcore.experiments.spec import DTYPE
from perfcore.hardware import catalogue
from perfcore.hardware.device import Device
from perfcore.results import calibrations

GIB = 2**30
CARD = """\
label = "Z1"
names = ["NVIDIA Z1"]
capability = [8, 6]
sm_count = 50
memory_gib = 19.5
l2_mib = 6
bandwidth_gb_per_s = 500
peak_tflops_per_s = { fp32 = 20, tf32 = 40, float16 = 80, bf16 = 80 }
"""


@pytest.fixture(autouse=True)
def no_card_files(monkeypatch, tmp_path):
    monkeypatch.setenv(catalogue.FILES_VARIABLE, "")
    monkeypatch.setenv("PERFCORE_HOME", str(tmp_path / "home"))


@pytest.fixture
def predict(capsys):
    def run(gpu):
        words = ["predict", "matmul", "m=4096", "--variants", "torch", "--json", "--gpu", str(gpu)]
        assert main(words) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(
    ("name", "sm_count", "memory_gib", "key"),
    [
        ("NVIDIA GH200 480GB", 132, 95, "gh200-96gb"),
        ("Tesla V100-DGXS-32GB", 80, 32, "v100-sxm2-32gb"),
        ("NVIDIA A10G", 80, 22, "a10g"),
        ("NVIDIA L40", 142, 44, "l40"),
        ("NVIDIA H200 NVL", 132, 140, "h200-nvl"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", 76, 16, "rtx-4090-laptop"),
        ("NVIDIA GeForce RTX 4060 Ti", 34, 7.6, "rtx-4060-ti-8gb"),
        ("NVIDIA GeForce RTX 4060 Ti", 34, 15.6, "rtx-4060-ti-16gb"),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb+me", 14, 9.5, "a100-sxm-80gb-mig-1g.10gb"),
        ("NVIDIA GeForce RTX 4090 D", 114, 24, None),
        ("NVIDIA H100 80GB HBM3", 60, 40, None),
    ],
)
def test_a_card_is_matched_whole_or_not_at_all(name, sm_count, memory_gib, key):
    sheet = catalogue.identify(Device("cuda", name, int(memory_gib * GIB), sm_count))
    assert (sheet and sheet.key) == key


def test_every_card_is_plausible_and_found_by_each_of_its_names():
    for sheet in catalogue.catalogue().values():
        lanes = fp32_lanes(sheet.capability) * sheet.sm_count
        assert 1.2e9 < sheet.peak_flops_per_s["fp32"] / (2 * lanes) < 2.7e9, sheet.key
        assert sheet.sources and sheet.l2_bytes and sheet.power_w
        assert sheet.parent or sheet.memory_bytes % (4 * GIB), "a label, not what CUDA reports"
        assert catalogue.by_key(sheet.key.upper()) == catalogue.by_key(sheet.label) == sheet
        for name in sheet.names:
            assert name in catalogue.by_key(f"NVIDIA {name}\n").names


def test_figures_are_dense_and_memory_is_what_cuda_reports():
    assert catalogue.by_key("H100-SXM").peak_flops_per_s["bf16"] == 989.4e12
    assert catalogue.by_key("rtx-4090").peak_flops_per_s["fp16"] == 165.2e12
    assert catalogue.by_key("NVIDIA A10G").peak_flops_per_s["bf16"] == 70e12
    assert catalogue.by_key("GPU 0: Tesla T4 (UUID: GPU-1)").memory_bytes == 15_633_680_957
    assert catalogue.by_key("l4").memory_bytes == 23_654_532_382


def test_a_mig_slice_has_its_share_of_the_card():
    sheet = catalogue.by_key("NVIDIA A100-SXM4-40GB MIG 3g.20gb")
    assert sheet.peak_flops_per_s["bf16"] == approx(312e12 * 42 / 108)
    assert (sheet.bandwidth_bytes_per_s, sheet.l2_bytes) == (1555e9 / 2, 20 * 2**20)
    assert not sheet.has_nvlink


@pytest.mark.parametrize(
    ("name", "nearest"), [("H100", "h100-sxm"), ("NVIDIA GeForce RTX 4090 D", "rtx-4090")]
)
def test_an_unknown_card_is_refused_with_the_nearest_names(name, nearest):
    with pytest.raises(InputError, match=rf"nearest are [^;]*{nearest}[,;]"):
        catalogue.by_key(name)


def test_a_dtype_as_torch_spells_it():
    spellings = ["torch.bfloat16", "half", "torch.Float16", "float", "torch.float8_e4m3fn"]
    assert [DTYPE.parse(text) for text in spellings] == ["bf16", "fp16", "fp16", "fp32", "fp8"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_card_file_is_predicted_for(predict, tmp_path, encoding):
    (path := tmp_path / "My Z1.toml").write_text(f"[z1]\n{CARD}", encoding, newline="\r\n")
    result = predict(path)
    assert result["gpu"] == "my-z1"
    assert 0.5 < result["rows"][0]["flops"] / result["rows"][0]["predicted_s"] / 80e12 < 1


def test_the_home_folder_adds_cards_and_hides_none(tmp_path):
    (folder := tmp_path / "home" / "cards").mkdir(parents=True)
    (folder / "t4.toml").write_text(CARD)
    assert catalogue.identify(Device("cuda", "NVIDIA Z1", 20 * GIB, 50)).key == "t4-file"
    assert catalogue.by_key("t4").sm_count == 40


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ("sm_count = 50\n", "", "sm_count"),
        ("sm_count = 50", "sm_count = 0", "sm_count"),
        ("19.5", "20937965568", "memory_gib"),
        ("19.5", "nan", "memory_gib"),
        ("l2_mib", "l2", "l2"),
        ("500", '"fast"', "bandwidth_gb_per_s"),
        ("[8, 6]", "[6, 1]", "capability"),
        (", bf16 = 80", "", "peak_tflops_per_s.*bf16"),
        ("bf16 = 80", "bf16 = -1", "peak_tflops_per_s.bf16"),
        ("bf16 = 80", "bf16 = 80, fp8 = 160", "peak_tflops_per_s.*fp8"),
        ('"Z1"', '"<b>Z1</b>"', "label"),
        ("= 50", "= =", "line 4"),
        ("l2_mib", r'"\u001b[2J"', "\ufffd"),
        pytest.param("l2_mib", "a." * 5000 + "a", "limit of 8,000", id="long"),
    ],
)
def test_a_malformed_card_file_names_the_field(tmp_path, old, new, field):
    (path := tmp_path / "z1.toml").write_text(CARD.replace(old, new, 1))
    with pytest.raises(InputError, match=field):
        catalogue.key_for(str(path))
    assert "z1" not in catalogue.catalogue()


@pytest.mark.parametrize("name", ["NVIDIA H200", "NVIDIA Z9"])
def test_a_shared_calibration_is_a_card(predict, tmp_path, name):
    usual = calibrations.shipped("h200-sxm")
    slower = {**usual.constants, "bf16_flops_per_s": usual.constants["bf16_flops_per_s"] / 2}
    shared = replace(usual, device=replace(usual.device, name=name), constants=slower)
    (path := tmp_path / "theirs.json").write_text(shared.to_json())
    result, usually = predict(path), predict("h200-sxm")
    assert (result["calibration"]["kind"], result["calibration"]["constants"]) == ("file", slower)
    assert result["rows"][0]["predicted_s"] > 1.5 * usually["rows"][0]["predicted_s"]
