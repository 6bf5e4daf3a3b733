"""A call that would only ask for the same ops again goes straight to their plan.

A `forward` that reaches nothing but layers, tensors, plain values and functions of those, and that
stores nothing, does the same until one of them changes. Its attributes and its bytecode tell. What
is not known to be harmless, such as `print` or an object of another class, rules a shortcut out.
"""

import builtins
import dis
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.compiler.placeholders import Effect, Recorder, is_ours
from minidl.compiler.plan import StagedPlan
from minidl.core import Tensor, owner_of
from minidl.core.ops.elementwise import Dropout
from minidl.nn import Module, Parameter

LONGEST = 1024  # a longer list would take too long to watch
_PLAIN = NoneType, bool, int, float, str, range
_CONTAINERS = list, tuple, frozenset, dict
_BUILTINS = [abs, all, any, divmod, enumerate, isinstance, len, map, max, min, reversed, round]
_BUILTINS += [slice, sorted, sum, super, zip, *_PLAIN, *_CONTAINERS]
_PURE_HOMES = "minidl.nn.functional.", "minidl.core.functions."
_STORES = "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_"
# These lead to the tape or to raw memory, where no change would be noticed.
_UNWATCHED = {"grad", "zero_grad", "backward", "record", "node", "backend", "wrap"}
_UNWATCHED |= {name for name in [*dir(Tensor), "_data"] if name.startswith("_")}
_TENSOR_ATTRIBUTES = {"_data", "_requires_grad", "_position", "_hooks", "record", "grad"}
_NEVER_CALLED = {"__init__", "__repr__", "__dict__", "__weakref__", "__annotations__"}

describe = operator.attrgetter("_data.shape", "_data.dtype", "_data.__class__", "_requires_grad")


class Dependencies:
    """The values that a model's `forward` can read. They `are_complete` if it can read no other."""

    def __init__(self, model: Module) -> None:
        self.tensors: dict[int, Tensor] = {}  # by id
        self._modules: list[Module] = []
        self._seen: dict[int, Any] = {}
        self._boxes: list[Any] = []  # live views of the values in attributes and containers
        self._probes: list[Callable[[], Any]] = []  # each looks up one more value
        self._names = {"forward", "_hooks"}  # of the attributes that the code reads
        self._in_classes: list[tuple[str, Any]] = []  # what users' classes define, not yet read
        self.are_complete = self._collect(model) and self._collect_from_classes()
        self._values, self._sizes = list(self._current_values()), self._current_sizes()

    def are_unchanged(self) -> bool:
        """Whether they are still the very same values, and the tensors have the same types."""
        are_same = all(map(operator.is_, self._current_values(), self._values))
        return are_same and self._current_sizes() == self._sizes

    def _current_values(self) -> Any:
        classes, looked_up = map(type, self._modules), map(operator.call, self._probes)
        return itertools.chain(*self._boxes, classes, looked_up)

    def _current_sizes(self) -> list[Any]:
        return [*map(len, self._boxes), *map(describe, self.tensors.values())]

    def _watch(self, look_up: Callable[..., Any], *arguments: Any) -> Any:
        self._probes.append(functools.partial(look_up, *arguments))
        return look_up(*arguments)

    def _collect(self, value: Any) -> bool:
        """Watch `value` and all that it leads to. Returns whether that is possible."""
        kind = type(value)
        if id(value) in self._seen or kind in _PLAIN or isinstance(value, np.generic | np.dtype):
            return True
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            self.tensors[id(value)] = value
            return _is_plain_tensor(value)
        if isinstance(value, Module):
            return self._collect_module(value)
        if kind in _CONTAINERS and len(value) <= LONGEST:
            boxes = [value, value.values()] if kind is dict else [value]
            self._boxes += boxes if kind in (list, dict) else []
            return all(map(self._collect, itertools.chain(*boxes)))
        if kind in (MethodType, staticmethod, property):
            parts = [getattr(value, name, None) for name in ("__self__", "__func__", "fget")]
            return all(map(self._collect, parts))
        if kind is FunctionType:
            return self._collect_function(value)
        if isinstance(value, type) and value.__module__ in ("builtins", "numpy"):
            return value in _BUILTINS or issubclass(value, Exception | np.generic)
        if kind is np.ufunc:
            return vars(np).get(value.__name__) is value
        return kind is type(len) and (value in _BUILTINS or value.__module__ == "math")

    def _collect_module(self, module: Any) -> bool:
        if hasattr(type(module), "_planner"):  # a compiled module
            return self._collect(module._planner.model)
        self._boxes.append(vars(module).values())
        self._modules.append(module)
        kind = type(module)
        if id(kind.__mro__) not in self._seen:
            self._seen[id(kind.__mro__)] = kind.__mro__
            theirs = [x for x in kind.__mro__[:-1] if not x.__module__.startswith("minidl.")]
            defined = [item for x in theirs for item in vars(x).items()]
            self._boxes += [vars(x).values() for x in theirs]
            self._in_classes += [item for item in defined if item[0] not in _NEVER_CALLED]
            is_layer = len(kind.__mro__) > len(theirs) + 2  # whose own code may read any of them
            self._names.update(name for name, _ in defined if is_layer or name.startswith("__"))
            forward = self._watch(getattr, kind, "forward")
            if not (is_ours(forward) or self._collect(forward)):
                return False
        return all(map(self._collect, vars(module).values()))

    def _collect_from_classes(self) -> bool:
        while used := [value for name, value in self._in_classes if name in self._names]:
            self._in_classes = [item for item in self._in_classes if item[0] not in self._names]
            if not all(map(self._collect, used)):
                return False
        return True

    def _collect_function(self, function: FunctionType) -> bool:
        if is_ours(function):
            name = function.__name__
            is_pure = function.__module__.startswith(_PURE_HOMES) and not name.startswith("rand")
            return is_pure or name in ("no_grad", "enable_grad")
        code = self._watch(getattr, function, "__code__")  # which a notebook's reload replaces
        defaults = [self._watch(getattr, function, x) for x in ("__defaults__", "__kwdefaults__")]
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        cells.pop("__class__", None)  # for `super()`
        if vars(function) or any(cell == CellType() for cell in cells.values()):
            return False
        return all(map(self._collect, defaults)) and self._read(code, function.__globals__, cells)

    def _read(self, code: CodeType, names: dict[str, Any], cells: Mapping[str, CellType]) -> bool:
        """Collect the global `names` and the `cells` of outer functions that `code` loads."""
        value = None  # what the last instruction has loaded, if we know it
        for opname, argument in _instructions(code):
            is_attribute = opname.startswith(("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"))
            if is_attribute and isinstance(value, ModuleType):  # as in `F.relu`
                is_there = hasattr(value, argument)  # or it is in a branch for another library
                value = self._watch(getattr, value, argument) if is_there else None
                continue
            stores = opname.startswith(_STORES) or (opname == "STORE_DEREF" and argument in cells)
            if stores or opname.startswith(("IMPORT_", "LOAD_NAME")) or not self._collect(value):
                return False
            value = None
            if is_attribute:
                self._names.add(argument)
                if argument in _UNWATCHED or argument.startswith("__"):
                    return False
            elif opname == "LOAD_GLOBAL":
                value = self._watch(names.get, argument, vars(builtins).get(argument))
            elif opname == "LOAD_DEREF" and argument in cells and argument in code.co_freevars:
                value = self._watch(getattr, cells[argument], "cell_contents")
            elif isinstance(argument, CodeType) and not self._read(argument, names, cells):
                return False
        return True


def _is_plain_tensor(x: Any) -> bool:
    """Whether `x` is a Tensor of ours, to which nobody has added an attribute."""
    return type(x) in (Tensor, Parameter) and vars(x).keys() <= _TENSOR_ATTRIBUTES


@functools.lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [(x.opname, x.argval) for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]


def take_effect(effects: Sequence[Effect], results: dict[int, Tensor]) -> None:
    """Let the effects that were put off happen, now that the `results` are there."""
    for effect, arguments in effects:
        effect(*[results[x] if isinstance(x, int) else x for x in arguments])


class Shortcut(NamedTuple):
    """A call of a model, ready to be repeated on another input."""

    plan: StagedPlan
    inputs: list[Tensor | None]  # with None for the argument, and for dropout's masks
    masks: dict[int, Any]  # by each one's place among the inputs: the Signature of its dropout
    effects: Sequence[Effect]
    slot: int

    @classmethod
    def of(
        cls, recorder: Recorder, known: Dependencies, x: Tensor, y: Tensor, slot: int
    ) -> Self | None:
        """The call from `x` to `y`, which had that `slot`. None if it cannot be repeated."""
        plan, given = recorder.plans[0], {id(x): x, **known.tensors}
        used = [*recorder.inputs, *(t for _, some in recorder.effects for t in some)]
        # What `forward` has made is used again as a constant, so nobody else may write to it.
        made = [t for t in used if isinstance(t, Tensor) and id(t) not in given]
        writable = {id(owner_of(t._data)) for t in [y, *given.values()]}
        if any(t.requires_grad or id(owner_of(t._data)) in writable for t in made):
            return None
        if not (isinstance(plan, StagedPlan) and _is_plain_tensor(x) and known.are_unchanged()):
            return None
        masks = {-1 - slots[1]: each for each, slots in recorder.ops if type(each.op) is Dropout}
        inputs = [None if t is x or i in masks else t for i, t in enumerate(recorder.inputs)]
        return cls(plan, inputs, masks, recorder.effects, slot)

    def run(self, x: Tensor) -> Tensor:
        inputs = [x if y is None else y for y in self.inputs]
        for place, signature in self.masks.items():
            inputs[place] = signature.op.draw_mask(*signature.inputs[0][:2], x)
        results = self.plan.run(inputs)
        take_effect(self.effects, results)
        return results[self.slot]
