"""Properties that hold for every geometry, format and memory order."""

import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl
from minidl import nn
from minidl.core.window import Axis
from minidl.nn import functional as F
from tests.nn.functional.geometry import (
    CHANNELS,
    FORMATS,
    assert_all_close,
    batches,
    conv_arrays,
    geometries,
    sizes,
    transposed_geometries,
)

few = settings(max_examples=40)
GROUPS = st.sampled_from([1, 1, 2, 3])
FLOATS = st.sampled_from(["float32", "float64"])
OTHERS = [minidl.Backend(), *(name for name in minidl.available_backends() if name != "reference")]


def assert_backends_agree(batch, function, arrays, dtype, **options):
    arrays = [array.astype(dtype) for array in arrays]
    with minidl.use_backend("reference"):
        wanted = batch.run(function, *arrays, **options)
    for backend in OTHERS:
        with minidl.use_backend(backend):
            got = batch.run(function, *arrays, **options)
        try:
            assert_all_close(got, wanted, 2e-5 if dtype == "float32" else 1e-11)
        except AssertionError as error:
            error.add_note(f"on the backend {backend}")
            raise


@given(geometries(), batches, GROUPS, CHANNELS, FLOATS)
def test_backends_agree_on_conv(geometry, batch, groups, filters, dtype):
    arrays = conv_arrays(geometry, batch, groups, filters)
    assert_backends_agree(batch, F.conv, arrays, dtype, groups=groups, **geometry.options)


@few
@given(transposed_geometries(), batches, GROUPS, CHANNELS, FLOATS)
def test_backends_agree_on_conv_transpose(drawn, batch, groups, filters, dtype):
    geometry, extra = drawn
    arrays = conv_arrays(geometry, batch, groups, filters, transposed=True)
    options = {"groups": groups, "output_padding": extra, **geometry.options}
    assert_backends_agree(batch, F.conv_transpose, arrays, dtype, **options)


@given(geometries(pooling=True), batches, st.booleans(), FLOATS)
def test_backends_agree_on_pooling(geometry, batch, ceil_mode, dtype):
    x = batch.values(geometry.size)
    awkward = np.where(x > 1.5, np.nan, np.where(x < 0, -np.inf, x.round()))  # with many ties
    options = {"kernel_size": geometry.kernel, "ceil_mode": ceil_mode, **geometry.options}
    assert_backends_agree(batch, F.max_pool, [awkward], dtype, **options)
    assert_backends_agree(batch, F.avg_pool, [x], dtype, **options)


@few
@given(batches, st.data(), st.sampled_from(["nearest", "linear"]), FLOATS)
def test_backends_agree_on_resizing(batch, data, mode, dtype):
    rank = data.draw(st.integers(1, 3))
    x, factors = batch.values(data.draw(sizes(rank, 1, 4))), data.draw(sizes(rank, 1, 3))
    assert_backends_agree(batch, F.interpolate, [x], dtype, scale_factor=factors, mode=mode)
    assert_backends_agree(batch, F.adaptive_avg_pool, [x], dtype, output_size=factors)


@few
@given(geometries(), batches)
def test_col2im_is_the_adjoint_of_im2col(geometry, batch):
    options = {"kernel_size": geometry.kernel, "data_format": batch.data_format, **geometry.options}
    for backend in OTHERS:
        with minidl.use_backend(backend):
            x = batch.tensor(batch.values(geometry.size))
            cols = F.im2col(x, **options)
            other = minidl.randn(cols.shape, dtype="float64")
            image = F.col2im(other, geometry.size, **options)
        assert image.shape == x.shape
        assert (cols * other).sum().item() == pytest.approx((x * image).sum().item(), abs=1e-9)


def windows_along(size, kernel, stride, pair, dilation, ceil_mode):
    """Each window's positions along one axis, found by sliding it."""
    start, end, found = -pair[0], size + pair[1], []
    while True:
        cells = range(start, start + kernel * dilation, dilation)
        overhang = cells[-1] + 1 - end
        if overhang > 0 and not (ceil_mode and overhang < stride and start < size):
            return found
        found.append(cells)
        start += stride


@few
@given(
    geometries(pooling=True),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["int8", "uint8", "int32", "int64", "uint64"]),
)
def test_integer_pools_follow_their_definitions(geometry, ceil_mode, exclusive, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, geometry.size, dtype, True)
    fields = geometry.size, geometry.kernel, geometry.stride, geometry.pairs, geometry.dilation
    overhangs = ceil_mode and geometry.padding != "same"
    axes = [windows_along(*axis, overhangs) for axis in zip(*fields, strict=True)]
    ends = [n + after for n, (_, after) in zip(geometry.size, geometry.pairs, strict=True)]

    maxima, indices, averages = [], [], []
    for window in itertools.product(*axes):
        cells = [cell for cell in itertools.product(*window) if np.less(cell, ends).all()]
        real = [cell for cell in cells if min(cell) >= 0 and np.less(cell, x.shape).all()]
        values = [int(x[cell]) for cell in real]
        maxima.append(max(values))
        indices.append(np.ravel_multi_index(real[values.index(max(values))], x.shape))
        averages.append(round(Fraction(sum(values), len(real if exclusive else cells))))

    options = {"kernel_size": geometry.kernel, "ceil_mode": ceil_mode, **geometry.options}
    for backend in ["reference", *OTHERS]:
        with minidl.use_backend(backend):
            maximum, index = F.max_pool(x[None, None], return_indices=True, **options)
            average = F.avg_pool(x[None, None], exclusive=exclusive, **options)
        assert maximum.shape == index.shape == average.shape == (1, 1, *map(len, axes))
        assert (maximum.dtype, index.dtype, average.dtype) == (dtype, "int64", dtype)
        got = [y.flatten().tolist() for y in (maximum, index, average)]
        assert got == [maxima, indices, averages], backend


def test_empty_windows_are_found_without_visiting_every_window():
    ranges = range(1, 4), range(1, 4), range(1, 5), range(1, 6), range(7), range(1, 8)
    for axis in itertools.starmap(Axis, itertools.product(*ranges)):
        starts = [o * axis.stride - axis.before for o in range(axis.windows)]
        cells = [[start + k * axis.dilation for k in range(axis.kernel)] for start in starts]
        is_empty = [not any(0 <= i < axis.size for i in window) for window in cells]
        assert axis.has_empty_window() == any(is_empty), axis


def assert_output_shape_is_real(layer, size, channels, count=2):
    last = layer.data_format == "NHWC"
    shape = (count, *size, channels) if last else (count, channels, *size)
    assert layer.output_shape(shape) == layer(minidl.zeros(shape)).shape


@few
@given(geometries(pooling=True), FORMATS, st.booleans(), st.sampled_from([2, 0]))
def test_output_shape_of_sliding_layers(geometry, data_format, ceil_mode, count):
    options = {"kernel_size": geometry.kernel, "data_format": data_format, **geometry.options}
    for layer in [
        getattr(nn, f"Conv{geometry.rank}D")(4, 6, groups=2, **options),
        getattr(nn, f"MaxPool{geometry.rank}D")(ceil_mode=ceil_mode, **options),
        getattr(nn, f"AvgPool{geometry.rank}D")(ceil_mode=ceil_mode, **options),
    ]:
        assert_output_shape_is_real(layer, geometry.size, 4, count)


@few
@given(transposed_geometries(), FORMATS)
def test_output_shape_of_transposed_layers(drawn, data_format):
    geometry, extra = drawn
    options = {"output_padding": extra, "data_format": data_format, **geometry.options}
    layer = getattr(nn, f"ConvTranspose{geometry.rank}D")(2, 3, geometry.kernel, **options)
    assert_output_shape_is_real(layer, geometry.size, 2)


@few
@given(sizes(2, 1, 6), sizes(2, 1, 4), FORMATS, st.booleans(), st.sampled_from([2, 0]))
def test_output_shape_of_the_other_image_layers(size, target, data_format, flag, count):
    for layer in [
        nn.AdaptiveMaxPool2D(target, data_format=data_format),
        nn.AdaptiveAvgPool2D((None, target[1]), data_format=data_format),
        nn.GlobalMaxPool2D(keepdims=flag, data_format=data_format),
        nn.GlobalAvgPool2D(keepdims=flag, data_format=data_format),
        nn.UpSampling2D(target, data_format=data_format),
        nn.UpSampling2D(target, "bilinear", flag, data_format=data_format),
        nn.BatchNorm2D(3, data_format=data_format),
    ]:
        assert_output_shape_is_real(layer, size, 3, count)
