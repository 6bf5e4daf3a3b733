"""Describes the public names, signatures and flags of the minidl that is installed.

At each release, run `python tests/release/surface.py > tests/release/COMMIT.json`.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pkgutil

import minidl
from minidl import cli

PACKAGES = [
    "minidl",
    *("minidl.backend", "minidl.data", "minidl.explain", "minidl.explain.pages", "minidl.export"),
    *("minidl.models", "minidl.nn", "minidl.nn.functional", "minidl.optim", "minidl.training"),
    *("minidl.course", "minidl.nn.init", "minidl.training.distributed"),
]
# What the docs and the examples import from other modules.
OTHER_NAMES = {
    "minidl.backend.reference": ["ReferenceBackend"],
    "minidl.data.digits": ["looks_like_digits", "read_digit"],
    "minidl.data.images": ["read_image"],
    "minidl.extras": ["MissingExtraError", "require"],
    "minidl.window": ["Axis", "Shape", "Window", "ceil_div", "pooling", "sliding", "transposed"],
}
# Members that the API reference leaves out.
INTERNAL = {"adopt", "known_range", "node", "overwritten", "seed_backward", "table", "has_room_for"}
INTERNAL |= {"on_forward", "on_backward", "on_call", "memoize", "all_within", "optimizer_steps"}
INTERNAL |= {"scalar", "update_running", "Backend.note_write"}


def parameters(function):
    """Each parameter as "name kind default", or None if there is no signature."""
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    shown = [(p.name, p.kind.name, getattr(p.default, "__name__", repr(p.default))) for p in found]
    return [" ".join(words) for words in shown if not words[0].startswith("_")]


def describe(name, value):
    """The signature of `value` and, for a class, those of its members, by dotted name."""
    yield name, parameters(value) if inspect.isclass(value) or inspect.isfunction(value) else None
    if not inspect.isclass(value):
        return
    ours = [cls for cls in value.__mro__ if cls.__module__.startswith("minidl")]
    for member in sorted({member for cls in ours for member in vars(cls)} - INTERNAL):
        if f"{value.__name__}.{member}" in INTERNAL or not hasattr(value, member):
            continue  # the second is a hint for PyTorch's spelling
        found = getattr(value, member)
        is_operator = member.endswith("__") and inspect.isfunction(found)
        is_inherited = not is_operator and member not in vars(value)
        if is_inherited and issubclass(value, minidl.nn.Module | minidl.Backend):
            continue  # it is listed once, with the base class
        if not member.startswith("_"):
            yield f"{name}.{member}", parameters(found) if inspect.isfunction(found) else None
        elif is_operator and member in vars(value) and member not in ("__init__", "__deepcopy__"):
            yield f"{name}.{member}", None


def flags():
    """Each subcommand's options."""
    found = {}
    for command in sorted(cli.COMMANDS):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"{cli.__name__}.{command}").add_arguments(parser)
        found[command] = sorted(_options(parser))
    return found


def _options(parser):
    for action in parser._actions:
        yield from action.option_strings
        if isinstance(action.choices, list | tuple):
            yield from (f"{action.dest}={choice}" for choice in action.choices)


def surface():
    listed = {path: importlib.import_module(path).__all__ for path in PACKAGES} | OTHER_NAMES
    names, homes, fields = {}, set(), {}
    for path, exported in listed.items():
        for name in exported:
            value = getattr(importlib.import_module(path), name)
            names |= describe(f"{path}:{name}", value)
            if inspect.isclass(value) or inspect.isfunction(value):
                homes.add(f"{value.__module__}:{value.__name__}")
            if dataclasses.is_dataclass(value):
                fields[f"{path}:{name}"] = [field.name for field in dataclasses.fields(value)]
    modules = [module.name for module in pkgutil.walk_packages(minidl.__path__, "minidl.")]
    return {
        "names": names,
        "homes": sorted(home for home in homes if home.startswith("minidl")),
        "fields": fields,
        "modules": [name for name in modules if name != "minidl.__main__"],
        "flags": flags(),
    }


if __name__ == "__main__":
    lines = json.dumps(surface(), indent=1).replace("\n   ", " ").replace("\n  ]", " ]")
    print(lines)
