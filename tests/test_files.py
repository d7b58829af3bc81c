import gzip
import os
import stat
import subprocess
import sys

import pytest
from run_helpers import file_size_limit

from perfcore import files
from perfcore.errors import InputError, PerfcoreError

TITLES = ["", "été", "Größen – “µs” ×2, €", "4\xa0096"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_text_is_the_same_in_any_encoding(encoding):
    for text in [f"{title}\n{'m,n' * rows}\n" for title in TITLES for rows in (0, 1, 2, 9999)]:
        assert files.decode(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize("title", ["🚀", "\ufffd", "\x1b[0m→", "矩阵", "# coding: cp1252 é"])
def test_utf8_is_never_taken_for_something_else(title):
    for text in (title, f"{title}\nm\n1\n", f"m\n1\n{title}"):
        assert files.decode(text.encode()) == text


@pytest.mark.parametrize("encoding", ["cp932", "cp1251", "gbk", "utf-16-le", "utf-16-be"])
def test_a_title_in_another_code_page_leaves_the_values(encoding):
    assert files.decode("Размеры\nm,n\n1,2".encode(encoding)).endswith("\nm,n\n1,2")


def test_the_limit_holds_for_what_a_gzip_unpacks_to():
    assert files.text_of(gzip.compress(b"x" * 1000), 1000) == "x" * 1000
    with pytest.raises(InputError):
        files.text_of(gzip.compress(b"x" * 1001), 1000)


@pytest.fixture(params=["replaced", "overwritten"])
def old_file(request, tmp_path, monkeypatch):
    def mounted(*arguments):
        raise OSError(16, "Device or resource busy")

    if request.param == "overwritten":
        monkeypatch.setattr(files, "_replace", mounted)
    (path := tmp_path / "keep.json").write_text("old content")
    return path


def test_a_failed_write_leaves_the_old_file_and_nothing_else(old_file):
    with pytest.raises(PerfcoreError), file_size_limit(1000):
        files.write(old_file, "x" * 2000)
    assert old_file.read_text() == "old content" and list(old_file.parent.iterdir()) == [old_file]


def test_a_write_keeps_the_symlink_and_the_mode(old_file):
    old_file.chmod(0o640)
    (link := old_file.with_name("link")).symlink_to(old_file.name)
    files.write(link, "new")
    assert link.is_symlink() and old_file.read_text() == "new"
    assert stat.S_IMODE(old_file.stat().st_mode) == 0o640


def test_a_fifo_stays_one(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        files.write(path, "through")
        assert reader.read() == "through" and path.is_fifo()


def test_standard_output_stays_the_file_that_the_shell_opened(tmp_path):
    script = "from perfcore.files import *; write(Path('/dev/stdout'), 'a'); print('b')"
    with (path := tmp_path / "log").open("a") as log:
        subprocess.run([sys.executable, "-c", script], stdout=log, check=True)
    assert path.read_text() == "ab\n"
