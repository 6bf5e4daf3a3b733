"""Puts a fault into words."""

import textwrap
import traceback
from typing import Any

import numpy as np

from minidl.course.exercise import Check, Fault, Mistake
from minidl.course.hints import hint
from minidl.course.watching import Stopped, is_learners
from minidl.graph.source import Source
from minidl.window import Window


def describe_fault(check: Check, fault: Fault) -> str:
    """The input, then the learner's exception or the expected and the actual values."""
    lines = ["The smallest input on which it goes wrong:", ""]
    lines += [_labelled(name, value) for name, value in fault.arguments.items()]
    if fault.error is not None:
        return "\n".join([*lines, "", describe_error(fault.error)])
    lines += ["", f"{fault.problem}:", ""]
    lines += [_labelled("expected", fault.expected), _labelled("actual", fault.actual)]
    advice = [] if fault.problem.startswith("It changed") else [hint(fault), check.rule]
    return "\n".join([*lines, "", *filter(None, advice)]).rstrip()


def describe_error(error: BaseException) -> str:
    """An exception, under the lines of the learner's code that led to it."""
    if isinstance(error, Mistake):
        return str(error)
    if isinstance(error, Stopped):
        return locate(error) + str(error)
    if error.__cause__ is not None and not locate(error):
        return describe_error(error.__cause__)  # minidl raised it again, with more words
    return locate(error) + "".join(traceback.format_exception_only(error)).rstrip()


def locate(error: BaseException) -> str:
    """The last few lines of the learner's code that led to an exception."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = []
    for frame in [frame for frame in frames if is_learners(frame.filename)][-3:]:
        source = Source(frame.filename, frame.lineno or 0, frame.line or "")
        lines.append(f"{source.cell or source.file}, line {source.line}:\n    {source.code}\n")
    return "".join(lines)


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
