"""Puts an error in the place of each of PyTorch's spellings. None of them starts to work."""

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from minidl import nn, optim
from minidl.habits import table
from minidl.tensor import Tensor


def install(package: ModuleType) -> None:
    """Make `package`, which is minidl, and its parts answer."""
    modules = {"minidl": package, "nn": nn, "F": nn.functional, "optim": optim}
    # Many of PyTorch's methods are functions here, and many of its functions are methods.
    functions = {name: f"`F.{name}(x)`" for name in nn.functional.__all__ if name in _UNARY}
    numpys = [name for name in dir(package) if _takes(vars(package).get(name), "x")]
    methods = {
        name: f"`x.{name}(...)`"
        for name in vars(Tensor)
        if name[0] != "_" and inspect.isfunction(vars(Tensor)[name])
    }
    advice = {
        "x": functions | {name: f"`minidl.{name}(x, ...)`" for name in numpys} | _listed("x"),
        "model": _listed("model"),
        "minidl": functions | methods | _listed("x") | _listed("minidl"),
        "nn": {name[:-1] + "d": f"`nn.{name}`" for name in nn.__all__ if name[-1] == "D"},
        "F": {f"{name}{n}d": f"`F.{name}`" for name in nn.functional.__all__ for n in "123"},
    }
    _answer_attributes(Tensor, advice["x"])
    _answer_attributes(nn.Module, advice["model"])
    for owner, module in modules.items():
        _answer_names(module, advice.get(owner, {}) | _listed(owner))
    _answer_arguments([package, nn, nn.functional])
    size = property(lambda x: _Size(math.prod(x._data.shape)), doc=vars(Tensor)["size"].__doc__)
    Tensor.size = size  # type: ignore[assignment, method-assign]


_UNARY = "relu", "sigmoid", "softmax", "log_softmax"


def _listed(owner: str) -> dict[str, str]:
    return {name: ours for names, ours in table.NAMES[owner].items() for name in names.split()}


def _takes(function: Any, argument: str) -> bool:
    if not inspect.isfunction(function):
        return False
    code = inspect.unwrap(function).__code__
    return argument in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _message(problem: str, ours: str) -> str:
    note = " (F is minidl.nn.functional)" if re.search(r"\bF\.", ours) else ""
    return f"{problem}. In minidl, write {ours}{note}"


def _answer_names(module: ModuleType, advice: dict[str, str]) -> None:
    earlier = vars(module).get("__getattr__")

    def answer(name: str) -> Any:
        problem = f"module {module.__name__!r} has no attribute {name!r}"
        if earlier and name not in advice:
            return earlier(name)
        raise AttributeError(_message(problem, advice[name]) if name in advice else problem)

    vars(module)["__getattr__"] = answer


class _Absent:
    """An attribute that a class lacks. A `__getattr__` would slow down all that it has."""

    def __init__(self, owner: type, name: str, ours: str) -> None:
        self.owner, self.name, self.ours = owner, name, ours

    def __get__(self, instance: Any, kind: type) -> Any:
        try:  # a user's mixin may come after us, and have it
            return getattr(super(self.owner, kind if instance is None else instance), self.name)
        except AttributeError:
            problem = f"{kind.__name__!r} object has no attribute {self.name!r}"
            raise AttributeError(_message(problem, self.ours)) from None


def _answer_attributes(kind: Any, advice: dict[str, str]) -> None:
    absent = [name for name in advice if not hasattr(kind, name)]
    for name in absent:
        setattr(kind, name, _Absent(kind, name, advice[name]))
    kind.__dir__ = lambda self: [
        name for name in object.__dir__(self) if name not in absent or hasattr(self, name)
    ]


def _answer_arguments(modules: list[ModuleType]) -> None:
    in_place = table.IN_PLACE.replace("_", "").split()

    def answering(name: str, function: Any) -> Any:
        advice = {
            theirs: table.ADVICE.get(theirs, f"`{ours}=`")
            for theirs, ours in table.ARGUMENTS.items()
            if _takes(function, ours)
        }
        if name.lower().replace("_", "") in in_place:
            advice["inplace"] = table.IN_PLACE_ADVICE
            function = function if inspect.isfunction(function) else _no_arguments(name)
        return _refusing(name, function, advice) if advice else function

    for name, method in list(vars(Tensor).items()):
        if inspect.isfunction(method) and name[0] != "_":
            setattr(Tensor, name, answering(name, method))
    public = {name: vars(module).get(name) for module in modules for name in module.__all__}
    for name, value in public.items():
        if inspect.isclass(value) and issubclass(value, nn.Layer):
            if (init := answering(name, value.__init__)) is not value.__init__:
                value.__init__ = init  # type: ignore[method-assign]
        elif inspect.isfunction(value) and (new := answering(name, value)) is not value:
            for module in [*modules, sys.modules[value.__module__]]:  # where pickle looks for it
                if vars(module).get(name) is value:
                    setattr(module, name, new)


def _no_arguments(name: str) -> Callable[..., None]:
    def __init__(self: Any) -> None:
        pass

    __init__.__qualname__ = f"{name}.__init__"
    return __init__


def _refusing(name: str, function: Callable[..., Any], advice: dict[str, str]) -> Any:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for theirs in kwargs:
            if theirs in advice:
                raise TypeError(_message(f"{name} has no argument {theirs!r}", advice[theirs]))
        return function(*args, **kwargs)

    return checked


class _Size(int):
    """An int in all but what happens when it is called."""

    __slots__ = ()

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(_message("size is not a method", table.SIZE_ADVICE))

    def __reduce__(self) -> Any:
        return int, (int(self),)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """NumPy would take a subclass of int for an int64, and widen a float32 to suit it."""
        plain = [int(x) if isinstance(x, _Size) else x for x in inputs]
        return getattr(ufunc, method)(*plain, **options)
