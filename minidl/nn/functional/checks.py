"""Argument checks that functions and layers share. They look at shapes and dtypes only."""

import functools
import marshal
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from minidl.core import Operand, Shape, Tensor, as_float, as_tensor, checked_count, unify
from minidl.core.torch_hints import Function
from minidl.core.window import MAX_CHANNEL_ELEMENTS

Result = TypeVar("Result")

_CHANNELS_LAST = {"NCHW": False, "channels_first": False, "NHWC": True, "channels_last": True}
_MAX_NEW_LENGTH = 2**26  # resizing keeps a table with a row for each element of an axis


class Images(NamedTuple):
    """A batch's shape, taken apart. The ops know channels first only; this translates."""

    batch: int
    channels: int
    size: Shape
    channels_last: bool

    def shape(self, size: Shape, channels: int | None = None) -> Shape:
        """The shape of a batch in the same format, with another size and perhaps other channels."""
        channels = self.channels if channels is None else channels
        image = (*size, channels) if self.channels_last else (channels, *size)
        return self.batch, *image

    def to_channels_first(self, x: Tensor) -> Tensor:
        """A view of `x`, which has this format, as `(N, C, ...)`."""
        return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if self.channels_last else x

    def from_channels_first(self, y: Tensor) -> Tensor:
        """A view of `(N, C, ...)` in this format."""
        return y.transpose(0, *range(2, y.ndim), 1) if self.channels_last else y

    def check_channels(self, op: str, wanted: int) -> None:
        """Refuse any other number of channels, and spot data in the other format."""
        if self.channels == wanted:
            return
        shape = self.shape(self.size)
        message = f"{op}: expected {wanted} channels, but input {shape} has {self.channels}"
        if self.size and shape[1 if self.channels_last else -1] == wanted:
            other, end = ("NCHW", "first") if self.channels_last else ("NHWC", "last")
            message += f'. If its channels come {end}, pass data_format="{other}"'
        raise ValueError(message)


def is_channels_last(op: str, data_format: str) -> bool:
    """Whether `data_format` puts the channels after the spatial axes."""
    if data_format not in _CHANNELS_LAST:
        formats = ", ".join(_CHANNELS_LAST)
        raise ValueError(f"{op}: data_format must be one of {formats}, got {data_format!r}")
    return _CHANNELS_LAST[data_format]


def images_of(
    op: str, shape: Sequence[int], data_format: str, ranks: Sequence[int] = (1, 2, 3)
) -> Images:
    """Take `shape` apart. `ranks` are the numbers of spatial axes that `op` accepts."""
    shape, last = tuple(shape), is_channels_last(op, data_format)
    if len(shape) - 2 not in ranks:
        sizes = [("", "L, ", "H, W, ", "D, H, W, ")[rank] for rank in ranks]
        forms = [f"(N, {size}C)" if last else f"(N, C, {size}"[:-2] + ")" for size in sizes]
        raise ValueError(
            f"{op}: expected an input of shape {' or '.join(forms)}, got {shape}. "
            "A single image or channel still needs its axis: add one with x[None] or x[:, None]"
        )
    if min(shape[1:]) < 1 or shape[0] < 0:
        raise ValueError(f"{op}: only the batch axis may be empty, but the input is {shape}")
    if last:
        return Images(shape[0], shape[-1], shape[1:-1], True)
    return Images(shape[0], shape[1], shape[2:], False)


def only_2d(function: Function) -> Function:
    """A function of images under the name with "2d", which insists on two spatial axes."""
    name = f"{function.__name__}2d"

    @functools.wraps(function)
    def checked(x: Operand, *args: Any, **kwargs: Any) -> Any:
        images_of(name, shape_of(x), kwargs.get("data_format", "NCHW"), ranks=[2])
        return function(x, *args, **kwargs)

    checked.__name__ = checked.__qualname__ = name
    checked.__doc__ = f"`{function.__name__}`, with the same arguments, only for `(N, C, H, W)`."
    return cast(Function, checked)


def numeric(op: str, x: Operand) -> Tensor:
    """`x` as a Tensor of integers or floats."""
    x = as_tensor(x)
    if x.dtype.kind == "b":
        raise TypeError(f'{op}: expected numbers, got bool. Convert with x.astype("uint8")')
    return x


def with_weights(op: str, x: Operand, weight: Operand, *more: Operand | None) -> list[Tensor]:
    """The input and the weights that are not None, as Tensors of one float dtype.

    Plain arrays are converted. Tensors are not: two dtypes among them are nearly always a mistake.
    """
    operands = [x, weight, *[other for other in more if other is not None]]
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        return unify(as_float(x), *operands[1:])
    wanted = tensors[-1].dtype
    if wanted.kind != "f":
        raise TypeError(f'{op}: needs floats, got a {wanted} tensor. Use .astype("float32")')
    for tensor in tensors:
        if tensor.dtype != wanted:
            fix = f'Convert it with x.astype("{wanted}")'
            if tensor.dtype.kind == "f":
                fix += f', or the model with model.astype("{tensor.dtype}")'
            raise TypeError(f"{op}: got a {tensor.dtype} tensor for {wanted} weights. {fix}")
    return tensors if len(tensors) == len(operands) else unify(*operands)


def check_shape(op: str, name: str, tensor: Tensor, shape: Shape) -> None:
    """Refuse a tensor of any other shape."""
    if tensor.shape != shape:
        raise ValueError(f"{op}: expected {name} of shape {shape}, got {tensor.shape}")


def shape_of(x: Operand) -> Shape:
    """The shape of a Tensor, an array or nested lists."""
    return x.shape if isinstance(x, Tensor) else np.shape(x)


def check_new_size(op: str, old: Shape, new: Shape) -> None:
    """Refuse to resize to a size that is too large to compute."""
    if max(new) > _MAX_NEW_LENGTH or math.prod(new) > MAX_CHANNEL_ELEMENTS:
        raise ValueError(
            f"{op}: resizing {old} to {new} is too large. The limits are "
            f"{_MAX_NEW_LENGTH:,} elements an axis and {MAX_CHANNEL_ELEMENTS:,} a channel"
        )


def positive(op: str, name: str, value: Any) -> int:
    """`value` as an integer of 1 or more."""
    return checked_count(op, name, value, minimum=1)


def fraction(op: str, name: str, value: float) -> float:
    """`value` as a number from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{op}: {name} must lie between 0 and 1, got {value}")
    return float(value)


def number(op: str, name: str, value: Any) -> float:
    """`value` as a float that is not NaN."""
    if not isinstance(value, numbers.Real) or isinstance(value, bool) or math.isnan(value):
        raise TypeError(f"{op}: {name} must be a number, got {value!r}")
    return float(value)


def integers(op: str, name: str, value: Operand, device: str | None = None) -> Tensor:
    """`value` as a Tensor of integers. Plain numbers go on `device`."""
    x = value if isinstance(value, Tensor) else Tensor(value, device=device)
    if x.size and x.dtype.kind not in "iu":
        raise TypeError(f'{op}: {name} must be integers, got {x.dtype}. Use {name}.astype("int64")')
    return x if x.size else x.astype(np.int64)


def memoize(function: Callable[..., Result], *settings: Any) -> Result:
    """`function(*settings)`, computed once: a network checks the same shapes at every step."""
    try:
        hash(settings)
        as_bytes = marshal.dumps(settings, 2)  # tells 1 from 1.0 and True, which equal it
    except (TypeError, ValueError):  # a list such as padding=[1, 2], or a rarer type
        return function(*settings)
    return cast(Result, _cached(function, settings, as_bytes))


@functools.lru_cache(maxsize=512)
def _cached(function: Callable[..., Any], settings: tuple[Any, ...], as_bytes: bytes) -> Any:
    return function(*settings)
