"""Puts a fault into words."""

import textwrap
import traceback
from pathlib import Path
from typing import Any

import numpy as np

from checker.exercise import Check, Fault, Mistake
from minidl.window import Window


def describe_fault(check: Check, fault: Fault, path: Path) -> str:
    """The input, then the learner's exception or the expected and the actual values."""
    lines = ["The smallest input on which it goes wrong:", ""]
    lines += [_labelled(name, value) for name, value in fault.arguments.items()]
    if fault.error is not None:
        return "\n".join([*lines, "", describe_error(fault.error, path)])
    lines += ["", f"{fault.problem}:", ""]
    lines += [_labelled("expected", fault.expected), _labelled("actual", fault.actual)]
    return "\n".join([*lines, "", check.rule])


def describe_error(error: BaseException, path: Path) -> str:
    """An exception, under the lines of the learner's file that led to it."""
    if isinstance(error, Mistake):
        return str(error)
    if error.__cause__ is not None and not locate(error, path):
        return describe_error(error.__cause__, path)  # minidl raised it again, with more words
    return locate(error, path) + "".join(traceback.format_exception_only(error)).rstrip()


def locate(error: BaseException, path: Path) -> str:
    """The last few lines of the learner's file that led to an exception."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).resolve() == path.resolve()]
    return "".join(f"{path}, line {frame.lineno}:\n    {frame.line}\n" for frame in own[-3:])


def _labelled(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        order = "" if value.flags.c_contiguous else ", not row-major in memory"
        elements = np.array2string(value, precision=5, suppress_small=True).replace("\n\n", "\n")
        text = f"{value.dtype} {value.shape}{order}\n{elements}"
    else:
        text = _geometry(value) if isinstance(value, Window) else str(value)
    return f"  {name:<11}" + textwrap.indent(text, " " * 13).lstrip()


def _geometry(window: Window) -> str:
    """The sizes, and only those other fields that play a part."""
    plain = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1)}
    sizes = ["input_size", "kernel_size", "output_size"]
    others = [name for name in plain if getattr(window, name) != plain[name]]
    lines = [[f"{name}={getattr(window, name)}" for name in names] for names in (sizes, others)]
    return "\n".join(", ".join(fields) for fields in lines if fields)
