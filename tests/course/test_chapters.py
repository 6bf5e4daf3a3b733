"""What the chapters show is true: their pictures, their pointers to the source, their formulas."""

import re
import runpy
from pathlib import Path

import pytest

from minidl.course import EXERCISES

DOCS = Path(__file__).resolve().parents[2] / "docs" / "course"
CHAPTERS = sorted(DOCS.glob("[0-9]*.md"), key=lambda path: int(path.name.split("-")[0]))
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)


def read(path):
    return path.read_text("utf-8")


@pytest.fixture
def drawing(course, monkeypatch):
    monkeypatch.syspath_prepend(course / "pictures")
    return runpy.run_path(str(course / "pictures" / "draw.py"))


@each_chapter
def test_the_names_to_read_are_in_the_linked_files(chapter):
    rows = re.findall(r"^\| \[.*?\]\((.*?)\) \| (.*) \|$", read(chapter), re.MULTILINE)
    assert rows
    for link, advice in rows:
        for name in re.findall(r"`([\w.]+)`", advice):
            assert re.search(rf"(def|class) {name.split('.')[-1]}\b", read(DOCS / link)), name


@each_chapter
def test_each_problem_has_an_answer(chapter):
    def numbers(text, title):
        return re.findall(r"^\d\.", text.split(f"## {title}\n")[1].split("\n## ")[0], re.MULTILINE)

    problems = numbers(read(chapter), "Problems")
    assert len(problems) >= 2
    assert problems == numbers(read(DOCS / "answers.md"), f"Chapter {CHAPTERS.index(chapter)}")


def test_the_chapters_set_every_exercise_in_order():
    set_there = re.findall(r"^\$ .*check.py (\w+)$", "".join(map(read, CHAPTERS)), re.MULTILINE)
    assert tuple(set_there) == EXERCISES


@pytest.mark.parametrize("page", sorted(DOCS.glob("*.md")), ids=lambda path: path.stem)
def test_formulas_survive_githubs_markdown(page):
    """GitHub reads the Markdown first, and looks for mathematics in what is left."""
    prose = re.sub(r"^```.*?^```|`[^`]*`", "", read(page), flags=re.DOTALL | re.MULTILINE)
    formulas = re.compile(r"(?<=\n\n)\$\$[^$\n]+\$\$(?=\n\n)|(?<=[\s(])\$[^$\n]+\$(?=[\s.,:;?)])")
    assert "$" not in formulas.sub("", prose)
    for formula in formulas.findall(prose):
        # An escape, HTML, a table's bar, emphasis, a link, and a command that GitHub forbids.
        assert not re.search(r"\\\W|[<>&|*]|\W_|\]\(|operatorname", formula), formula


def test_the_diagrams_are_what_minidl_computes_today(drawing):
    for draw in drawing["DIAGRAMS"]:
        assert read(DOCS / f"{draw.__name__}.svg") == draw().svg(), "run pictures/draw.py"


def test_a_picture_after_a_block_is_what_the_block_shows(drawing):
    """This chapter trains nothing, so its picture is the same on every machine."""
    pictures = dict(drawing["shown_by"](DOCS / "3-convolution.md"))
    assert read(DOCS / "edges.svg") == pictures["edges.svg"].svg(), "run pictures/draw.py"


def test_every_picture_is_shown():
    shown = re.findall(r"\]\((\w+\.svg)\)", "".join(map(read, CHAPTERS)))
    assert sorted(shown) == sorted(path.name for path in DOCS.glob("*.svg"))
    assert all((DOCS / name).read_bytes().isascii() for name in shown)  # or JupyterLite shows none
