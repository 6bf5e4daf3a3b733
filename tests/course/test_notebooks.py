"""The chapters as notebooks, in a real kernel."""

import re
import runpy
from pathlib import Path
from urllib.parse import unquote

import pytest

from minidl.cli import main
from minidl.course import EXERCISES

pytest.importorskip("jupytext")
nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")

ROOT = Path(__file__).resolve().parents[2]
CHAPTERS = sorted((ROOT / "docs" / "course").glob("[0-9]*.md"))
script = runpy.run_path(str(ROOT / "examples/course/notebooks.py"))
write_notebooks = script["write_notebooks"]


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


def test_every_link_leads_to_a_file_and_to_its_heading(solved):
    pages = {path: path.read_text("utf-8") for path in solved.rglob("*.md")}
    for path in solved.glob("*.ipynb"):
        cells = nbformat.read(path, 4).cells
        pages[path] = "\n".join(x.source for x in cells if x.cell_type == "markdown")
    assert solved / "manual/docs/glossary.md" in pages
    for path, text in pages.items():
        prose = re.sub(r"```.*?```|`[^`]*`", "", text, flags=re.S)
        for link, anchor in re.findall(r"\]\(([^:#)]*)#?([^:)]*)\)", prose):
            target = (path.parent / link).resolve()
            assert target.is_file()
            if anchor:
                headings = re.findall(r"^#+ (.*)", pages[target].replace("`", ""), re.M)
                assert unquote(anchor) in [heading.replace(" ", "-") for heading in headings]


def test_an_anchor_is_translated_and_a_cells_own_picture_is_dropped(tmp_path):
    (tmp_path / "page.md").write_text("## Step 1: `add`\n")
    assert script["_jupyter_anchor"](tmp_path / "page.md", "step-1-add") == "#Step-1%3A-add"
    code, picture = "```python\nshow()\n```\n", "\n![A digit](digit.svg)\n"
    kept = f"\nWords.\n{picture}"
    assert script["_without_results"](code + picture + kept + code + kept) == (code + kept) * 2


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
