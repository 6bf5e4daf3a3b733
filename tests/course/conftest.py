"""Runs the course's checker in this process, on a solution or on an edited copy of one."""

import runpy
from pathlib import Path

import pytest

COURSE = Path(__file__).resolve().parents[2] / "examples" / "course"


@pytest.fixture
def course():
    return COURSE


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """The exit status and the output of the command, which runs in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    main = runpy.run_path(str(COURSE / "check.py"))["main"]

    def run(*arguments):
        return main([str(argument) for argument in arguments]), capsys.readouterr().out

    return run


@pytest.fixture
def edited(tmp_path):
    """The path of a solution in which each `old, new` pair of texts has been replaced."""

    def edited(name, *edits):
        text = (COURSE / "solutions" / f"{name}.py").read_text("utf-8")
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / "answer.py"
        path.write_text(text, "utf-8")
        return path

    return edited
