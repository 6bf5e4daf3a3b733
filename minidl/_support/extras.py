"""Imports an optional dependency, or a part of minidl, when it is first used."""

import importlib
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any


class MissingExtraError(ImportError, RuntimeError):
    """An optional dependency is not installed. The message gives the install command."""


def require(module: str, extra: str, purpose: str) -> Any:
    """Return `module`, or explain that `purpose` needs the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module.partition('.')[0]}, which could not be imported ({error}). "
            f'In the minidl folder, run: pip install ".[{extra}]"'
        ) from error


def submodules_on_demand(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`, which imports a submodule when it is first used."""

    def find(name: str) -> Any:
        if not name.isidentifier() or name[0] == "_" or not find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return find
