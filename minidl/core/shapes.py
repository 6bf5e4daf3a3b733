"""Shapes and sizes: tuples of integers, and the checks that make them from users' arguments."""

import operator
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]
Sizes: TypeAlias = int | Sequence[int]

MAX_NUMBER = 2**31 - 1  # any one size, stride, padding or dilation


def per_axis(op: str, name: str, value: Any, rank: int, minimum: int = 1) -> Shape:
    """`value`, which is one integer or one per axis, as a checked tuple of `rank` integers."""
    values = tuple(value) if isinstance(value, Iterable) else (value,) * rank
    if not all(map(is_integer, values)):
        raise TypeError(f"{op}: {name} must be an integer or one integer per axis, got {value!r}")
    if len(values) != rank:
        raise ValueError(f"{op}: {name} must have one entry for each of {rank} axes, got {value!r}")
    if min(values) < minimum:
        raise ValueError(f"{op}: {name} must be at least {minimum}, got {value!r}")
    if max(values) > MAX_NUMBER:
        raise ValueError(f"{op}: {name} must be at most {MAX_NUMBER:,}, got {value!r}")
    return tuple(map(int, values))


def checked_count(op: str, name: str, value: Any, minimum: int = 0) -> int:
    """`value` as an integer of at least `minimum`."""
    if not is_integer(value):
        raise TypeError(f"{op}: {name} must be an integer, got {value!r}")
    if value < minimum:
        raise ValueError(f"{op}: {name} must be at least {minimum}, got {value}")
    if value > MAX_NUMBER:
        raise ValueError(f"{op}: {name} must be at most {MAX_NUMBER:,}, got {value}")
    return int(value)


def as_shape(arguments: tuple[Any, ...]) -> Shape:
    """The integers of a call written as either `f(2, 3)` or `f((2, 3))`."""
    is_packed = len(arguments) == 1 and hasattr(arguments[0], "__iter__")
    try:
        return tuple(map(operator.index, arguments[0] if is_packed else arguments))
    except TypeError:
        got = arguments[0] if is_packed else arguments
        raise TypeError(f"expected integers, as in f(2, 3) or f((2, 3)), got {got!r}") from None


def ceil_div(numerator: int, denominator: int) -> int:
    """The quotient, rounded up."""
    return -(-numerator // denominator)


def is_integer(value: Any) -> bool:
    """Whether `value` is a Python or NumPy integer, and not a bool."""
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def broadcasts(shape: Shape, to: Shape) -> bool:
    """Whether broadcasting can turn `shape` into `to`."""
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size in (1, target) for size, target in pairs)
