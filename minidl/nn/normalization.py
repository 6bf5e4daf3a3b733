"""Batch and layer normalisation."""

from collections.abc import Sequence
from typing import ClassVar

from minidl.functions import ones, zeros
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.normalization import trailing_shape
from minidl.nn.module import Layer, Parameter
from minidl.shapes import Shape, Sizes
from minidl.tape.observers import side_effect
from minidl.tensor import Operand, Tensor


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
        is_tracking = self.training and self.track_running_stats
        seen = self.num_batches_tracked if is_tracking else None
        momentum = self.momentum
        if momentum is None:
            momentum = 0 if seen is None else 1 / (seen.item() + 1)
        from_batch = self.training or self.running_mean is None
        is_read = is_tracking or not from_batch
        running = (self.running_mean, self.running_var) if is_read else (None, None)
        tensors = *running, self.weight, self.bias
        y = F.batch_norm(x, *tensors, from_batch, momentum, self.eps, data_format=self.data_format)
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
