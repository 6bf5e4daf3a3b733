"""Batch and layer normalisation."""

import functools

import numpy as np

from minidl.functions import full
from minidl.nn.functional import checks
from minidl.ops import normalization
from minidl.shapes import Shape, Sizes, per_axis
from minidl.tape.observers import side_effect
from minidl.tape.validation import check_devices
from minidl.tensor import Operand, Tensor, as_float


def batch_norm(
    x: Operand,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of `(N, C, ...)`.

    The other tensors are `(C,)`. If `training`, the mean and the variance are the batch's, and
    `running_mean` and `running_var` are updated in place: `running += momentum * (new - running)`,
    with the unbiased variance. Otherwise the running ones are used. Ioffe and Szegedy (2015),
    "Batch normalization".
    """
    op = "batch_norm"
    eps = _checked_eps(op, eps)
    running = [tensor for tensor in (running_mean, running_var) if tensor is not None]
    if len(running) == 1 or not (running or training):
        raise ValueError(f"{op}: give running_mean and running_var, or neither and training=True")
    if training and not all(isinstance(average, Tensor) for average in running):
        raise TypeError(f"{op}: training updates running_mean and running_var: pass Tensors")
    images = checks.images_of(op, checks.shape_of(x), data_format, ranks=(0, 1, 2, 3))
    if weight is None or bias is None:
        given = [other for other in (weight, bias, *running) if other is not None]
        x = checks.with_weights(op, x, *given)[0] if given else as_float(x)
        weight = full(images.channels, 1, x.dtype, device=x.device) if weight is None else weight
        bias = full(images.channels, 0, x.dtype, device=x.device) if bias is None else bias
    x, *per_channel = checks.with_weights(op, x, weight, bias, *running)
    for tensor in per_channel:
        if tensor.shape != (images.channels,):
            images.check_channels(op, tensor.size)
            checks.check_shape(op, "weights and statistics", tensor, (images.channels,))
    if training:  # the running statistics are no inputs of that op, which would check them
        check_devices(op, [x, *per_channel])

    x = images.to_channels_first(x)
    if not training:
        return images.from_channels_first(x.apply(normalization.FixedBatchNorm(eps), *per_channel))

    count = x.size // images.channels
    if count == 1:
        raise ValueError(
            f"{op}: training needs more than one value per channel, but the input is {x.shape}. "
            "Use a larger batch, drop_last=True, or model.eval()"
        )
    if count == 0:  # an empty batch has no statistics to learn from
        fixed = [full(images.channels, 1, x.dtype, device=x.device)] * 2
        y = x.apply(normalization.FixedBatchNorm(eps), *per_channel[:2], *fixed)
        return images.from_channels_first(y)

    y, mean, variance = normalization.BatchNorm(eps)(x, *per_channel[:2])
    if running:
        update = functools.partial(_update_running, float(momentum), count)
        side_effect(update, *running, mean, variance)
    return images.from_channels_first(y)


def _update_running(
    momentum: float,
    count: int,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    variance: Tensor,
) -> None:
    unbiased = variance.data * (count / (count - 1))
    for average, value in [(running_mean, mean.data), (running_var, unbiased)]:
        average.backend.move_towards(average.data, value, momentum)
        average.note_write()


def layer_norm(
    x: Operand,
    normalized_shape: Sizes,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for `(..., *normalized_shape)`.

    Each sample has its own mean and variance, over those last axes, whose shape `weight` and `bias`
    have. Ba et al. (2016), "Layer normalization".
    """
    eps = _checked_eps("layer_norm", eps)
    given = [other for other in (weight, bias) if other is not None]
    x, *tensors = checks.with_weights("layer_norm", x, *given) if given else [as_float(x)]
    shape = trailing_shape(normalized_shape, x.shape)
    for tensor in tensors:
        checks.check_shape("layer_norm", "weight and bias", tensor, shape)
    axes = range(-len(shape), 0)
    y = (x - x.mean(axes, keepdims=True)) / (x.var(axes, keepdims=True) + eps).sqrt()
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _checked_eps(op: str, eps: float) -> float:
    if not eps >= 0:
        raise ValueError(f"{op}: eps must not be negative, got {eps}")
    return float(eps)  # a NumPy float64 would widen the arrays that it meets


def trailing_shape(normalized_shape: Sizes, input_shape: Shape | None = None) -> Shape:
    """`normalized_shape` as a checked tuple, with which `input_shape` must end."""
    rank = max(int(np.size(normalized_shape)), 1)
    shape = per_axis("layer_norm", "normalized_shape", normalized_shape, rank)
    if input_shape is not None and input_shape[-rank:] != shape:
        raise ValueError(f"layer_norm: expected an input that ends in {shape}, got {input_shape}")
    return shape
