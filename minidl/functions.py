"""Functions that make tensors or join them. They follow NumPy, but default to float32."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from minidl import dtypes, rng
from minidl.backend import backend_for
from minidl.ops import arithmetic, movement
from minidl.tensor import Operand, Tensor, as_shape, as_tensor, combine, unify
from minidl.window import Sizes


def tensor(
    data: Operand,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor with a copy of `data`. Arrays keep their dtype; Python floats become float32."""
    return Tensor(data, dtype, requires_grad, device)


def from_dlpack(array: Any) -> Tensor:
    """A Tensor that shares the memory of another library's array, on the CPU or a CUDA GPU."""
    if isinstance(array, Tensor):  # this way the tape knows that the memory is shared
        return array.detach()
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(
            f"from_dlpack: expected an array with __dlpack__, got {type(array).__name__}"
        )
    is_on_cuda = array.__dlpack_device__()[0] == 2  # DLPack's number for CUDA
    shared = backend_for("cuda" if is_on_cuda else "cpu").xp.from_dlpack(array)
    dtypes.checked(shared.dtype)
    return Tensor.wrap(shared)


def full(
    shape: Sizes,
    fill_value: float,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of `shape`, filled with `fill_value`."""
    dtype = dtypes.checked(_or_float32(dtype))
    filled = Tensor.wrap(backend_for(device).xp.full(as_shape((shape,)), fill_value, dtype))
    filled.requires_grad = requires_grad
    return filled


def zeros(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of zeros: `zeros(2, 3)` or `zeros((2, 3))`."""
    return full(as_shape(shape), 0, dtype, requires_grad, device)


def ones(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of ones: `ones(2, 3)` or `ones((2, 3))`."""
    return full(as_shape(shape), 1, dtype, requires_grad, device)


def rand(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of numbers drawn uniformly from 0 up to, but not including, 1."""
    dtype = _float_dtype("rand", dtype)
    steps = 2 ** (np.finfo(dtype).nmant + 1)  # as many as the dtype holds, so that none rounds to 1
    draws = rng.generator().integers(steps, size=as_shape(shape)) / steps
    return Tensor(draws, dtype, requires_grad, device)


def randn(
    *shape: Sizes,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """A Tensor of numbers drawn from the standard normal distribution."""
    draws = rng.generator().standard_normal(as_shape(shape))
    return Tensor(draws, _float_dtype("randn", dtype), requires_grad, device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    requires_grad: bool = False,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced numbers `(count,)`, as from `range`. For indices, pass `dtype="int64"`."""
    if step == 0:
        raise ValueError("arange: the step must not be zero")
    return Tensor(np.arange(start, stop, step), _or_float32(dtype), requires_grad, device)


def _or_float32(dtype: DTypeLike | None) -> DTypeLike:
    return dtypes.FLOAT32 if dtype is None else dtype


def _float_dtype(op: str, dtype: DTypeLike | None) -> dtypes.DType:
    checked = dtypes.checked(_or_float32(dtype))
    if checked.kind != "f":
        raise TypeError(f"{op}: draws floats, but got dtype {checked}")
    return checked


def concatenate(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have. Their other axes must agree."""
    first, *rest = _parts("concatenate", tensors)
    return first.apply(movement.Concatenate(normalize_axis_index(axis, first.ndim)), *rest)


def stack(tensors: Iterable[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = _parts("stack", tensors)
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        raise ValueError(f"stack: all shapes must be equal, got {[part.shape for part in parts]}")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return concatenate([part.reshape(*shape[:axis], 1, *shape[axis:]) for part in parts], axis)


def _parts(op: str, tensors: Iterable[Operand]) -> list[Tensor]:
    parts = list(tensors)
    if not parts:
        raise ValueError(f"{op}: needs at least one tensor")
    return unify(*parts)


def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    """`a` where `condition` holds, and `b` elsewhere. All three broadcast."""
    if isinstance(condition, Tensor) and not (isinstance(a, Tensor) or isinstance(b, Tensor)):
        a = Tensor(a, dtypes.common([], [a, b], force_float=False), device=condition.device)
    a, b = unify(a, b)
    return a.where(condition, b)


def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair of elements. NaN propagates, and a tie splits the gradient."""
    return combine(arithmetic.Maximum(), a, b)


def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair of elements. NaN propagates, and a tie splits the gradient."""
    return combine(arithmetic.Minimum(), a, b)


def pad(
    x: Operand,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    constant_values: float = 0,
) -> Tensor:
    """Extend every axis, as `numpy.pad` does.

    `pad_width` is one width, one `(before, after)` pair, or one pair for each axis.
    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    x, widths = as_tensor(x), np.asarray(pad_width)
    if widths.shape not in ((), (1,), (2,), (1, 2), (x.ndim, 2)) or widths.dtype.kind not in "iu":
        raise ValueError(
            f"pad: pad_width for shape {x.shape} is an integer, a (before, after) pair or "
            f"{x.ndim} such pairs, got {pad_width!r}"
        )
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width must not be negative, got {pad_width!r}")
    pairs = tuple((int(a), int(b)) for a, b in np.broadcast_to(widths, (x.ndim, 2)))
    if mode == "constant":
        return x.apply(movement.Pad(pairs, constant_values))
    if mode not in ("edge", "reflect", "symmetric", "wrap"):
        raise ValueError(f"pad: mode is constant, edge, reflect, symmetric or wrap, got {mode!r}")
    for axis, pair in enumerate(pairs):
        if any(pair):
            cells = np.pad(np.arange(x.shape[axis]), pair, mode)  # type: ignore[call-overload]
            x = x[*[slice(None)] * axis, cells]
    return x
