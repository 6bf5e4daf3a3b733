"""Batch, instance, group and layer normalisation."""

from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from minidl.core import Operand, Shape, Sizes, Tensor, side_effect
from minidl.core.functions import ones, zeros
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.normalization import checked_groups, trailing_shape
from minidl.nn.module import Layer, Parameter

Running: TypeAlias = tuple[Tensor | None, Tensor | None]  # the mean and the variance


class BatchNorm(Layer):
    """Gives each channel mean 0 and variance 1, then a learnt scale and shift.

    Training uses the batch's statistics, and keeps running averages of them for inference.
    With `momentum=None` those weigh all batches equally.
    """

    ranks: ClassVar[Shape]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        data_format: str = "NCHW",
    ) -> None:
        name = type(self).__name__
        checks.is_channels_last(name, data_format)
        self.num_features = checks.positive(name, "num_features", num_features)
        self.momentum = None if momentum is None else checks.fraction(name, "momentum", momentum)
        self.eps, self.affine, self.data_format = eps, affine, data_format
        self.track_running_stats = track_running_stats
        self.weight = Parameter(ones(num_features)) if affine else None
        self.bias = Parameter(zeros(num_features)) if affine else None
        self.running_mean = zeros(num_features) if track_running_stats else None
        self.running_var = ones(num_features) if track_running_stats else None
        self.num_batches_tracked = zeros((), dtype="int64") if track_running_stats else None

    def forward(self, x: Operand) -> Tensor:
        shape = checks.shape_of(x)
        if len(shape) - 2 not in self.ranks or self.weight is None:  # else the function checks it
            self.output_shape(shape)
        is_learning = self.training and not self._is_frozen
        is_tracking = is_learning and self.track_running_stats
        from_input = is_learning or self.running_mean is None
        is_read = is_tracking or not from_input
        running = (self.running_mean, self.running_var) if is_read else (None, None)
        return self._normalize(x, running, from_input, is_tracking)

    def _normalize(self, x: Operand, running: Running, from_input: bool, tracks: bool) -> Tensor:
        seen = self.num_batches_tracked if tracks else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0 if seen is None else 1 / (seen.item() + 1)
        tensors = *running, self.weight, self.bias
        y = F.batch_norm(x, *tensors, from_input, momentum, self.eps, data_format=self.data_format)
        if seen is not None:
            side_effect(_count_batch, seen)
        return y

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        name = type(self).__name__
        images = checks.images_of(name, input_shape, self.data_format, self.ranks)
        images.check_channels(name, self.num_features)
        return tuple(input_shape)


def _count_batch(seen: Tensor) -> None:
    seen.data += 1


class BatchNorm1D(BatchNorm):
    """Batch normalisation of `(N, num_features)` or `(N, num_features, L)`.

    `functional.batch_norm` has the formula. `affine` adds the weight and the bias.
    `track_running_stats` keeps running averages for inference, in which `momentum=None` weighs all
    batches equally.
    """

    ranks = (0, 1)


class BatchNorm2D(BatchNorm):
    """Batch normalisation of `(N, num_features, H, W)`.

    `functional.batch_norm` has the formula. `affine` adds the weight and the bias.
    `track_running_stats` keeps running averages for inference, in which `momentum=None` weighs all
    batches equally.
    """

    ranks = (2,)


class BatchNorm3D(BatchNorm):
    """Batch normalisation of `(N, num_features, D, H, W)`.

    `functional.batch_norm` has the formula. `affine` adds the weight and the bias.
    `track_running_stats` keeps running averages for inference, in which `momentum=None` weighs all
    batches equally.
    """

    ranks = (3,)


class InstanceNorm2D(BatchNorm):
    """Normalises each channel of each image of `(N, num_features, H, W)` by itself.

    `functional.instance_norm` has the formula. `affine` adds a weight and a bias.
    `track_running_stats` keeps running averages, with `momentum`, and uses them for inference.
    """

    ranks = (2,)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        data_format: str = "NCHW",
    ) -> None:
        checks.number("InstanceNorm2D", "momentum", momentum)
        options = eps, momentum, affine, track_running_stats
        super().__init__(num_features, *options, data_format=data_format)

    def _normalize(self, x: Operand, running: Running, from_input: bool, tracks: bool) -> Tensor:
        arguments = *running, self.weight, self.bias, from_input, self.momentum or 0, self.eps
        return F.instance_norm(x, *arguments, data_format=self.data_format)


class GroupNorm(Layer):
    """Normalises each of `num_groups` groups of channels in each image of `(N, num_channels, ...)`.

    `functional.group_norm` has the formula. `affine` adds the weight and the bias.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        data_format: str = "NCHW",
    ) -> None:
        checks.is_channels_last("GroupNorm", data_format)
        self.num_channels = checks.positive("GroupNorm", "num_channels", num_channels)
        self.num_groups = checked_groups("GroupNorm", num_groups, num_channels)
        self.eps, self.affine, self.data_format = eps, affine, data_format
        self.weight = Parameter(ones(num_channels)) if affine else None
        self.bias = Parameter(zeros(num_channels)) if affine else None

    def forward(self, x: Operand) -> Tensor:
        self.output_shape(checks.shape_of(x))
        options = self.num_groups, self.weight, self.bias, self.eps
        return F.group_norm(x, *options, data_format=self.data_format)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        images = checks.images_of("GroupNorm", input_shape, self.data_format, (0, 1, 2, 3))
        images.check_channels("GroupNorm", self.num_channels)
        return tuple(input_shape)


class LayerNorm(Layer):
    """Normalises each sample of `(..., *normalized_shape)` over those last axes.

    `functional.layer_norm` has the formula. `elementwise_affine` adds the weight and, unless
    `bias=False`, the bias.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        self.normalized_shape = shape = trailing_shape(normalized_shape)
        self.eps, self.elementwise_affine = eps, elementwise_affine
        self.weight = Parameter(ones(shape)) if elementwise_affine else None
        self.bias = Parameter(zeros(shape)) if elementwise_affine and bias else None

    def forward(self, x: Operand) -> Tensor:
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        trailing_shape(self.normalized_shape, tuple(input_shape))
        return tuple(input_shape)
