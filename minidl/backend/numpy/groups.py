"""Group normalisation of `(N, C, *size)`, whose memory is row-major or batch-last."""

from collections.abc import Callable

import numpy as np

from minidl.backend.cpu.memory import empty
from minidl.backend.numpy import layout
from minidl.backend.numpy.blocks import in_threads
from minidl.backend.numpy.channels import LONGEST_DOT
from minidl.core import Array


def group_norm(x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Array:
    """`Backend.group_norm`."""
    x = _like(x, x)
    out = _new_like(x)

    def block(images: slice) -> None:
        y = out[images]
        inverse_std = _centre(y, x[images], groups, eps)
        y *= _per_pixel(inverse_std * weight, y)
        y += _per_pixel(np.broadcast_to(bias, y.shape[:2]), y)

    _in_blocks(block, x)
    return out


def group_norm_grad(
    grad: Array, x: Array, weight: Array, groups: int, eps: float
) -> tuple[Array, ...]:
    """`Backend.group_norm_grad`."""
    x, pixels = _like(x, x), x[0, 0].size
    grads, out = _like(grad, x), _new_like(x)
    sums = np.empty((2, *x.shape[:2]), x.dtype)

    def block(images: slice) -> None:
        grad, x_grad = grads[images], out[images]
        inverse_std = _centre(x_grad, x[images], groups, eps)
        sums[:, images] = weight_grad, bias_grad = _sums(grad, x_grad) * inverse_std, _sums(grad)
        through_variance = _group_means(weight_grad * weight, groups) / pixels
        through_mean = _group_means(bias_grad * weight, groups) / pixels
        x_grad *= _per_pixel(-through_variance * inverse_std**2, grad)
        x_grad -= _per_pixel(through_mean * inverse_std, grad)
        x_grad += np.multiply(grad, _per_pixel(inverse_std * weight, grad), out=_new_like(grad))

    _in_blocks(block, x)
    return out, *sums


def _in_blocks(block: Callable[[slice], None], x: Array) -> None:
    with layout.unbuffered():
        if x.flags.c_contiguous:
            in_threads(block, len(x), x[0].nbytes)
        else:  # some of the images would be short runs
            block(slice(None))


def _centre(out: Array, x: Array, groups: int, eps: float) -> Array:
    """Fill `out` with `x` less its group's mean. Returns the group's `1 / std` as `(N, C)`."""
    pixels = x[0, 0].size
    np.subtract(x, _per_pixel(_group_means(_sums(x), groups) / pixels, x), out=out)
    return (_group_means(_sums(out, out), groups) / pixels + eps) ** -0.5


def _group_means(values: Array, groups: int) -> Array:
    """`(N, C)`, with each value replaced by the mean of its group."""
    by_group = values.reshape(len(values), groups, -1)
    return by_group.mean(axis=2).repeat(by_group.shape[2], axis=1)


def _sums(a: Array, b: Array = None) -> Array:
    """The sums of `a`, or of `a * b`, over each image's pixels: `(N, C)` in float64."""
    factors = [a] if b is None else [a, b]
    if not a.flags.c_contiguous:  # add up the rows of (H, C, W, N), then what is left of W
        terms = ",".join(["h..."] * len(factors))
        row = np.einsum(f"{terms}->...", *map(layout.batch_last, factors))
        return row.reshape(len(row), -1, len(a)).sum(axis=1, dtype=np.float64).T
    planes = [x.reshape(*a.shape[:2], -1) for x in factors]
    if (pixels := planes[0].shape[2]) <= LONGEST_DOT:
        other = np.ones(pixels, a.dtype) if b is None else planes[1]
        return np.vecdot(planes[0], other).astype(np.float64)
    return (planes[0] if b is None else planes[0] * planes[1]).sum(axis=2).astype(np.float64)


def _per_pixel(values: Array, like: Array) -> Array:
    """`(N, C)` in a form that broadcasts to `like` along long runs of memory."""
    values = values.astype(like.dtype).reshape(*values.shape, *[1] * (like.ndim - 2))
    if like.flags.c_contiguous or like.ndim == 3:
        return values
    return _like(np.broadcast_to(values, like[:, :, :1].shape), like)


def _like(x: Array, like: Array) -> Array:
    """`x` in row-major order if `like` is, and otherwise batch-last."""
    if like.flags.c_contiguous:
        return layout.dense(x)
    return layout.batch_first(layout.batch_last(x), x.ndim)


def _new_like(x: Array) -> Array:
    if x.flags.c_contiguous:
        return empty(x.shape, x.dtype)
    return layout.batch_first(empty(layout.batch_last(x).shape, x.dtype), x.ndim)
