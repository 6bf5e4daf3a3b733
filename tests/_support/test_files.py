import csv
import errno
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from minidl._support.files import as_csv, atomic_write, printable


def test_replaces_the_file_only_at_the_end(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    usual_mode = path.stat().st_mode
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert path.stat().st_mode == usual_mode
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, fault):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(type(fault)), atomic_write(path) as file:
        file.write(b"half")
        raise fault
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_it_waits_for_a_reader_in_another_process(tmp_path, monkeypatch):
    """Only Windows has to wait. The reader lets go at the first pause."""
    path = tmp_path / "file"
    path.write_bytes(b"old")
    code = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as reader:
        reader.stdout.readline()
        monkeypatch.setattr(time, "sleep", lambda _: (reader.stdin.close(), reader.wait()))
        with atomic_write(path) as file:
            file.write(b"new")
        assert (reader.poll() is not None) == (sys.platform == "win32")
    assert path.read_bytes() == b"new"


def test_a_file_that_stays_open_is_kept_and_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Access is denied")

    path, pauses = tmp_path / "file", []
    path.write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(time, "sleep", pauses.append)
    message = "file: Access is denied. Does another program have it open"
    with pytest.raises(PermissionError, match=message), atomic_write(path) as file:
        file.write(b"new")
    assert sum(pauses) == pytest.approx(10)
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


def test_the_error_names_the_target(tmp_path):
    path = tmp_path / "absent" / "weights"
    with pytest.raises(FileNotFoundError, match=r"weights: No such file"), atomic_write(path):
        pass


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("\x1b[2J\x1b]0;title\x07", r"\x1b[2J\x1b]0;title\x07"),
        ("a\r\nb\tc\x08\x00\x7f", r"a\r\nb\tc\x08\x00\x7f"),
        ("\x9b31m", r"\x9b31m"),  # the escape code's form in one character
        ("photo\u202egnp.exe", r"photo\u202egnp.exe"),  # which would reverse the rest
        ("caf\udce9", r"caf\xe9"),  # Latin-1, on Linux
        ("half\ud83d", r"half\ud83d"),  # half of an emoji, on Windows
    ],
)
def test_control_codes_are_written_out(name, shown):
    assert printable(name) == printable(shown) == shown


@pytest.mark.parametrize("name", ["café", "猫\u3000犬", "👩\u200d🔬", "10\xa0kg", r"C:\new", "a;b"])
def test_ordinary_text_is_left_alone(name):
    assert printable(name) == name
    assert as_csv([[name]]) == name + "\n"


@pytest.mark.parametrize("gap", [*"\r\n\t\v\f\0\x1c\x1e\x85\u2028\u2029;", "\r\n", '; "'])
@pytest.mark.parametrize("start", ["", "r"])
def test_no_spreadsheet_finds_a_formula_inside_a_cell(start, gap):
    lines = as_csv([["first", f"{start}{gap}=3+3.png", "last"]]).splitlines()
    assert [(row[0], row[1][-8:], row[2]) for row in csv.reader(lines)] == [
        ("first", "=3+3.png", "last")
    ]
    for delimiter in ",;\t":
        assert not any(
            re.match(r'[\s"]*=', x) for x in next(csv.reader(lines, delimiter=delimiter))
        )


def test_formulas_become_text_and_numbers_stay_numbers():
    row = ["=1", " +a", "-b", "@c", "-1.5", -2, None, 'a,"b"']
    assert as_csv([row]) == """'=1,' +a,'-b,'@c,-1.5,-2,,"a,""b\"\"\"\n"""
