"""Normalisation: over the batch, a group of channels, one channel, a layer or a vector."""

import functools
import math

import numpy as np

from minidl.core import Shape, Sizes, check_devices, per_axis, side_effect, with_hints
from minidl.core.functions import full, norm
from minidl.core.ops import normalization
from minidl.core.tensor import Axes, Operand, Tensor, as_float, as_tensors
from minidl.nn.functional import checks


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
    running = _running_statistics(op, running_mean, running_var, training, "training")
    images = checks.images_of(op, checks.shape_of(x), data_format, ranks=(0, 1, 2, 3))
    x, *per_channel = _with_channel_weights(op, images, x, weight, bias, *running)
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


def _running_statistics(
    op: str, mean: Tensor | None, variance: Tensor | None, learns: bool, flag: str
) -> list[Tensor]:
    """Both running statistics, or neither. `flag` is the argument that `learns` came from."""
    running = [tensor for tensor in (mean, variance) if tensor is not None]
    if len(running) == 1 or not (running or learns):
        raise ValueError(f"{op}: give running_mean and running_var, or neither and {flag}=True")
    if learns and not all(isinstance(average, Tensor) for average in running):
        raise TypeError(f"{op}: {flag} updates running_mean and running_var: pass Tensors")
    return running


def _with_channel_weights(
    op: str,
    images: checks.Images,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    *running: Tensor,
) -> list[Tensor]:
    """The same arguments as checked Tensors. A missing weight is ones, and a missing bias zeros."""
    if weight is None or bias is None:
        given = [other for other in (weight, bias, *running) if other is not None]
        x = checks.with_weights(op, x, *given)[0] if given else as_float(x)
        weight = full(images.channels, 1, x.dtype, device=x.device) if weight is None else weight
        bias = full(images.channels, 0, x.dtype, device=x.device) if bias is None else bias
    tensors = checks.with_weights(op, x, weight, bias, *running)
    for tensor in tensors[1:]:
        if tensor.shape != (images.channels,):
            images.check_channels(op, tensor.size)
            checks.check_shape(op, "weights and statistics", tensor, (images.channels,))
    return tensors


def _update_running(momentum: float, count: int, *statistics: Tensor) -> None:
    running_mean, running_var, mean, variance = statistics
    running, moments = (running_mean.data, running_var.data), (mean.data, variance.data)
    running_mean.backend.update_running(running, moments, momentum, count)
    running_mean.note_write()
    running_var.note_write()


def group_norm(
    x: Operand,
    num_groups: int,
    weight: Operand | None = None,
    bias: Operand | None = None,
    eps: float = 1e-5,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for `(N, C, ...)`.

    Each image's channels form `num_groups` groups, each with its own mean and variance. `weight`
    and `bias` are `(C,)`. The batch plays no part. Wu and He (2018), "Group normalization".
    """
    op = "group_norm"
    images = checks.images_of(op, checks.shape_of(x), data_format, ranks=(0, 1, 2, 3))
    x, weight, bias = _with_channel_weights(op, images, x, weight, bias)
    groups = checked_groups(op, num_groups, images.channels)
    step = normalization.GroupNorm(groups, _checked_eps(op, eps))
    return images.from_channels_first(step(images.to_channels_first(x), weight, bias))


def checked_groups(op: str, num_groups: int, channels: int) -> int:
    """`num_groups` as an integer that divides `channels`."""
    if channels % checks.positive(op, "num_groups", num_groups):
        raise ValueError(f"{op}: num_groups={num_groups} must divide the {channels} channels")
    return int(num_groups)


def instance_norm(
    x: Operand,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    data_format: str = "NCHW",
) -> Tensor:
    """`group_norm` of `(N, C, *size)` with each channel as its own group. Ulyanov et al. (2016).

    `weight`, `bias`, `eps` and `momentum` are as in `batch_norm`. `running_mean` and `running_var`
    follow the images' average statistics, and are used in their place unless `use_input_stats`.
    """
    op, eps = "instance_norm", _checked_eps("instance_norm", eps)
    running = _running_statistics(op, running_mean, running_var, use_input_stats, "use_input_stats")
    images = checks.images_of(op, checks.shape_of(x), data_format)
    x, *per_channel = _with_channel_weights(op, images, x, weight, bias, *running)
    x, pixels = images.to_channels_first(x), math.prod(images.size)
    if not use_input_stats:
        return images.from_channels_first(normalization.FixedBatchNorm(eps)(x, *per_channel))
    if pixels == 1:
        raise ValueError(f"{op}: needs more than one pixel an image, but the input is {x.shape}")
    if running and images.batch:
        check_devices(op, [x, *running])
        rows = x.detach().flatten(2)
        update = functools.partial(_update_running, float(momentum), pixels)
        side_effect(update, *running, rows.mean((0, 2)), rows.var(2).mean(0))
    y = normalization.GroupNorm(images.channels, eps)(x, *per_channel[:2])
    return images.from_channels_first(y)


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
    wide = x.astype(np.promote_types(x.dtype, np.float32))  # squares would overflow float16
    centred = wide - wide.mean(axes, keepdims=True)
    variance = (centred * centred).mean(axes, keepdims=True)
    y = (centred * (variance + eps) ** -0.5).astype(x.dtype)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


@with_hints
def normalize(x: Operand, p: float = 2.0, axis: Axes = 1, eps: float = 1e-12) -> Tensor:
    """`x / max(norm(x, p, axis), eps)`: the same shape, with length one along `axis`."""
    x = as_float(x)
    smallest = float(np.finfo(x.dtype).smallest_subnormal)  # in float16, `eps` would round to zero
    least = max(_checked_eps("normalize", eps), smallest) if eps else 0
    return x / norm(x, p, axis, keepdims=True).clip(least)


@with_hints
def cosine_similarity(a: Operand, b: Operand, axis: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `axis`, which is dropped. The shapes broadcast.

    A vector shorter than `eps` is divided by `eps` instead of by its length.
    """
    a, b = as_tensors(a, b)
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise ValueError(f"cosine_similarity: {a.shape} and {b.shape} do not broadcast") from None
    a, b = (normalize(x.broadcast_to(shape), 2, axis, eps) for x in (a, b))
    return (a * b).sum(axis)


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
