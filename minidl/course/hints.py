"""Guesses the kind of a mistake from the expected and the actual result."""

import numpy as np

from minidl.backend import Array
from minidl.course.exercise import Fault


def hint(fault: Fault) -> str:
    """One sentence on how the two results differ, or "" if there is no pattern."""
    expected, actual = fault.expected, fault.actual
    if actual.shape != expected.shape:
        if sorted(actual.shape) == sorted(expected.shape):
            return "The right axes are there, in another order."
        if actual.size == expected.size:
            return "The number of elements is right. Is a reshape or a keepdims missing?"
        return "There are too many elements." if actual.size > expected.size else ""
    if actual.dtype != expected.dtype:
        return "np.zeros and np.empty make float64, unless you give them the input's dtype."
    if not np.isfinite(actual).all():
        return "A NaN or an infinity comes from 0 / 0, log(0) or an exp that overflows."
    return _hint_from_values(expected.ravel(), actual.ravel(), fault.arguments.get("grad"))


def _hint_from_values(expected: Array, actual: Array, grad: Array | None) -> str:
    def is_right(values: Array) -> bool:
        return bool(np.allclose(values, expected, rtol=1e-4, atol=0))

    if not actual.any():
        return "The result is zero throughout."
    if is_right(-actual):
        return "The sign is wrong."
    if grad is not None and grad.size in (1, actual.size) and is_right(actual * grad.ravel()):
        return "That is the derivative alone. The chain rule multiplies it by the incoming grad."
    if np.allclose(np.sort(actual), np.sort(expected)):
        return "The right values are there, in other places."
    if actual.size > 1 and is_right(actual * (factor := actual @ expected / (actual @ actual))):
        return f"Every value needs a further factor of {factor:.4g}."
    is_wrong = ~np.isclose(actual, expected, rtol=1e-4)
    if not is_wrong.all() and (abs(actual) < abs(expected))[is_wrong].all():
        return "Some values are right, and the rest too small. Is a term lost, as with = for +=?"
    return ""
