"""Keeps released import paths working, in programs and in pickles, after their code has moved."""

import contextlib
import importlib
import importlib.util
import sys
import tomllib
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def _homes(name: str) -> list[str]:
    """The modules that hold the code of the released module `name`. Empty if it has not moved."""
    old = name.removeprefix("minidl.")
    if listed := [f"minidl.{new}" for new, olds in _TABLE["modules"].items() if old in olds]:
        return listed
    package, _, module = name.rpartition(".")
    moved_along = [f"{home}.{module}" for home in (_homes(package) if "." in old else [])]
    with contextlib.suppress(ModuleNotFoundError):  # its new home is no package
        return list(filter(importlib.util.find_spec, moved_along))
    return []


class _OldPath(ModuleType):
    """Stands at a released path, and passes every use on to the new ones."""

    __path__: list[str] = []  # noqa: RUF012

    def _modules(self) -> list[ModuleType]:
        return [importlib.import_module(home) for home in _homes(self.__name__)]

    def __getattr__(self, name: str) -> Any:
        for spelling in (name, _TABLE["names"].get(name, name)):
            for module in self._modules():
                if hasattr(module, spelling):
                    return getattr(module, spelling)
        if name == "__all__":
            return [name for name in dir(self) if not name.startswith("_")]
        if _homes(f"{self.__name__}.{name}"):
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        elif not isinstance(value, _OldPath):  # the module autograd.grad must not hide the function
            owners = [module for module in self._modules() if name in vars(module)]
            setattr((owners or self._modules())[0], name, value)

    def __dir__(self) -> list[str]:
        return sorted({name for module in self._modules() for name in vars(module)})


class _Finder:
    """Answers an import of a released path."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_moved = name.startswith("minidl.") and _homes(name)
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldPath(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_Finder())
for _path in ("minidl.tensor", "minidl.nn.functional.embedding"):
    sys.modules[_path] = _OldPath(_path)  # importing it would hide the function of its name
