"""The build of torch that `make` picks, and the ranges that `pip install .` asks for."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from scripts.requirements_for_gpu import suitable_build

ROOT = Path(__file__).parents[1]
PINNED = (ROOT / "requirements.txt").read_text()
K80, V100, T4, H100, B200 = (3, 7), (7, 0), (7, 5), (9, 0), (10, 0)


def pins(text):
    return dict(line.split("==") for line in text.splitlines() if "==" in line)


@pytest.mark.parametrize(
    ("driver", "cards", "build"),
    [
        (580, [H100], "cu130"),
        (595, [T4], "cu130"),
        (575, [H100], "cu126"),
        (525, [T4], "cu126"),
        (580, [V100], "cu126"),
        (580, [H100, V100], "cu126"),
        (580, [B200, V100], "cu130"),
        (570, [B200], "cu128"),
        (565, [B200], None),
        (470, [], None),
        (535, [], "cu126"),
        (580, [K80], None),
    ],
)
def test_the_build_suits_the_driver_and_the_cards(driver, cards, build):
    assert suitable_build(driver, cards) == build


@pytest.fixture
def make(tmp_path):
    """`make install` with a stand-in for nvidia-smi and for pip. Gives what pip was asked for."""
    for name in ("Makefile", "requirements.txt", "pyproject.toml", "scripts"):
        (tmp_path / name).symlink_to(ROOT / name)
    (programs := tmp_path / ".venv" / "bin").mkdir(parents=True)
    (programs / "python").symlink_to(sys.executable)
    asked = tmp_path / "asked"

    def run(driver, capability, *settings):
        scripts = {
            "pip": f'[ "$2" != -r ] || cat "$3" > {asked}',
            "nvidia-smi": f"case $1 in *driver*) echo {driver};; *) echo {capability};; esac",
        }
        for name, script in scripts.items():
            (programs / name).write_text(f"#!/bin/sh\n{script}\n")
            (programs / name).chmod(0o755)
        asked.write_text("")
        command = [shutil.which("make"), "-C", tmp_path, "install", *settings]
        done = subprocess.run(command, env={"PATH": f"{programs}:/usr/bin:/bin"})
        return done.returncode, asked.read_text()

    return run


def test_make_installs_the_build_once_and_again_when_told_another(make):
    status, asked = make("550.54.15", "7.0")
    assert asked.startswith("--extra-index-url https://download.pytorch.org/whl/cu126\n")
    assert pins(asked) == pins(PINNED) | {"torch": pins(PINNED)["torch"] + "+cu126"}
    assert make("550.54.15", "7.0") == make("550.54.15", "7.0", "TORCH_BUILD=cu126") == (0, "")
    status, asked = make("550.54.15", "7.0", "TORCH_BUILD=cu128")
    assert (status, pins(asked)["torch"], pins(asked)["triton"]) == (0, "2.11.0+cu128", "3.6.0")


def test_make_downloads_nothing_for_a_driver_that_no_build_runs_on(make):
    assert make("470.256.02", "7.5") == (2, "")
    assert make("470.256.02", "7.5", "TORCH_BUILD=junk") == (2, "")
    assert pins(make("470.256.02", "7.5", "TORCH_BUILD=cpu")[1])["torch"].endswith("+cpu")


def test_make_keeps_the_pins_where_no_driver_answers(make):
    assert make("NVIDIA-SMI has failed", "") == (0, PINNED)


@pytest.mark.parametrize(
    "versions",
    [
        pins(PINNED),
        {"transformers": "4.57.6", "huggingface-hub": "0.36.2", "numpy": "2.0.2"},
        {"transformers": "5.17.0", "huggingface-hub": "1.33.0", "starlette": "0.52.1"},
        {"torch": "2.11.0", "triton": "3.6.0", "pandas": "3.0.0"},
    ],
)
def test_our_ranges_admit_the_pins_and_the_usual_neighbours(versions):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["transformers"]
    ranges = {each.name: each.specifier for each in map(Requirement, wanted)}
    assert [name for name, version in versions.items() if version not in ranges[name]] == []
