"""Instructions for functions of each element, and for copies.

Such a call first gives only an Expression. If its one user is another such call, the two become one
Expression, and in the end one loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.backend.numba import views
from minidl.backend.numba.instructions import Assembler, Each
from minidl.backend.numba.kernels import flat, formulas
from minidl.backend.numba.kernels.formulas import MATH, at_least, equal, exp, where
from minidl.backend.numba.views import View
from minidl.backend.symbols import operation
from minidl.core import Shape

# A user's product is rounded, as it is op by op. Otherwise `a * a - a * a` need not be zero.
_multiply, _sqrt = operation("RoundedMul"), operation("Sqrt")


def _power(x: Any, exponent: float) -> Any:
    whole, has_root = divmod(int(2 * abs(exponent)), 2)
    factors = [x] * whole + ([_sqrt(x)] if has_root else [])
    return functools.reduce(_multiply, factors if exponent > 0 else [1 / y for y in factors])


# A mask holds ones and zeros.
FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": _multiply,
    "divide": lambda a, b: a / b,
    "negative": lambda x: -x,
    "absolute": abs,
    "sqrt": _sqrt,
    "power": _power,
    "exp": lambda x: _power(exp(0.5 * x), 2),  # which reaches both ends of float32's range
    "log": formulas.log,
    "tanh": formulas.tanh,
    "sigmoid": MATH.sigmoid,
    "maximum": lambda a, b: where(a > b, a, where(equal(a, a), b, a)),  # NaN wins
    "minimum": lambda a, b: where(b > a, a, where(equal(a, a), b, a)),
    "where": lambda mask, a, b: where(mask > 0, a, b),
    "less": lambda a, b: where(b > a, 1, 0),
    "less_equal": lambda a, b: where(at_least(b, a), 1, 0),
    "greater": lambda a, b: where(a > b, 1, 0),
    "greater_equal": lambda a, b: where(at_least(a, b), 1, 0),
    "equal": lambda a, b: where(equal(a, b), 1, 0),
    "not_equal": lambda a, b: where(equal(a, b), 0, 1),
    "bitwise_and": lambda a, b: a * b,
    "bitwise_or": lambda a, b: a + b - a * b,
    "bitwise_xor": lambda a, b: abs(a - b),
    "invert": lambda mask: 1 - mask,
    "astype": lambda mask, dtype: mask,
    "relu": lambda x: where(at_least(0, x), 0, x),
    "relu_grad": lambda grad, y: where(at_least(0, y), 0, grad),
    "activation": lambda x, formula: formula.value(MATH, x),
    "activation_grad": lambda grad, x, formula: grad * formula.derivative(MATH, x),
}


class Expression(NamedTuple):
    """`formula(*operands, *settings)` for each element of `shape`, not yet computed."""

    shape: Shape
    formula: Callable[..., Any]
    operands: Sequence[Value]
    settings: Sequence[Any]
    length: int  # its formulas, with those of its operands


Value: TypeAlias = View | Expression


def expression(
    code: Assembler, formula: Callable[..., Any], *operands: Value, settings: Sequence[Any] = ()
) -> Expression:
    """A new Expression. What it would repeat, or one loop cannot hold, is computed first."""
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    fits = len({leaf for x in operands for leaf in _leaves(x)}) <= formulas.MOST_OPERANDS
    fits &= sum(x.length for x in operands) < formulas.MOST_FORMULAS
    inner = [x if fits and x.shape == shape else computed(code, x) for x in operands]
    return Expression(shape, formula, inner, settings, 1 + sum(x.length for x in inner))


def _leaves(x: Value) -> list[View]:
    if isinstance(x, View):
        return [x]
    return list(dict.fromkeys(leaf for operand in x.operands for leaf in _leaves(operand)))


def usual_order(*values: Value) -> Shape:
    """The order in memory for a result of `values`: one of theirs, and at best the layers'."""
    shape, of_layers = values[0].shape, views.channels_last(values[0])
    leaves = [x for value in values for x in _leaves(value) if x.shape == value.shape]
    whole = [x for x in leaves if x.per_image and not x.is_repeated]
    if any(x.is_dense(of_layers) and x.shape[1:2] != (1,) for x in whole):
        return of_layers
    return whole[0].order if whole else of_layers if len(shape) > 3 else tuple(range(len(shape)))


def computed(code: Assembler, x: Value, order: Shape | None = None) -> View:
    """`x` in memory. Given an `order`, it is dense in that."""
    if isinstance(x, View) and (order is None or x.is_dense(order)):
        return x
    is_weight = not (order or any(leaf.per_image for leaf in _leaves(x)))
    return copy(code, x, None if is_weight else order or usual_order(x))


def copy(code: Assembler, x: Value, order: Shape | None) -> View:
    """`x` in new memory."""
    out = code.new(x.shape, order)
    fill(code, out, x)
    return out


def fill(code: Assembler, out: View, x: Value) -> None:
    """`out[...] = x`. The lanes run along the axis of `out` that is fastest in memory."""
    leaves, order = _leaves(x), out.order
    arrays = [out, *[leaf.broadcast(out.shape) for leaf in leaves]]
    out_step, *steps = views.merged_axes(arrays, order)[-1][1]
    if out_step != 1 or (isinstance(x, View) and steps[0] not in (0, 1)):
        _permute(code, out, computed(code, x).broadcast(out.shape))
        return
    for i, step in enumerate(steps, start=1):
        arrays[i] = arrays[i] if step in (0, 1) else computed(code, arrays[i], order)

    def run(x: Value, *symbols: Any) -> Any:
        if isinstance(x, View):
            return symbols[leaves.index(x)]
        return x.formula(*[run(operand, *symbols) for operand in x.operands], *x.settings)

    lines, numbers = formulas.write_code(functools.partial(run, x), len(leaves))
    for lengths, steps_by_loop, parts in _nests(code, arrays, formulas.LOOPS):
        kernel = formulas.formula(lines, "".join(map(str, steps_by_loop[-1, 1:])))
        operands = *lengths, np.array(numbers), steps_by_loop[:-1].T, *parts
        code.emit(kernel, *operands, writes=[out], items=None if out.per_image else 1)


def _permute(code: Assembler, out: View, x: View) -> None:
    """A copy between two different orders in memory."""
    for lengths, steps, (target, source) in _nests(code, [out, x], 3):
        sizes, steps = views.turning_order(lengths, steps.T[::-1])
        code.emit(flat.permute, *sizes, steps, source, target, 1, 0, writes=[out])


def _nests(code: Assembler, arrays: Sequence[View], depth: int) -> list[tuple[Any, ...]]:
    """Nests of `depth` loops that go through the `arrays`: their lengths, steps and arrays.

    There is one nest, unless the arrays need more loops. Then a short axis is written out.
    """
    shape, order = arrays[0].shape, arrays[0].order
    (rows, by_row), *loops = views.merged_axes(arrays, order)
    if len(loops) >= depth:
        axis = min([axis for axis in order[1:] if shape[axis] > 1][:-1], key=shape.__getitem__)
        keys = [(*[slice(None)] * axis, slice(i, i + 1)) for i in range(shape[axis])]
        return [nest for key in keys for nest in _nests(code, [x[key] for x in arrays], depth)]
    idle = [(1, [0] * len(arrays))] * (depth - 1 - len(loops))
    count = Each(rows // code.batch) if arrays[0].per_image else rows
    lengths, steps = zip(*idle, (count, by_row), *loops, strict=True)
    return [(lengths, np.array(steps), arrays)]


# Calls that move elements. Each returns its result.


def transpose(code: Assembler, x: Value, axes: Shape) -> View:
    x = computed(code, x)
    return x.showing(x.array.transpose(axes))


def broadcast_to(code: Assembler, x: Value, shape: Shape) -> View:
    return computed(code, x).broadcast(shape)


def gather(code: Assembler, x: Value, key: tuple[Any, ...]) -> View:
    return computed(code, x)[key]


def reshape(code: Assembler, x: Value, shape: Shape) -> View:
    x = computed(code, x)
    if not np.may_share_memory(x.array, x.array.reshape(shape)):  # NumPy had to copy
        x = copy(code, x, tuple(range(x.array.ndim)))
    return x.showing(x.array.reshape(shape))


def concatenate(code: Assembler, *arguments: Any) -> View:
    *parts, axis = arguments
    shape, start = list(parts[0].shape), 0
    shape[axis] = sum(x.shape[axis] for x in parts)
    out = code.new(tuple(shape), usual_order(*parts))
    for x in parts:
        fill(code, out[*[slice(None)] * axis, start : start + x.shape[axis]], x)
        start += x.shape[axis]
    return out


def scatter_add(code: Assembler, x: Value, key: tuple[Any, ...], shape: Shape) -> View:
    out = code.new(shape, usual_order(x) if len(x.shape) == len(shape) else range(len(shape)))
    code.emit(flat.clear, Each(out.size // code.batch), out, writes=[out])
    fill(code, out[key], x)
    return out
