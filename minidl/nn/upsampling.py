"""The layers that enlarge images."""

from collections.abc import Sequence

from minidl.core import Operand, Shape, Sizes, Tensor
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.pooling import unpooled_size
from minidl.nn.functional.resizing import checked_mode, checked_upscale
from minidl.nn.module import ImageLayer


class UpSampling2D(ImageLayer):
    """Enlarges `(N, C, H, W)` to `(N, C, H * size[0], W * size[1])`.

    `size` is one whole factor, or one for each axis. `mode` is "nearest", "bilinear" or "bicubic".
    """

    rank = 2

    def __init__(
        self,
        size: Sizes = 2,
        mode: str = "nearest",
        align_corners: bool = False,
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(data_format=data_format)
        checked_mode(self._name, mode, align_corners)
        self.size, self.mode, self.align_corners = self._per_axis("size", size), mode, align_corners

    def forward(self, x: Operand) -> Tensor:
        x, options = self._checked(x), (self.size, self.mode, self.align_corners)
        return F.interpolate(x, None, *options, data_format=self.data_format)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        return images.shape((images.size[0] * self.size[0], images.size[1] * self.size[1]))


class PixelShuffle(ImageLayer):
    """Enlarges `(N, C * r * r, H, W)` to `(N, C, H * r, W * r)`, for an `upscale_factor` of `r`."""

    rank = 2

    def __init__(self, upscale_factor: int, *, data_format: str = "NCHW") -> None:
        super().__init__(data_format=data_format)
        self.upscale_factor = checks.positive(self._name, "upscale_factor", upscale_factor)

    def forward(self, x: Operand) -> Tensor:
        return F.pixel_shuffle(x, self.upscale_factor, data_format=self.data_format)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        r = checked_upscale(self._name, self.upscale_factor, images.channels)
        return images.shape((images.size[0] * r, images.size[1] * r), images.channels // r**2)


class MaxUnpool2D(ImageLayer):
    """Puts the maxima `(N, C, H, W)` back at their indices, among zeros `(N, C, H', W')`.

    Call it as `layer(x, indices, output_size=None)`. `functional.max_unpool` has the arguments.
    """

    rank = 2

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(data_format=data_format)
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else self._per_axis("stride", stride)
        self.padding = self._per_axis("padding", padding, minimum=0)

    def forward(
        self, x: Operand, indices: Operand, output_size: Sequence[int] | None = None
    ) -> Tensor:
        options = self.kernel_size, self.stride, self.padding, output_size
        return F.max_unpool(self._checked(x), indices, *options, data_format=self.data_format)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images, geometry = self._images(input_shape), (self.kernel_size, self.stride, self.padding)
        return images.shape(unpooled_size(self._name, images.size, *geometry))
