"""Imports an optional dependency when it is first used."""

import importlib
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
