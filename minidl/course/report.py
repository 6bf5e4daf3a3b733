"""Puts a fault into words: the input, the two results, and a hint from how they differ."""

import textwrap
import traceback
from typing import Any

import numpy as np

from minidl.compiler.tracer import SourceLine
from minidl.core import Array, Window
from minidl.course.exercise import Check, Fault, Mistake, Stopped, is_learners


def describe_fault(check: Check, fault: Fault) -> str:
    """The input, then the learner's exception or the expected and the actual values."""
    lines = ["The smallest input on which it goes wrong:", ""]
    lines += [_labelled(name, value) for name, value in fault.arguments.items()]
    if fault.error is not None:
        return "\n".join([*lines, "", describe_error(fault.error)])
    lines += ["", f"{fault.problem}:", ""]
    lines += [_labelled("expected", fault.expected), _labelled("actual", fault.actual)]
    hints = [check.hints.get(setting) for setting in fault.raised]
    hints = hints if any(hints) else [_hint(fault, check.is_sum)]
    advice = [] if fault.problem.startswith("It changed") else [*hints, check.rule]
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
        source = SourceLine(frame.filename, frame.lineno or 0, frame.line or "")
        lines.append(f"{source.cell or source.file}, line {source.line}:\n    {source.code}\n")
    return "".join(lines)


def _labelled(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray):
        order = "" if value.flags.c_contiguous else ", not row-major in memory"
        is_large = bool((abs(value) > 1e-3).any())
        elements = np.array2string(value, precision=5, suppress_small=is_large)
        text = f"{value.dtype} {value.shape}{order}\n{elements}".replace("\n\n", "\n")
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


def _hint(fault: Fault, is_sum: bool) -> str:
    """One sentence on how the two results differ, or "" if there is no pattern."""
    expected, actual = fault.expected, fault.actual
    if actual.shape != expected.shape:
        if sorted(actual.shape) == sorted(expected.shape):
            return "The right axes are there, in another order."
        if actual.size == expected.size:
            return "The number of elements is right. Is a reshape, a keepdims or a sum missing?"
        return "There are too many elements." if actual.size > expected.size else ""
    if actual.dtype != expected.dtype:
        return "Give each new array the input's dtype: np.zeros, for one, makes float64."
    if not np.isfinite(actual).all():
        return "A NaN or an infinity comes from 0 / 0, log(0) or an exp that overflows."
    expected, actual = expected.ravel(), actual.ravel()

    def is_right(values: Array) -> bool:
        return bool(np.allclose(values, expected, rtol=1e-4, atol=0))

    if not actual.any():
        return "The result is zero throughout."
    if is_right(-actual):
        return "The sign is wrong."
    grad: Array = fault.arguments.get("grad")
    grad_fits = isinstance(grad, np.ndarray) and grad.size in (1, actual.size)
    if grad_fits and is_right(actual * grad.ravel()):
        return "That is the derivative alone. The chain rule multiplies it by the incoming grad."
    if np.allclose(np.sort(actual), np.sort(expected)):
        return "The right values are there, in other places."
    if actual.size > 1 and is_right(actual * (factor := actual @ expected / (actual @ actual))):
        return f"Every value needs a further factor of {factor:.4g}."
    if is_right(abs(actual) ** 0.5):
        return "That is the square of the right value."
    lost = expected - actual  # the terms are whole numbers, so a lost one leaves a whole number
    if is_sum and not lost.all() and (lost >= 0).all() and not (lost % 1).any():
        return "Some values are right, and the rest too small. Is a term lost, as with = for +=?"
    return ""
