"""Pooling layers. They keep the channels, and have no weights."""

from collections.abc import Sequence
from typing import Any

from minidl.core import Operand, Padding, Shape, Sizes, Tensor, with_hints
from minidl.core import window as windows
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.pooling import OutputSize, adaptive_size
from minidl.nn.module import ImageLayer


class _Pool(ImageLayer):
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None,
        padding: Padding,
        dilation: Sizes,
        ceil_mode: bool,
        data_format: str,
    ) -> None:
        super().__init__(data_format=data_format)
        self.kernel_size = self._per_axis("kernel_size", kernel_size)
        self.stride = self.kernel_size if stride is None else self._per_axis("stride", stride)
        self.padding = self._checked_padding(padding)
        self.dilation = self._per_axis("dilation", dilation)
        self.ceil_mode = ceil_mode
        windows.check_ceil_mode(self._name, padding, ceil_mode)

    def _geometry(self) -> dict[str, Any]:
        names = "kernel_size", "stride", "padding", "dilation", "ceil_mode"
        return {name: getattr(self, name) for name in names}

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        window = windows.pooling(self._name, images.size, **self._geometry())
        return images.shape(window.output_size)


class MaxPool(_Pool):
    """Each window's maximum. `functional.max_pool` has the rules."""

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, data_format)
        self.return_indices = return_indices

    def forward(self, x: Operand) -> Any:
        options = self._geometry() | {"return_indices": self.return_indices}
        return F.max_pool(self._checked(x), **options, data_format=self.data_format)


class MaxPool1D(MaxPool):
    """Max pooling of `(N, C, L)` to `(N, C, L')`.

    `functional.max_pool` has the arguments.
    """

    rank = 1


class MaxPool2D(MaxPool):
    """Max pooling of `(N, C, H, W)` to `(N, C, H', W')`.

    `functional.max_pool` has the arguments.
    """

    rank = 2


class MaxPool3D(MaxPool):
    """Max pooling of `(N, C, D, H, W)` to `(N, C, D', H', W')`.

    `functional.max_pool` has the arguments.
    """

    rank = 3


class AvgPool(_Pool):
    """Each window's average. `functional.avg_pool` has the rules."""

    @with_hints
    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        *,
        dilation: Sizes = 1,
        exclusive: bool = True,
        divisor_override: int | None = None,
        data_format: str = "NCHW",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, ceil_mode, data_format)
        if divisor_override is not None:
            checks.positive(self._name, "divisor_override", divisor_override)
        self.exclusive, self.divisor_override = exclusive, divisor_override

    def forward(self, x: Operand) -> Tensor:
        options = self._geometry()
        options |= {"exclusive": self.exclusive, "divisor_override": self.divisor_override}
        return F.avg_pool(self._checked(x), **options, data_format=self.data_format)


class AvgPool1D(AvgPool):
    """Average pooling of `(N, C, L)` to `(N, C, L')`.

    `functional.avg_pool` has the arguments.
    """

    rank = 1


class AvgPool2D(AvgPool):
    """Average pooling of `(N, C, H, W)` to `(N, C, H', W')`.

    `functional.avg_pool` has the arguments.
    """

    rank = 2


class AvgPool3D(AvgPool):
    """Average pooling of `(N, C, D, H, W)` to `(N, C, D', H', W')`.

    `functional.avg_pool` has the arguments.
    """

    rank = 3


class _AdaptivePool2D(ImageLayer):
    rank = 2

    def __init__(self, output_size: OutputSize, *, data_format: str = "NCHW") -> None:
        super().__init__(data_format=data_format)
        adaptive_size(self._name, (1, 1), output_size)
        self.output_size = output_size

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = self._images(input_shape)
        return images.shape(adaptive_size(self._name, images.size, self.output_size))


class AdaptiveMaxPool2D(_AdaptivePool2D):
    """Max pooling of `(N, C, H, W)` to `(N, C, *output_size)`, whatever H and W are."""

    def forward(self, x: Operand) -> Tensor:
        return F.adaptive_max_pool(self._checked(x), self.output_size, data_format=self.data_format)


class AdaptiveAvgPool2D(_AdaptivePool2D):
    """Average pooling of `(N, C, H, W)` to `(N, C, *output_size)`, whatever H and W are."""

    def forward(self, x: Operand) -> Tensor:
        return F.adaptive_avg_pool(self._checked(x), self.output_size, data_format=self.data_format)


class _GlobalPool2D(ImageLayer):
    rank = 2

    @with_hints
    def __init__(self, *, keepdims: bool = False, data_format: str = "NCHW") -> None:
        super().__init__(data_format=data_format)
        self.keepdims = keepdims

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return self._images(input_shape).shape((1, 1) if self.keepdims else ())


class GlobalMaxPool2D(_GlobalPool2D):
    """Each channel's maximum: `(N, C, H, W)` to `(N, C)`, or to `(N, C, 1, 1)`."""

    def forward(self, x: Operand) -> Tensor:
        x = self._checked(x)
        return F.global_max_pool(x, keepdims=self.keepdims, data_format=self.data_format)


class GlobalAvgPool2D(_GlobalPool2D):
    """Each channel's average: `(N, C, H, W)` to `(N, C)`, or to `(N, C, 1, 1)`."""

    def forward(self, x: Operand) -> Tensor:
        x = self._checked(x)
        return F.global_avg_pool(x, keepdims=self.keepdims, data_format=self.data_format)
