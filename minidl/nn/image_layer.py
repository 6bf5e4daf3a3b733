"""What the layers that work on images have in common."""

from collections.abc import Sequence
from typing import ClassVar

from minidl import window as windows
from minidl.nn.functional import checks
from minidl.nn.module import Layer
from minidl.shapes import Shape, Sizes, is_integer, per_axis
from minidl.tensor import Operand
from minidl.window import Padding


class ImageLayer(Layer):
    """A layer for images with `rank` spatial axes, in `data_format`."""

    rank: ClassVar[int]

    def __init__(self, *, data_format: str = "NCHW") -> None:
        checks.is_channels_last(self._name, data_format)
        self.data_format = data_format

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _images(self, shape: Sequence[int]) -> checks.Images:
        if not all(map(is_integer, shape)):
            raise TypeError(f"{self._name}: a shape holds integers, batch included, got {shape}")
        return checks.images_of(self._name, shape, self.data_format, [self.rank])

    def _checked(self, x: Operand) -> Operand:
        """`x`, if it has this layer's rank. The functions would accept any."""
        shape = checks.shape_of(x)
        if len(shape) != self.rank + 2:
            self._images(shape)
        return x

    def _per_axis(self, name: str, value: Sizes, minimum: int = 1) -> Shape:
        return per_axis(self._name, name, value, self.rank, minimum)

    def _checked_padding(self, padding: Padding) -> Padding:
        pairs = windows.parse_padding(self._name, padding, self.rank)
        return padding if isinstance(padding, int | str) else pairs
