"""Keeps released import paths working, in programs and in pickles, after their code has moved."""

import contextlib
import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each module of today, with the released ones whose code it holds, all below `minidl`. A package
# takes along those of its modules that are not listed.
MOVED = {
    "_support.containers": "backend.memoizing explain.notes graph.notes",
    "_support.extras": "extras",
    "_support.files": "files",
    "_support.forking": "forking",
    "_support.moved": "_moved",
    "backend.base": "optim.fused",
    "backend.cpu.memory": "backend.tuned.memory",
    "backend.cpu.threads": "backend.threads",
    "backend.cupy": "backend.cuda",
    "backend.numba": "backend.compiled",
    "backend.numba.kernels.channels": "backend.numba.kernels.groups",
    "backend.numba.tables": "backend.numba.layout",
    "backend.numpy": "backend.tuned",
    "backend.numpy.convolution": "backend.numpy.mirror",
    "backend.numpy.elementwise": "backend.numpy.softmax",
    "backend.numba.lowering.flat": "backend.numba.lowering.softmax",
    "backend.numba.lowering.normalization": "backend.numba.lowering.groups",
    "backend.numpy.chunks": "backend.numpy.runner",
    "backend.program": "backend.cupy.runner backend.numpy.steps",
    "compiler.compiled": "compiler.guards compiler.nesting",
    "compiler.placeholders": "compiler.tracing",
    "compiler.plan": "compiler.report",
    "compiler.stages": "compiler.gradients compiler.stage_op",
    "compiler.snapshot": "graph graph.snapshot",
    "compiler.tracer": "explain.source graph graph.source graph.tracer",
    "core.backends": "backend.selection",
    "core.checks": "tape.validation tape.versions",
    "core.dtypes": "arraylike.promotion dtypes",
    "core.engine": "tape tape.backward_pass tape.engine tape.grad_mode tape.op",
    "core.formulas": "backend.formulas",
    "core.functions": "functions",
    "core.functions.creation": "functions.random",
    "core.functions.elementwise": "functions.selecting",
    "core.functions.rearranging": "functions.sorting",
    "core.grad": "autograd autograd.grad",
    "core.observers": "tape tape.hooks tape.observers",
    "core.ops": "ops",
    "core.ops.arithmetic": "ops.linear",
    "core.ops.movement": "ops.lookup",
    "core.ops.pooling": "backend.averages",
    "core.ops.reduction": "ops.scans",
    "core.resampling": "taps",
    "core.rng": "rng",
    "core.shapes": "shapes",
    "core.tensor": "tensor",
    "core.tensor_protocols": "arraylike arraylike.in_place arraylike.indexing arraylike.protocols",
    "core.torch_hints": "habits habits.errors habits.table",
    "core.window": "window",
    "course.exercise": "course.search course.watching",
    "course.kernels": "course.images",
    "course.learning": "course.descent",
    "course.report": "course.hints",
    "data.catalog": "data.downloads",
    "data.conversion": "data.parts",
    "data.dataset": "data.lazy",
    "data.digits": "data.ink",
    "data.files": "data.archives data.formats.archives data.inventory data.streams",
    "data.formats.folders": "data.folders",
    "data.formats.idx": "data.idx",
    "data.formats.npz": "data.npz",
    "data.formats.table_parsing": "data.formats.table_labels data.formats.table_layout "
    "data.formats.table_text data.table_layout",
    "data.formats.tables": "data.formats.label_table data.tables",
    "data.image_sets": "data.pictures",
    "data.layout": "data.reading",
    "data.loader": "data.collation",
    "data.sources": "data.report",
    "explain.drawing": "explain.diagrams explain.readings",
    "explain.gradcheck": "autograd autograd.diagnosis autograd.finite_differences "
    "autograd.gradcheck finite_differences gradient_check gradient_faults",
    "explain.health": "explain.checkup explain.signals explain.units",
    "explain.pages.operator_data": "explain.pages.scenes",
    "explain.recorder": "explain.arguments explain.calls explain.trial",
    "explain.summary": "explain.overview",
    "explain.tape": "explain.entries explain.memory explain.recording explain.stepping",
    "export.alignment": "export.steps",
    "export.rules.arithmetic": "export.rules.activations",
    "export.rules.movement": "export.rules.lookup",
    "export.probing": "export.tracing",
    "models.catalog": "models.custom",
    "models.networks": "models.standardize",
    "nn.functional.linear": "nn.functional.embedding",
    "nn.functional.pooling": "nn.functional.unpooling",
    "nn.linear": "nn.embedding nn.reshaping",
    "nn.module": "nn.image_layer nn.sequential",
    "nn.serialization": "serialization",
    "optim": "optim.algorithms",
    "optim.rmsprop": "optim.adadelta",
    "optim.schedules": "optim.plateau optim.schedule optim.sequential",
    "training.callbacks": "training.loggers training.options",
    "training.checkpoints": "training.checkpoint training.folder training.resuming training.saving",
    "training.distributed": "training.heartbeat",
    "training.fitting": "training.evaluation training.loop",
    "training.objective": "training.modes",
}
RENAMED = {"Notes": "WeakIdDict", "Source": "SourceLine", "Step": "BackwardStep"}
RENAMED |= {"Entry": "RecordedOp", "read_picture": "read_fitted"}


def _homes(name: str) -> list[str]:
    """The modules that hold the code of the released module `name`. Empty if it has not moved."""
    old = name.removeprefix("minidl.")
    if listed := [f"minidl.{new}" for new, olds in MOVED.items() if old in olds.split()]:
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
        for spelling in (name, RENAMED.get(name, name)):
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
            setattr(
                next((x for x in self._modules() if name in vars(x)), self._modules()[0]),
                name,
                value,
            )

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
sys.modules["minidl.tensor"] = _OldPath("minidl.tensor")  # importing it would hide the function
