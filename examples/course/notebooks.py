"""Make a Jupyter notebook of each chapter of "Inside minidl". It needs the `notebooks` extra."""

import argparse
import posixpath
import re
import shutil
from pathlib import Path
from urllib.parse import quote

import jupytext

from minidl.course.checking import BY_NAME
from minidl.course.marking import CELL_TITLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CHAPTERS = ROOT / "docs" / "course"
INTRODUCTION = """# Inside minidl

Open a chapter, and run its cells in order with Shift+Enter, or with the ▶ button above them. Each
has an exercise: fill in its cell and run it. The cell below it checks your answer, and then trains
a network with it. The [glossary](../glossary.md) explains the terms.

"""
# Code is matched too, since `f[i](x)` would look like a link. Links to other hosts are not.
CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`]*`|\[([^]]+)\]\(([^)#:]*)(?:#([^)]*))?\)", re.S | re.M)


def write_notebooks(
    folder: Path, answers: str = "exercises", kernel: str = "python3", advice: str = ""
) -> list[str]:
    """Returns the names of the notebooks that were already there. They may hold work, and stay.

    `advice` goes on the first page, above the list of chapters.
    """
    folder.mkdir(parents=True, exist_ok=True)
    table = re.search(r"^\| chapter .*?\n\n", _read(CHAPTERS / "README.md"), re.S | re.M)
    assert table is not None
    pages = {CHAPTERS / "README.md": INTRODUCTION + advice + table[0]}
    pages |= {chapter: _read(chapter) for chapter in CHAPTERS.glob("[0-9]*.md")}
    kept, written = [], set(pages)
    for page, text in sorted(pages.items()):
        text = _with_local_links(_without_results(text), page, folder, written)
        notebook = jupytext.reads(_as_cells(text, answers), fmt="md")
        notebook.metadata = {
            "kernelspec": {"name": kernel, "display_name": "Python", "language": "python"}
        }
        path = folder / _place(page)
        if path.exists():
            kept.append(path.name)
        else:
            jupytext.write(notebook, path)
    return kept


def _place(file: Path) -> str:
    """Where a file of the project goes, among the notebooks."""
    if file.parent == CHAPTERS and re.fullmatch(r"(README|\d.*)\.md", file.name):
        return f"{file.stem}.ipynb"
    if file.parent == CHAPTERS and file.suffix != ".md":
        return f"pictures/{file.name}"
    if file.is_relative_to(ROOT / "minidl"):  # a folder of that name would hide the package
        return f"source/{file.relative_to(ROOT / 'minidl').as_posix()}"
    return f"manual/{file.relative_to(ROOT).as_posix()}"


def _with_local_links(text: str, page: Path, folder: Path, written: set[Path]) -> str:
    """Make each link of `page` lead to something in `folder`, and copy there what is not yet."""

    def local(match: re.Match[str]) -> str:
        words, link, anchor = match.groups()
        if words is None:
            return match[0]
        target = (page.parent / link).resolve() if link else page
        if target.parent == HERE / "exercises":
            return "the cell below"
        if target.is_dir():
            return f"{words} (`{target.relative_to(ROOT).as_posix()}` in minidl's repository)"
        if target not in written:
            written.add(target)
            copy = folder / _place(target)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if target.suffix == ".md":
                copy.write_text(_with_local_links(_read(target), target, folder, written), "utf-8")
            else:
                shutil.copyfile(target, copy)
        address = posixpath.relpath(_place(target), posixpath.dirname(_place(page)) or ".")
        address += _jupyter_anchor(target, anchor)
        return f"[{words.replace('`', '')}]({address})"  # JupyterLab does not colour code as a link

    return CODE_OR_LINK.sub(local, text)


def _jupyter_anchor(page: Path, anchor: str | None) -> str:
    """GitHub calls the heading "Step 1: Add" `#step-1-add`, and Jupyter `#Step-1:-Add`."""
    for heading in re.findall(r"^#+ (.*)", _read(page), re.M) if anchor else []:
        name = heading.replace("`", "").replace(" ", "-")
        if re.sub(r"[^\w-]", "", name).lower() == anchor:
            return f"#{quote(name)}"
    return ""


def _without_results(text: str) -> str:
    """Drop what the cells will show by themselves: printed text, and a picture right below code."""
    text = re.sub(r"(^```python\n(?:(?!```).*\n)*```\n)\n!\[.*\)\n", r"\1", text, flags=re.M)
    return re.sub(r"^```text\n.*?^```\n", "", text, flags=re.S | re.M)


def _as_cells(text: str, answers: str) -> str:
    """Turn each command into Python."""

    def exercise(command: re.Match[str]) -> str:
        name = command[1]
        code = _read(HERE / answers / f"{name}.py").split('"""', 2)[2].strip()  # less its docstring
        code = re.sub(r"  # noqa.*", "", code)
        check = f'from minidl.course import check\n\ncheck("{name}", {BY_NAME[name].answer_name})'
        return _cell(f"{CELL_TITLE.format(name)}\n{code}") + _cell(check)

    def pages(commands: re.Match[str]) -> str:
        names = re.findall(r"minidl explain (\w+)", commands[1])
        return "".join(_cell(f"from minidl.explain import pages\n\npages.{x}()") for x in names)

    text = re.sub(r"^```sh\n(.*?)^```\n", pages, text, flags=re.S | re.M)
    text = re.sub(r"```console\n\$ python examples/course/check.py (\w+)\n```\n", exercise, text)
    return re.sub(r"\n{3,}(?=```|[A-Z#\[])", "\n\n", text)  # or Jupytext starts an empty cell


def _cell(code: str) -> str:
    return f"```python\n{code}\n```\n\n"


def _read(path: Path) -> str:
    return path.read_text("utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", nargs="?", type=Path, default="notebooks", help="default: notebooks"
    )
    parser.add_argument("--solutions", action="store_true", help="fill the exercises in")
    options = parser.parse_args()
    if kept := write_notebooks(options.folder, "solutions" if options.solutions else "exercises"):
        print(f"Kept as they were: {', '.join(kept)}. Delete one to have it made anew.")
    print(f"Open them with: jupyter lab {options.folder / 'README.ipynb'}")
