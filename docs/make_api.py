"""Writes api.md from the docstrings. A test fails when the page is out of date."""

import importlib
import inspect
import re
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "minidl",
    "minidl.nn",
    "minidl.nn.functional",
    "minidl.optim",
    "minidl.data",
    "minidl.models",
    "minidl.training",
    "minidl.training.distributed",
    "minidl.explain",
    "minidl.explain.pages",
    "minidl.export",
]
# Members that other files of the package need, and users do not.
INTERNAL = {"adopt", "node", "overwritten", "seed_backward", "table", "has_room_for"}
HEADER = """# API reference

Made from the docstrings by `python docs/make_api.py`. A program that uses these names keeps working
in later releases. Whatever is not listed here or described in the other pages may change.
"""


def signature(value):
    """The parameters and their defaults, without annotations, `self` and private fields."""
    if isinstance(value, property) or not callable(value):
        return ""
    if inspect.isclass(value) and not inspect.isfunction(value.__init__):
        return ""
    shown = []
    for parameter in inspect.signature(value).parameters.values():
        if parameter.name != "self" and not parameter.name.startswith("_"):
            shown.append(parameter.replace(annotation=parameter.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", str(inspect.Signature(shown)))


def prose(value):
    """A docstring as Markdown, with its examples fenced."""
    paragraphs = inspect.cleandoc(value.__doc__).split("\n\n")
    return "\n\n".join(f"```pycon\n{p}\n```" if p.startswith(">>>") else p for p in paragraphs)


def members(cls):
    """The documented methods and properties that `cls` itself defines."""
    for name in vars(cls):
        value = getattr(cls, name, None)
        is_code = inspect.isfunction(value) or isinstance(value, property)
        if is_code and value.__doc__ and not name.startswith("_") and name not in INTERNAL:
            yield f"- `{name}{signature(value)}`: {' '.join(value.__doc__.split())}"


def render():
    parts, seen = [HEADER], set()
    for path in MODULES:
        module = importlib.import_module(path)
        parts.append(f"## `{path}`\n\n{prose(module)}\n")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if not callable(value) or value in seen:
                continue
            seen.add(value)
            parts.append(f"### {name}\n\n`{name}{signature(value)}`\n\n{prose(value)}\n")
            if inspect.isclass(value) and (lines := list(members(value))):
                parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
