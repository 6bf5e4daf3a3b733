"""Keeps released import paths working, in programs and in pickles, after their code has moved."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_FORMATS = "archives", "folders", "idx", "npz", "table_layout", "tables"

# From old to new, below `minidl`. A package takes its modules along, unless they are listed.
MOVED = {
    **{f"data.{name}": f"data.formats.{name}" for name in _FORMATS},
    "backend.compiled": "backend.numba",
    "backend.cuda": "backend.cupy",
    "backend.threads": "backend.cpu.threads",
    "backend.tuned.memory": "backend.cpu.memory",
    "backend.tuned": "backend.numpy",
    "explain.checkup": "explain.health",
    "explain.notes": "graph.notes",
    "explain.overview": "explain.summary",
    "explain.recording": "explain.tape",
    "explain.source": "graph.source",
    "explain.trial": "explain.arguments",
    "finite_differences": "autograd.finite_differences",
    "gradient_check": "autograd.gradcheck",
    "gradient_faults": "autograd.diagnosis",
    "optim.algorithms": "optim",
}


class _Finder:
    """Answers an old path with the module at the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        for old, new in MOVED.items():
            if f"{name}.".startswith(f"minidl.{old}."):
                target = name.replace(old, new, 1)
                found = importlib.util.find_spec(target)
                return found and ModuleSpec(name, self, origin=target)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.origin)


sys.meta_path.insert(0, _Finder())  # ahead of the others, which would load a moved file twice
