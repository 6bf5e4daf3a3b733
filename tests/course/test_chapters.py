"""What the chapters show is true: their pictures and their pointers to the source."""

import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[2] / "docs" / "course"
CHAPTERS = sorted(DOCS.glob("[0-9]*.md"), key=lambda path: int(path.name.split("-")[0]))
each_chapter = pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)


@each_chapter
def test_the_names_to_read_are_in_the_linked_files(chapter):
    rows = re.findall(r"^\| \[.*?\]\((.*?)\) \| (.*) \|$", chapter.read_text("utf-8"), re.MULTILINE)
    assert rows
    for link, advice in rows:
        path = DOCS / link
        files = path.glob("*.py") if path.is_dir() else [path]
        source = "".join(file.read_text("utf-8") for file in files)
        for name in re.findall(r"`([\w.]+)`", advice):
            assert re.search(rf"(def|class) {name.split('.')[-1]}\b", source), (link, name)


def test_the_pictures_are_what_minidl_computes_today(course, monkeypatch):
    monkeypatch.syspath_prepend(course / "pictures")
    pictures = runpy.run_path(str(course / "pictures" / "draw.py"))["PICTURES"]
    for picture in pictures:
        name = f"{picture.__name__}.svg"
        assert any(f"]({name})" in chapter.read_text("utf-8") for chapter in CHAPTERS)
        assert (DOCS / name).read_text("utf-8") == picture().svg(), "run pictures/draw.py"
        assert (DOCS / name).read_bytes().isascii()  # or JupyterLite does not show it
