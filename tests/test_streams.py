"""Commands whose standard streams are full, closed or narrow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from perfcore.cli import streams
from perfcore.cli.main import main

NO_SPACE = "perfcore: cannot write the output: No space left on device\n"


@pytest.fixture
def full():
    with Path("/dev/full").open("w") as stream:
        yield stream


@pytest.mark.parametrize(
    "words",
    [
        "--help",
        "--version",
        "list",
        "list --json",
        "formats 0.1",
        "model gpt2 --gpu h100-sxm",
        "predict matmul --gpu h100-sxm --json",
        "runs",
    ],
)
def test_a_full_disk_is_one_line(words, full, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        assert main(words.split()) == 1
    assert capsys.readouterr().err == NO_SPACE


def test_a_pipe_that_its_reader_closed_is_no_error(capsys, monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["list", "--json"]) == 0
    assert capsys.readouterr().err == ""


def test_bad_input_keeps_its_exit_code_when_the_message_cannot_be_written(full, monkeypatch):
    full.reconfigure(line_buffering=True)
    monkeypatch.setattr(sys, "stderr", full)
    assert main(["formats", "junk"]) == 2


def test_text_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    with (tmp_path / "out").open("w", encoding="ascii") as narrow:
        monkeypatch.setattr(sys, "stdout", narrow)
        with streams.checked():
            print("5 µs")
    assert (tmp_path / "out").read_text() == "5 \\xb5s\n"


@pytest.mark.parametrize(
    ("words", "status", "lines"),
    [("list >/dev/full", 1, 1), ("list >&-", 1, 1), ("model - <&- 2>&-", 2, 0)],
)
def test_a_real_process_says_nothing_more_at_its_exit(words, status, lines):
    command = ["sh", "-c", f'"$0" -m perfcore {words}', sys.executable]
    done = subprocess.run(command, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (status, b"", lines)
