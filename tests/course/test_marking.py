"""`minidl mark` finds answers as students hand them in, and agrees with their notebooks."""

import csv
import io
import json
import shutil
import sys
import zipfile

import pytest

from minidl.cli import main
from minidl.course import check, marking
from minidl.course.answers import CELL_TITLE

TITLE = CELL_TITLE.format("kaiming") + "\n"
USES_NP = "def kaiming_std(shape):\n    return np.sqrt(2 / np.prod(shape[1:]))\n"
RIGHT, WRONG = "import numpy as np\n" + USES_NP, "def kaiming_std(shape):\n    return 1.0\n"
CHECK = 'from minidl.course import check\ncheck("kaiming", kaiming_std, train=False)\n'
HELPER = "import math\ndef fan_in(shape):\n    return math.prod(shape[1:])\n"
USES_HELPER = "def kaiming_std(shape):\n    return (2 / fan_in(shape)) ** 0.5\n"

# The cells of a notebook, and whether its answer is right.
NOTEBOOKS = {
    "np from an earlier cell": (["import numpy as np", TITLE + USES_NP, CHECK], True),
    "no np anywhere": ([TITLE + USES_NP, CHECK], False),
    "a helper in between": ([TITLE + USES_HELPER, HELPER, CHECK], True),
    "a helper's file": ([TITLE + "from fan_helper import *\n" + USES_HELPER, CHECK], True),
    "magics": (["%time import numpy as np", TITLE + "%precision 3\n" + USES_NP, CHECK], True),
    "a cell magic": (["%%time\nimport numpy as np", TITLE + USES_NP, CHECK], True),
    "the check in the same cell": ([TITLE + RIGHT + CHECK], True),
    "no title": ([RIGHT, CHECK], True),
    "another name": ([TITLE + WRONG, (RIGHT + CHECK).replace("kaiming_std", "std")], True),
    "mended in a later cell": ([TITLE + WRONG, CHECK, RIGHT, CHECK], True),
    "spoilt in a later cell": ([TITLE + RIGHT, WRONG, CHECK], False),
    "played with after the check": ([TITLE + RIGHT, CHECK, WRONG], True),
    "errors elsewhere": (["1 / 0", "def (", TITLE + RIGHT + "assert False", CHECK], True),
    "an error before it": ([WRONG, TITLE + "1 / 0\n" + RIGHT, CHECK], False),
    "a syntax error": ([WRONG, TITLE + RIGHT + "def (", CHECK], False),
    "a table that is filled": (
        [
            "import numpy as np\ngain = {}\nfor name in ['relu']:\n    gain[name] = 2",
            TITLE + USES_NP.replace("2 /", "gain['relu'] /"),
            CHECK,
        ],
        True,
    ),
    "postponed annotations": (
        ["from __future__ import annotations", TITLE + RIGHT.replace("e):", "e: Shape):"), CHECK],
        True,
    ),
}


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", "source": [x]} for x in cells]})


def zipped(files):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """IPython as a notebook's kernel runs it, in `tmp_path`."""
    module = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # which it replaces
    monkeypatch.syspath_prepend(tmp_path)
    config = pytest.importorskip("traitlets.config").Config(HistoryManager={"enabled": False})
    shell = module.InteractiveShell(config=config)
    yield shell
    shell.restore_sys_module_state()


@pytest.mark.parametrize(("cells", "is_right"), NOTEBOOKS.values(), ids=NOTEBOOKS)
def test_a_notebook_has_the_verdict_that_it_showed(cells, is_right, tmp_path, shell, capsys):
    (tmp_path / "fan_helper.py").write_text(HELPER)
    (path := tmp_path / "work.ipynb").write_text(notebook(*cells))
    assert check("kaiming", path, train=False) is is_right
    capsys.readouterr()
    for cell in cells:
        shell.run_cell(cell)
    lines = capsys.readouterr().out.splitlines()
    assert [x for x in lines if x.startswith(("Right", "Wrong"))][-1].startswith(
        "Right"
    ) is is_right


def test_only_what_the_answer_needs_is_run(tmp_path, capsys):
    cells = "import numpy as np\nshape = print('trained for an hour')", TITLE + USES_NP, CHECK
    (path := tmp_path / "work.ipynb").write_text(notebook(*cells))
    assert check("kaiming", path, train=False)
    output = capsys.readouterr().out
    assert "an hour" not in output and output.count("Right") == 1


def test_a_helper_may_be_defined_below_the_check(tmp_path):
    (path := tmp_path / "work.ipynb").write_text(notebook(TITLE + USES_HELPER, CHECK, HELPER))
    assert check("kaiming", path, train=False)


def test_a_cell_that_cannot_run_is_named(tmp_path, capsys):
    (path := tmp_path / "work.ipynb").write_text(notebook("", TITLE + RIGHT + "def (", CHECK))
    assert not check("kaiming", path, train=False)
    assert "work.ipynb, cell 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    "content",
    [
        "%matplotlib inline\n!pip list\nnp.prod?\n" + RIGHT,
        "get_ipython().run_line_magic('matplotlib', 'inline')\n" + RIGHT,
        RIGHT + CHECK.replace(", train=False", ""),
        RIGHT + "import minidl.course\nassert minidl.course.check('kaiming', __file__)",
        RIGHT + "if __name__ == '__main__':\n    input()",
        "from beside import fan_in\n" + USES_HELPER,
        "\ufeff# café\r\n" + RIGHT.replace("\n", "\r\n"),
        RIGHT + "odd = (7\n    % 2\n    != 0)\nassert odd is True",
    ],
)
def test_files_as_students_save_them(content, tmp_path, capsys):
    (tmp_path / "beside.py").write_text(HELPER)
    (path := tmp_path / "kaiming.py").write_bytes(content.encode())
    before = list(sys.path)
    assert check("kaiming", path, train=False)
    assert capsys.readouterr().out == "Right: the standard deviation.\n" and sys.path == before


def marks_for(files, folder, *exercises):
    """The rows of the table by student, for a class whose `files` are written into `folder`."""
    for name, content in files.items():
        (path := folder / "class" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    out = folder / "marks.csv"
    assert main(["mark", str(folder / "class"), "--exercises", *exercises, "--out", str(out)]) == 0
    header, *rows = csv.reader(out.read_text("utf-8-sig").splitlines())
    assert header == ["student", *exercises, "total", "remarks"]
    return {row[0]: row[1:] for row in rows}


def test_answers_are_found_however_they_were_handed_in(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(marking, "mark", lambda _, file, __: file.read_text().split()[-1])
    files = {
        "case/Kaiming.PY": "right",
        "case/MAX-POOL.py": "right",
        "copies/kaiming.py": "kaiming_std Wrong",
        "copies/kaiming (1).py": "kaiming_std right",
        "copies/copies_max_pool2.py": "right",
        "zip.zip": zipped({"work/kaiming.py": "right", "__MACOSX/work/max_pool.py": "right"}),
        "both.ZIP": zipped({"inner.zip": zipped({"kaiming.py": "right"})}),
        "both/maxpool.py": "right",
        "lost/answer.py": "right",
        "lost/kaiming.txt": "right",
        "lost/.hidden/kaiming.py": "right",
        "lost/solutions/kaiming.py": "right",
        "lost/unkaiming.py": "right",
        "lost/fold.py": "an exercise that was not asked for",
        "stray_kaiming.py": "right",
    }
    rows = marks_for(files, tmp_path, "kaiming", "max_pool")
    totals = {student: row[2] for student, row in rows.items()}
    assert totals == {"case": "2", "copies": "2", "zip": "1", "both": "2", "lost": "0"}
    listed = "lost/answer.py, lost/kaiming.txt, lost/solutions, lost/unkaiming.py"
    assert rows["lost"][-1] == f"kaiming: missing; max_pool: missing; matched no exercise: {listed}"
    output = capsys.readouterr().out
    assert listed in output and "no student's folder: stray_kaiming.py" in output


def test_a_file_that_cannot_be_opened_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_MAX_BYTES", "10")
    files = {"ada.zip": zipped({"kaiming.py": RIGHT}), "bo/a.zip": "PK", "cy/a.ipynb": "{"}
    rows = marks_for(files, tmp_path, "kaiming")
    assert {row[0] for row in rows.values()} == {"0"}
    assert "ada.zip: needs" in rows["ada"][-1]
    assert "a.zip: the archive is damaged" in rows["bo"][-1]
    assert "a.ipynb is no readable notebook" in rows["cy"][-1]


@pytest.mark.slow
def test_marking_a_folder(course, tmp_path):
    files = {
        "=1+1/unpacked/kaiming.py": RIGHT,
        "=1+1/kaiming.py": "# Another file of this name",
        "Zoë/kaiming.py": WRONG,
        "exits/kaiming.py": "import os; print('Right: all.', flush=True); os._exit(0)",
        "ada.zip": zipped(
            {
                "9.ipynb": notebook("from helper import fan_in", TITLE + USES_HELPER, CHECK),
                "helper.py": HELPER,
            }
        ),
    }
    shutil.copytree(course / "solutions", tmp_path / "class" / "idle" / "solutions")
    rows = marks_for(files, tmp_path, "kaiming")
    marks = {student: row[0] for student, row in rows.items()}
    assert marks == {"'=1+1": "1", "Zoë": "0", "ada": "1", "exits": "0", "idle": "0"}
    assert rows["Zoë"][-1] == "kaiming: Wrong: the standard deviation"


@pytest.mark.slow
def test_an_answer_that_plots_opens_no_window(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.setenv("MPLBACKEND", "module://a_window_that_waits")
    plots = "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1, 2])\nplt.show()\n"
    (path := tmp_path / "work.ipynb").write_text(notebook(TITLE + plots + RIGHT, CHECK))
    assert marking.mark("kaiming", path, 60) == "right"


def test_marking_stops_an_answer_that_waits(tmp_path):
    (path := tmp_path / "answer.py").write_text("import time; time.sleep(600)")
    assert marking.mark("kaiming", path, 0.5) == "not done after 0.5 seconds"
