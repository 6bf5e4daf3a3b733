"""The chapters as notebooks, in a real kernel."""

import re
import runpy
from pathlib import Path

import pytest

from minidl.cli import main
from minidl.course import EXERCISES

pytest.importorskip("jupytext")
nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

ROOT = Path(__file__).resolve().parents[2]
CHAPTERS = sorted((ROOT / "docs" / "course").glob("[0-9]*.md"))
write_notebooks = runpy.run_path(str(ROOT / "examples/course/notebooks.py"))["write_notebooks"]


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("solved")
    write_notebooks(folder, "solutions")
    return folder


def outputs_of(notebook, folder):
    nbclient.execute(notebook, cwd=folder, timeout=300)
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def printed(outputs):
    return "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_notebook_prints_what_its_chapter_shows_and_trains(chapter, solved):
    notebook = nbformat.read(solved / f"{chapter.stem}.ipynb", 4)
    assert all(cell.source.strip() and "```" not in cell.source for cell in notebook.cells)
    output, text = printed(outputs_of(notebook, solved)), chapter.read_text("utf-8")
    for shown in re.findall(r"```text\n(.*?)```", text, re.S):
        assert shown in output
    accuracies = [float(x) for x in re.findall(r"unseen digits: ([\d.]+)%", output)]
    assert len(accuracies) == text.count("check.py") and min(accuracies) > 80


def test_every_link_leads_to_a_file(solved):
    for path in solved.glob("*.ipynb"):
        cells = [x.source for x in nbformat.read(path, 4).cells if x.cell_type == "markdown"]
        targets = re.findall(r"\]\((.*?)\)", "".join(cells))
        assert targets and [x for x in targets if not (solved / x).is_file()] == []


def test_a_students_work_is_kept(tmp_path):
    (tmp_path / "1-tape.ipynb").write_text("mine")
    assert write_notebooks(tmp_path) == ["1-tape.ipynb"]
    assert (tmp_path / "1-tape.ipynb").read_text() == "mine"


def test_notebooks_are_marked(tmp_path):
    write_notebooks(tmp_path / "class" / "ada", "solutions")
    write_notebooks(tmp_path / "class" / "idle")
    write_notebooks(tmp_path / "class" / "idle" / ".ipynb_checkpoints", "solutions")
    (tmp_path / "class" / "torn").mkdir()
    (tmp_path / "class" / "torn" / "work.ipynb").write_text('{"cells": [')
    assert main(["mark", str(tmp_path / "class"), "--out", str(tmp_path / "marks.csv")]) == 0
    _, ada, idle, torn = (tmp_path / "marks.csv").read_text("utf-8").splitlines()
    assert ada == f"ada,{'1,' * len(EXERCISES)}{len(EXERCISES)},"
    assert idle.count("Not started") == len(EXERCISES)
    assert "work.ipynb is no readable notebook" in torn


def test_what_minidl_shows_in_a_notebook(tmp_path):
    pytest.importorskip("matplotlib")
    cells = [
        "import minidl\nfrom minidl import nn",
        "with minidl.Tape() as tape:\n    minidl.ones(2).exp()\ntape",
        "data = minidl.data.load('sample')[1]\n"
        "model = nn.Sequential(nn.Flatten(), nn.Linear(784, 10))\n"
        "history = minidl.fit(model, data, minidl.optim.Adam(model.parameters()))",
        "minidl.explain.plots.learning_curves(history)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in cells])
    outputs_of(notebook, tmp_path)
    _, (tape,), training, (figure,) = (cell.outputs for cell in notebook.cells)
    assert "In[2]:2" in tape.data["text/html"] and "image/svg+xml" in tape.data["text/html"]
    assert re.search(r"\d+%\|", printed(training))
    assert "image/png" in figure.data
