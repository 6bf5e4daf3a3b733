"""Make a Jupyter notebook of each chapter of "Inside minidl". It needs the `notebooks` extra."""

import argparse
import re
import shutil
from pathlib import Path

import jupytext

from minidl.course.checking import BY_NAME
from minidl.course.marking import CELL_TITLE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CHAPTERS = ROOT / "docs" / "course"
INTRODUCTION = """# Inside minidl

Open a chapter, and run its cells in order with Shift+Enter. Each ends with an exercise: fill in its
cell and run it. The cell below it checks your answer, and then trains a network with it.

"""


def write_notebooks(folder: Path, answers: str = "exercises", kernel: str = "python3") -> list[str]:
    """Returns the names of the notebooks that were already there. They may hold work, and stay."""
    folder.mkdir(parents=True, exist_ok=True)
    table = re.search(r"^\| chapter .*?\n\n", _read(CHAPTERS / "README.md"), re.S | re.M)
    assert table is not None
    pages = {"README": INTRODUCTION + table[0]}
    pages |= {chapter.stem: _read(chapter) for chapter in CHAPTERS.glob("[0-9]*.md")}
    kept = []
    for name, text in sorted(pages.items()):
        notebook = jupytext.reads(_as_cells(_with_local_links(text, folder), answers), fmt="md")
        notebook.metadata = {
            "kernelspec": {"name": kernel, "display_name": "Python", "language": "python"}
        }
        path = folder / f"{name}.ipynb"
        if path.exists():
            kept.append(path.name)
        else:
            jupytext.write(notebook, path)
    return kept


def _with_local_links(text: str, folder: Path) -> str:
    """Make each link lead to something in `folder`, and copy the pictures and sources there."""

    def local(link: re.Match[str]) -> str:
        words, target = link[1], (CHAPTERS / link[2]).resolve()
        place = target.relative_to(ROOT).as_posix()
        if target.parent == HERE / "exercises":
            return "the cell below"
        if target.suffix == ".md":
            is_chapter = target.parent == CHAPTERS
            return f"[{words}]({target.stem}.ipynb)" if is_chapter else f"{words} (`{place}`)"
        # A folder called minidl would hide the installed package.
        copy = re.sub("^docs/course/", "pictures/", re.sub("^minidl/", "source/", place))
        (folder / copy).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(target, folder / copy)
        return f"[{words.strip('`')}]({copy})"  # JupyterLab does not colour code as a link

    # Only outside code blocks, where `f[i](x)` would look like a link.
    parts = re.split(r"(^```.*?^```\n)", text, flags=re.S | re.M)
    parts[::2] = [re.sub(r"\[([^]]+)\]\(([^)#]+)[^)]*\)", local, part) for part in parts[::2]]
    return "".join(parts)


def _as_cells(text: str, answers: str) -> str:
    """Drop the printed results, and turn each command into Python."""

    def exercise(command: re.Match[str]) -> str:
        name = command[1]
        code = _read(HERE / answers / f"{name}.py").split('"""', 2)[2].strip()  # less its docstring
        code = re.sub(r"  # noqa.*", "", code)
        check = f'from minidl.course import check\n\ncheck("{name}", {BY_NAME[name].answer_name})'
        return _cell(f"{CELL_TITLE.format(name)}\n{code}") + _cell(check)

    def pages(commands: re.Match[str]) -> str:
        names = re.findall(r"minidl explain (\w+)", commands[1])
        return "".join(_cell(f"from minidl.explain import pages\n\npages.{x}()") for x in names)

    text = re.sub(r"^```text\n.*?^```\n", "", text, flags=re.S | re.M)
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
