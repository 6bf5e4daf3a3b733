"""The layer that enlarges images."""

from collections.abc import Sequence

from minidl.nn import functional as F
from minidl.nn.functional.resizing import checked_mode
from minidl.nn.image_layer import ImageLayer
from minidl.shapes import Shape, Sizes
from minidl.tensor import Operand, Tensor


class UpSampling2D(ImageLayer):
    """Enlarges `(N, C, H, W)` to `(N, C, H * size[0], W * size[1])`.

    `size` is one whole factor, or one for each axis. `mode` is "nearest" or "bilinear".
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
        return F.interpolate(
            self._checked(x),
            scale_factor=self.size,
            mode=self.mode,
            align_corners=self.align_corners,
            data_format=self.data_format,
        )

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        return images.shape((images.size[0] * self.size[0], images.size[1] * self.size[1]))
