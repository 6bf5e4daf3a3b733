"""The kernels that a backend can run together, a few images at a time.

Each is a method of the backend, and takes the same arguments here. Its entry says which shapes it
gives, and what part the batch plays: "i" marks images, whose first axis threads may divide, and "w"
marks a weight, or a sum over the batch. An entry gives None for arguments that do not fit.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.core import Shape


class Form(NamedTuple):
    """A letter for each operand, one for all the results, and the results' shapes."""

    operands: str
    results: str
    shapes: Sequence[Shape]


def _arithmetic(a: Any, b: Any) -> Form | None:
    shape = np.broadcast_shapes(a.shape, b.shape)
    roles = _role(a.shape, shape) + _role(b.shape, shape)
    return Form(roles, "i", [shape]) if len(roles) == 2 and "i" in roles else None


def _role(shape: Shape, result: Shape) -> str:
    """An operand may repeat along the batch, along the channels, and along all pixels at once."""
    if len(result) < 2:
        return ""
    batch, channels, *size = (1,) * (len(result) - len(shape)) + shape
    if math.prod(size) not in (1, math.prod(result[2:])):
        return ""
    if len(shape) == len(result) and batch == result[0]:
        return "i"
    return "w" if 1 in (channels, math.prod(size)) else ""


def _sum(x: Any, axes: Shape) -> Form | None:
    """Over the pixels, and perhaps over the batch."""
    kept = tuple(n for axis, n in enumerate(x.shape) if axis not in axes)
    if 1 in axes or math.prod(kept) != math.prod(x.shape[int(0 in axes) : 2]):
        return None
    return Form("i", "w" if 0 in axes else "i", [kept])


def _reshape(x: Any, shape: Shape) -> Form | None:
    shape = np.empty(x.shape, []).reshape(shape).shape  # no memory, as the dtype has no fields
    return Form("i", "i", [shape]) if len(shape) > 1 and shape[0] == x.shape[0] else None


def _broadcast_to(x: Any, shape: Shape) -> Form | None:
    fits = np.broadcast_shapes(x.shape, shape) == shape and _role(x.shape, shape) == "i"
    return Form("i", "i", [shape]) if fits else None


def _gather(x: Any, key: tuple[Any, ...]) -> Form | None:
    """A range of channels."""
    if len(key) != 2 or not all(type(part) is slice for part in key) or key[0] != slice(None):
        return None
    channels = range(x.shape[1])[key[1]]
    shape = x.shape[0], len(channels), *x.shape[2:]
    return Form("i", "i", [shape]) if channels and channels.step == 1 else None


def _concatenate(*parts: Any) -> Form | None:
    (batch, *size), *others = {(x.shape[0], *x.shape[2:]) for x in parts}
    shape = batch, sum(x.shape[1] for x in parts), *size
    return None if others else Form("i" * len(parts), "i", [shape])


def _matmul(a: Any, b: Any) -> Form | None:
    fits = len(a.shape) == len(b.shape) == 2 and a.shape[1] == b.shape[0]
    return Form("iw", "i", [(a.shape[0], b.shape[1])]) if fits else None


def _like(x: Any, operands: str) -> Form:
    return Form(operands, "i", [x.shape])


def _images(operands: str, x: Any, channels: int, size: Shape, count: int = 1) -> Form:
    return Form(operands, "i", [(x.shape[0], channels, *size)] * count)


VOCABULARY: dict[str, Callable[..., Form | None]] = {
    "conv": lambda x, weight, bias, window, groups: _images(
        "iww", x, weight.shape[0], window.output_size
    ),
    "conv_input_grad": lambda grad, weight, window, groups: _images(
        "iw", grad, weight.shape[1] * groups, window.input_size
    ),
    "conv_weight_grad": lambda x, grad, window, groups: Form(
        "ii", "w", [(grad.shape[1], x.shape[1] // groups, *window.kernel_size)]
    ),
    "linear": lambda x, weight, bias: _images("iww", x, weight.shape[0], ()),
    "linear_weight_grad": lambda x, grad: Form("ii", "w", [(grad.shape[1], x.shape[1])]),
    "matmul": _matmul,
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
# These do so little that they join others only where their images are already at hand.
LIGHT: dict[str, Callable[..., Form | None]] = {
    **dict.fromkeys(["add", "subtract", "multiply", "divide"], _arithmetic),
    "relu": lambda x: _like(x, "i"),
    "relu_grad": lambda grad, y: _like(y, "ii") if grad.shape == y.shape else None,
    "activation": lambda x, formula: _like(x, "i"),
    "activation_grad": lambda grad, x, formula: _like(x, "ii"),
    "sum": _sum,
    "reshape": _reshape,
    "broadcast_to": _broadcast_to,
    "gather": _gather,
    "concatenate": _concatenate,
}
VOCABULARY |= LIGHT


def form_of(kernel: Any, operands: Sequence[Any], settings: Sequence[Any]) -> Form | None:
    """The Form of a call on arrays or Variables, if they are all float32 or all float64."""
    given = [x for x in operands if x is not None]
    are_floats = all(x.dtype == given[0].dtype and x.dtype.char in "fd" and x.size for x in given)
    if not (isinstance(kernel, str) and kernel in VOCABULARY and are_floats):
        return None
    if kernel in LIGHT and max(len(x.shape) for x in given) < 2:
        return None
    return VOCABULARY[kernel](*operands, *settings)
