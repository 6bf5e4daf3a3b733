"""Errors that answer PyTorch's spellings with ours. None of those spellings starts to work.

torch_hints.toml has the spellings, and what to write for each.
"""

import functools
import inspect
import re
import tomllib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
NAMES, FUNCTIONS = _TABLE["names"], _TABLE["functions"]
ARGUMENTS, ADVICE = _TABLE["arguments"], _TABLE["advice"]


def missing_attribute(instance: object, owner: type, name: str, called: str) -> Any:
    """The `__getattr__` of `owner`, which is `called` "x" or "model" in the table."""
    inherited = getattr(super(owner, instance), "__getattr__", None)  # from a user's mixin
    try:  # Looking again keeps the real error of a property, which Python has thrown away.
        return inherited(name) if inherited else object.__getattribute__(instance, name)
    except AttributeError as error:
        if ours := _advice(called, name):
            raise AttributeError(_message(str(error), ours)) from None
        raise


def missing_name(module: str, name: str, called: str, ours: Collection[str] = ()) -> NoReturn:
    """The `__getattr__` of `module`, which has the names `ours`, and is `called` so there."""
    advice = _advice(called, name)
    if called == "minidl":  # many of PyTorch's functions are methods here
        is_method = name in ours and not name.startswith("_")
        advice = advice or _advice("x", name) or (f"`x.{name}(...)`" if is_method else "")
    elif re.search(r"[123]d$", name):  # nn.Conv2d is nn.Conv2D, and F.conv3d is F.conv
        found = [other for other in (name[:-1] + "D", name[:-2]) if other in ours]
        advice = advice or (f"`{called}.{found[0]}`" if found else "")
    problem = f"module {module!r} has no attribute {name!r}"
    raise AttributeError(_message(problem, advice) if advice else problem) from None


def with_hints(function: Function) -> Function:
    """Decorate `function`, so that `dim=`, `inplace=` and their kin get an error that helps."""
    parameters = inspect.signature(function).parameters
    advice = {
        theirs: ADVICE.get(theirs, f"`{ours}=`")
        for theirs, ours in ARGUMENTS.items()
        if ours in parameters
    } or {"inplace": ADVICE["inplace"]}

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        for theirs in kwargs:
            if theirs in advice:
                name = function.__name__.replace("__init__", "") or type(args[0]).__name__
                raise TypeError(_message(f"{name} has no argument {theirs!r}", advice[theirs]))
        return function(*args, **kwargs)

    return cast(Function, checked)


@functools.lru_cache(maxsize=256)  # `hasattr` asks too
def _advice(called: str, name: str) -> str:
    for names, ours in NAMES[called].items():
        if name in names.split():
            return str(ours)
    for home, names in FUNCTIONS.items() if called == "x" else ():
        if name in names.split():
            return f"`F.{name}(x)`" if home == "F" else f"`minidl.{name}(x, ...)`"
    return ""


def _message(problem: str, ours: str) -> str:
    note = " (F is minidl.nn.functional)" if re.search(r"\bF\.", ours) else ""
    return f"{problem}. In minidl, write {ours}{note}"
