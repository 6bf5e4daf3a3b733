"""The manual is true: its code prints what it shows, its links work, its reference is current."""

import doctest
import importlib
import linecache
import pkgutil
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import minidl
from minidl import cli
from minidl._support.extras import MissingExtraError

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"^```(python|sh)\n(.*?)^```(?:\n\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL
)
OPTIONAL = {"torch", "onnx", "onnxruntime", "PIL", "matplotlib"}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def run_commands(text, capsys):
    for line in filter(str.strip, text.splitlines()):
        program, *arguments = shlex.split(line, comments=True)
        assert program == "minidl", f"only minidl's commands belong in an sh block: {line}"
        status, errors = cli.main(arguments), capsys.readouterr().err
        if status and "pip install" in errors:
            pytest.skip(errors)
        assert status == 0, errors


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name_of
)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # `--model nets.py:Net` adds its folder
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        if block[1] == "sh":
            run_commands(block[2], capsys)
            continue
        Path("demo.py").write_text(block[2], "utf-8")  # a Tape quotes its lines
        if name := re.match(r"# (\w+\.py)\n", block[2]):  # a file that the reader is to save
            Path(name[1]).write_text(block[2], "utf-8")
        linecache.clearcache()
        capsys.readouterr()
        try:
            exec(compile(block[2], "demo.py", "exec"), names)
        except (MissingExtraError, ModuleNotFoundError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name not in OPTIONAL:
                raise
            pytest.skip(str(error))
        assert block[3] is None or capsys.readouterr().out == block[3]


def reading_guide():
    """The guide's code, and its table as `{file: functions}`."""
    text = (ROOT / "docs" / "architecture.md").read_text("utf-8")
    guide = text.split("## Where to start reading")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \|", guide, re.MULTILINE)
    return BLOCK.search(guide)[2], {file: re.findall("`(.*?)`", names) for file, names in rows}


def test_the_reading_guide_names_functions_that_run():
    (code, table), called = reading_guide(), set()
    minidl.nn.functional.checks._cached.cache_clear()  # as in a new process
    sys.setprofile(
        lambda frame, *_: called.add((frame.f_code.co_filename, frame.f_code.co_qualname))
    )
    try:
        exec(code, {})
    finally:
        sys.setprofile(None)
    package = Path(minidl.__file__).parent
    named = {(str(package / file), name) for file, names in table.items() for name in names}
    assert len(named) > 15 and named - called == set()


def test_the_readme_gives_the_real_sizes():
    def lines(*paths):
        return sum(len(path.read_text("utf-8").splitlines()) for path in paths)

    section = PAGES[0].read_text("utf-8").split("## Reading it")[1].split("\n## ")[0]
    package, listed = ROOT / "minidl", {"_support/"}
    for folders, stated in re.findall(
        r"^\|.*?\| (`.*`) \|.*\| ([\d,]+) \|$", section, re.MULTILINE
    ):
        listed.update(names := re.findall("`(.*?)`", folders))
        files = [path for name in names for path in (package / name).rglob("*.py")]
        assert int(stated.replace(",", "")) == pytest.approx(lines(*files), rel=0.05)
    assert listed == {f"{path.parent.name}/" for path in package.glob("*/__init__.py")}
    engine = int(re.search(r"about (\d+) lines", section)[1])
    assert engine == pytest.approx(lines(package / "core/engine.py"), rel=0.1)
    assert "nine files" in section and len(reading_guide()[1]) == 9


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [p.name for p in (ROOT / "docs").glob("*.md") if f"docs/{p.name}" not in readme] == []


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert script["render"]() == script["PAGE"].read_text("utf-8"), "run python docs/make_api.py"
    assert script["render_habits"]() == script["HABITS_PAGE"].read_text("utf-8")


@pytest.mark.usefixtures("on_cpu")
def test_the_examples_in_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"minidl": minidl, "nn": minidl.nn, "F": minidl.nn.functional}
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs=names)
        for module in pkgutil.walk_packages(minidl.__path__, "minidl.")
        if not module.name.startswith(("minidl.backend.", "minidl.__main__"))
    ]
    assert sum(result.attempted for result in results) > 10
    assert sum(result.failed for result in results) == 0
