"""The kernels that a backend can run together, a few images at a time.

Each is a method of the backend, or else a function of its array module, and takes the same
arguments here. Its entry says which shapes it gives, and what part the batch plays: "i" marks
images, whose first axis threads may divide, and "w" marks a weight, or a sum over the batch. An
entry gives None for arguments that do not fit.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from minidl.core import Array, Shape

LONGEST_SOFTMAX = 2048  # a longer sum in float32 would drift


class Form(NamedTuple):
    """A letter for each operand, one for all the results, and the results' shapes."""

    operands: str
    results: str
    shapes: Sequence[Shape]


Entries: TypeAlias = dict[str, Callable[..., Form | None]]


def _hollow(x: Any) -> Array:
    """An array of the shape of `x`. It takes no memory, as its dtype has no fields."""
    return np.empty(x.shape, [])


def _roles(operands: Sequence[Any], shape: Shape) -> str:
    """An operand that broadcasting repeats along the batch is a weight."""
    return "".join("wi"[len(x.shape) == len(shape) and x.shape[:1] == shape[:1]] for x in operands)


def _elementwise(*operands: Any) -> Form | None:
    shape = np.broadcast_shapes(*[x.shape for x in operands])
    return Form(_roles(operands, shape), "i", [shape]) if shape else None


def _reduction(x: Any, axes: Shape) -> Form | None:
    kept = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    return Form("i", "w" if 0 in axes else "i", [kept]) if kept else None


def _softmax(x: Any, axis: int) -> Form | None:
    return _like(x, "i") if axis % len(x.shape) and x.shape[axis] <= LONGEST_SOFTMAX else None


def _rearranged(x: Any, shape: Shape, keeps_images_apart: Any) -> Form | None:
    return Form("i", "i", [shape]) if keeps_images_apart and x.shape and 0 not in shape else None


def _keeps_batch(key: tuple[Any, ...], ndim: int) -> bool:
    """Whether `key` holds no array, and takes all of the first axis."""
    if not key or not all(type(x) in (int, slice) or x is None or x is ... for x in key):
        return False
    return key[0] == slice(None) or (key[0] is ... and len(key) - key.count(None) <= ndim)


def _gather(x: Any, key: tuple[Any, ...]) -> Form | None:
    return _rearranged(x, _hollow(x)[key].shape, True) if _keeps_batch(key, len(x.shape)) else None


def _concatenate(*arguments: Any) -> Form | None:
    *parts, axis = arguments
    shape = np.concatenate(list(map(_hollow, parts)), axis).shape
    return Form("i" * len(parts), "i", [shape]) if axis else None


def _matmul(a: Any, b: Any) -> Form | None:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-2]:
        return None
    shape = *np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]
    return Form(_roles([a, b], shape) if len(shape) > 2 else "iw", "i", [shape])


def _like(x: Any, operands: str) -> Form:
    return Form(operands, "i", [x.shape])


def _images(operands: str, x: Any, channels: int, size: Shape, count: int = 1) -> Form:
    return Form(operands, "i", [(x.shape[0], channels, *size)] * count)


# In these, each entry along the first axis is one image.
LAYERS: Entries = {
    "conv": lambda x, weight, bias, window, groups: _images(
        "iww", x, weight.shape[0], window.output_size
    ),
    "conv_input_grad": lambda grad, weight, window, groups: _images(
        "iw", grad, weight.shape[1] * groups, window.input_size
    ),
    "conv_weight_grad": lambda x, grad, window, groups: Form(
        "ii", "w", [(grad.shape[1], x.shape[1] // groups, *window.kernel_size)]
    ),
    "max_pool": lambda x, window: _images("i", x, x.shape[1], window.output_size, count=2),
    "max_pool_grad": lambda y, winners, window: _images("ii", y, y.shape[1], window.input_size),
    "sum_pool": lambda x, window: _images("i", x, x.shape[1], window.output_size),
    "spread": lambda y, window: _images("i", y, y.shape[1], window.input_size),
    "channel_moments": lambda x: Form("i", "w", [x.shape[1:2]] * 2),
    "norm_scale": lambda variance, weight, eps: Form("ww", "w", [weight.shape] * 2),
    "batch_norm": lambda x, mean, scale, bias: _like(x, "iwww"),
    "batch_norm_sums": lambda grad, x, mean, inverse_std: Form("iiww", "w", [mean.shape] * 2),
    "batch_norm_input_grad": lambda grad, x, *terms: _like(x, "iiwwwww"),
    "fold_batch_norm": lambda weight, mean, *terms: Form("wwwww", "w", [weight.shape, mean.shape]),
    "group_norm": lambda x, weight, bias, groups, eps: _like(x, "iww"),
    "group_norm_grad": lambda grad, x, weight, groups, eps: Form(
        "iiw", "i", [x.shape, x.shape[:2], x.shape[:2]]
    ),
}
# The others are general. An image may be several entries, as in `x.reshape(N * tokens, C)`.
PRODUCTS: Entries = {
    "linear": lambda x, weight, bias: _images("iww", x, weight.shape[0], ()),
    "linear_weight_grad": lambda x, grad: Form("ii", "w", [(grad.shape[1], x.shape[1])]),
    "matmul": _matmul,
}
VIEWS: Entries = {
    "reshape": lambda x, shape: _rearranged(x, _hollow(x).reshape(shape).shape, shape),
    "transpose": lambda x, axes: _rearranged(x, _hollow(x).transpose(axes).shape, axes[:1] == (0,)),
    "broadcast_to": lambda x, shape: _rearranged(
        x, np.broadcast_to(_hollow(x), shape).shape, _roles([x], shape) == "i"
    ),
    "gather": _gather,
}
_COMPARISONS = ["less", "less_equal", "greater", "greater_equal", "equal", "not_equal"]
_LOGIC = ["bitwise_and", "bitwise_or", "bitwise_xor", "invert"]
_FUNCTIONS = ["negative", "absolute", "sqrt", "exp", "log", "tanh", "sigmoid", "relu"]
_ARITHMETIC = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "where"]
VOCABULARY: Entries = {
    "power": lambda x, exponent: _elementwise(x) if 2 * abs(exponent) in range(1, 9) else None,
    "astype": lambda x, dtype: _elementwise(x),
    "relu_grad": lambda grad, y: _elementwise(grad, y) if grad.shape == y.shape else None,
    "activation": lambda x, formula: _elementwise(x),
    "activation_grad": lambda grad, x, formula: _elementwise(grad, x),
    "sum": _reduction,
    "max": lambda x, axes: None if 0 in axes else _reduction(x, axes),
    "softmax": _softmax,
    "concatenate": _concatenate,
    "scatter_add": lambda x, key, shape: _rearranged(x, shape, _keeps_batch(key, len(shape))),
}
VOCABULARY |= dict.fromkeys(_FUNCTIONS + _ARITHMETIC + _COMPARISONS + _LOGIC, _elementwise)
VOCABULARY |= LAYERS | PRODUCTS | VIEWS


def result_dtype(kernel: str, operands: Sequence[Any], settings: Sequence[Any]) -> Any:
    """None unless the operands are all float32 or all float64, but for masks where those belong."""
    dtypes = [x.dtype for x in operands if x is not None]
    if dtypes[0].kind == "b" and (kernel in VIEWS or kernel in _LOGIC):
        return dtypes[0] if len(set(dtypes)) == 1 else None
    if kernel in ("where", "astype"):
        if dtypes[0].kind != "b":
            return None
        dtypes = dtypes[1:] or [np.dtype(settings[0])]
    if kernel in _LOGIC or len(set(dtypes)) > 1 or dtypes[0].char not in "fd":
        return None
    return np.dtype(bool) if kernel in _COMPARISONS else dtypes[0]


def form_of(kernel: Any, operands: Sequence[Any], settings: Sequence[Any]) -> Form | None:
    """The Form of a call on arrays or Variables, or None if the vocabulary lacks such a call."""
    is_known = isinstance(kernel, str) and kernel in VOCABULARY
    if not is_known or result_dtype(kernel, operands, settings) is None:
        return None
    are_filled = all(x is None or x.size for x in operands)
    return VOCABULARY[kernel](*operands, *settings) if are_filled else None
