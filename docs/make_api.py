"""Writes api.md from the docstrings, and the last table of pytorch.md. Tests keep both current."""

import importlib
import inspect
import re
from functools import cached_property
from pathlib import Path

from minidl.core import torch_hints

PAGE = Path(__file__).with_name("api.md")
HABITS_PAGE, HABITS_HEADER = PAGE.with_name("pytorch.md"), "| PyTorch's spelling | write |\n"
MODULES = [
    "minidl",
    "minidl.nn",
    "minidl.nn.functional",
    "minidl.nn.init",
    "minidl.optim",
    "minidl.data",
    "minidl.models",
    "minidl.training",
    "minidl.training.distributed",
    "minidl.explain",
    "minidl.explain.pages",
    "minidl.export",
    "minidl.course",
    "minidl.core.window",
]
# Members that other files of the package need, and users do not.
INTERNAL = {"adopt", "node", "table", "has_room_for", "memoize", "all_within", "optimizer_steps"}
INTERNAL |= {"Backend.note_write", "Tape.on_call", "scalar", "update_running"}
NOT_MADE_BY_USERS = {"Trainer"}
# What a kernel is handed. These modules also hold much that is not public.
CLASSES = {"minidl.core.window": ["Window", "Axis"]}
UNLISTED = {"minidl": ["abs", "round"]}  # public, but not in `__all__`
HEADER = """# API reference

Made from the docstrings by `python docs/make_api.py`. A program that uses these names keeps working
in later releases. Whatever is not listed here or described in the other pages may change.
"""


def signature(value):
    """The parameters and their defaults, without annotations, `self` and private fields."""
    if isinstance(value, property) or not callable(value):
        return ""
    if inspect.isclass(value) and (
        value.__name__ in NOT_MADE_BY_USERS or not inspect.isfunction(value.__init__)
    ):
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
    parts = [base for base in cls.__bases__ if base.__module__.startswith("minidl.core.tensor_")]
    for name in [name for part in (cls, *parts) for name in vars(part)]:
        value = getattr(cls, name, None)
        is_code = inspect.isfunction(value) or isinstance(value, property | cached_property)
        is_internal = name.startswith("_") or {name, f"{cls.__name__}.{name}"} & INTERNAL
        if is_code and value.__doc__ and not is_internal:
            yield f"- `{name}{signature(value)}`: {' '.join(value.__doc__.split())}"


def render():
    parts, seen = [HEADER], set()
    for path in MODULES:
        module = importlib.import_module(path)
        parts.append(f"## `{path}`\n\n{prose(module)}\n")
        names = CLASSES.get(path) or sorted(module.__all__ + UNLISTED.get(path, []), key=str.lower)
        for name in names:
            value = getattr(module, name)
            if not callable(value) or value in seen:
                continue
            seen.add(value)
            parts.append(f"### {name}\n\n`{name}{signature(value)}`\n\n{prose(value)}\n")
            if inspect.isclass(value) and (lines := list(members(value))):
                parts.append("\n".join(lines) + "\n")
    return "\n".join(parts)


def render_habits():
    """pytorch.md, with its last table made anew."""
    rows = [("`inplace=`", torch_hints.ADVICE["inplace"])]
    for theirs, ours in torch_hints.ARGUMENTS.items():
        rows.append((f"`{theirs}=`", torch_hints.ADVICE.get(theirs, f"`{ours}=`")))
    for owner, spellings in torch_hints.NAMES.items():
        for names, ours in spellings.items():
            first, *others = names.split()
            shown = [f"{owner.replace('minidl', 'torch')}.{first}", *others]
            rows.append((", ".join(f"`{name}`" for name in shown), ours))
    start = HABITS_PAGE.read_text("utf-8").split(HABITS_HEADER)[0]
    return start + HABITS_HEADER + "|---|---|\n" + "".join(f"| {a} | {b} |\n" for a, b in rows)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
    HABITS_PAGE.write_text(render_habits(), encoding="utf-8")
