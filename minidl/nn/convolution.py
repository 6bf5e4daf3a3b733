"""Convolution layers: one class for any number of spatial axes, under thin subclasses."""

from collections.abc import Sequence

from minidl.core import Operand, Padding, Shape, Sizes, Tensor, as_tensor
from minidl.core import window as windows
from minidl.core.functions import pad
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.linear import initial_weights
from minidl.nn.module import ImageLayer

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}  # as `pad` calls them


class Conv(ImageLayer):
    """Slides `out_channels` filters over the input, each seeing one of `groups` sets of channels.

    The weight is `(out_channels, in_channels / groups, *kernel_size)`.
    """

    padding_mode = "zeros"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(data_format=data_format)
        if padding_mode not in ("zeros", *_PAD_MODES):
            modes = ", ".join(["zeros", *_PAD_MODES])
            raise ValueError(f"{self._name}: padding_mode is one of {modes}, got {padding_mode!r}")
        self.padding_mode = padding_mode
        self.in_channels = checks.positive(self._name, "in_channels", in_channels)
        self.out_channels = checks.positive(self._name, "out_channels", out_channels)
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self._per_axis("stride", stride)
        self.padding = self._checked_padding(padding)
        self.dilation = self._per_axis("dilation", dilation)
        self.groups = checks.positive(self._name, "groups", groups)
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"{self._name}: groups={groups} must divide both in_channels={in_channels} "
                f"and out_channels={out_channels}"
            )
        shape = self._weight_shape()
        self.weight, self.bias = initial_weights(shape, out_channels if bias else None)

    def _weight_shape(self) -> Shape:
        return (self.out_channels, self.in_channels // self.groups, *self.kernel_size)

    def forward(self, x: Operand) -> Tensor:
        x, padding = self._checked(x), self.padding
        if self.padding_mode != "zeros":
            x, padding = self._padded(as_tensor(x)), 0
        options = self.stride, padding, self.dilation, self.groups
        return F.conv(x, self.weight, self.bias, *options, data_format=self.data_format)

    def _padded(self, x: Tensor) -> Tensor:
        images = self._images(x.shape)
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        widths = [(0, 0), (0, 0), *windows.sliding(self._name, images.size, *geometry).padding]
        padded = pad(images.to_channels_first(x), widths, _PAD_MODES[self.padding_mode])
        return images.from_channels_first(padded)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        images.check_channels(self._name, self.in_channels)
        return images.shape(self._output_size(images.size), self.out_channels)

    def _output_size(self, size: Shape) -> Shape:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return windows.sliding(self._name, size, *geometry).output_size


class Conv1D(Conv):
    """Convolution of `(N, in_channels, L)` to `(N, out_channels, L')`.

    `functional.conv` has the formula and the arguments. The weight is
    `(out_channels, in_channels / groups, *kernel_size)`, with Kaiming uniform initialisation.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    rank = 1


class Conv2D(Conv):
    """Convolution of `(N, in_channels, H, W)` to `(N, out_channels, H', W')`.

    `functional.conv` has the formula and the arguments. The weight is
    `(out_channels, in_channels / groups, *kernel_size)`, with Kaiming uniform initialisation.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".

    >>> nn.Conv2D(1, 8, 3, stride=2, padding="same").output_shape((64, 1, 28, 28))
    (64, 8, 14, 14)
    """

    rank = 2


class Conv3D(Conv):
    """Convolution of `(N, in_channels, D, H, W)` to `(N, out_channels, D', H', W')`.

    `functional.conv` has the formula and the arguments. The weight is
    `(out_channels, in_channels / groups, *kernel_size)`, with Kaiming uniform initialisation.
    `padding_mode` is "zeros", "reflect", "replicate" or "circular".
    """

    rank = 3


class ConvTranspose(Conv):
    """Runs a convolution backwards, which enlarges the image by `stride`.

    The weight is `(in_channels, out_channels / groups, *kernel_size)`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Padding = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        *,
        data_format: str = "NCHW",
    ) -> None:
        options = kernel_size, stride, padding, dilation, groups, bias
        super().__init__(in_channels, out_channels, *options, data_format=data_format)
        self.output_padding = self._per_axis("output_padding", output_padding, minimum=0)

    def _weight_shape(self) -> Shape:
        return (self.in_channels, self.out_channels // self.groups, *self.kernel_size)

    def forward(self, x: Operand) -> Tensor:
        options = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        x = self._checked(x)
        return F.conv_transpose(x, self.weight, self.bias, *options, data_format=self.data_format)

    def _output_size(self, size: Shape) -> Shape:
        geometry = self.kernel_size, self.stride, self.padding, self.output_padding, self.dilation
        return windows.transposed(self._name, size, *geometry).input_size


class ConvTranspose1D(ConvTranspose):
    """Transposed convolution of `(N, in_channels, L)` to `(N, out_channels, L')`.

    `functional.conv_transpose` has the arguments. The weight is
    `(in_channels, out_channels / groups, *kernel_size)`.
    """

    rank = 1


class ConvTranspose2D(ConvTranspose):
    """Transposed convolution of `(N, in_channels, H, W)` to `(N, out_channels, H', W')`.

    `functional.conv_transpose` has the arguments. The weight is
    `(in_channels, out_channels / groups, *kernel_size)`.
    """

    rank = 2


class ConvTranspose3D(ConvTranspose):
    """Transposed convolution of `(N, in_channels, D, H, W)` to `(N, out_channels, D', H', W')`.

    `functional.conv_transpose` has the arguments. The weight is
    `(in_channels, out_channels / groups, *kernel_size)`.
    """

    rank = 3
