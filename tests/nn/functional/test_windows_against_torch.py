"""The window operators give PyTorch's values and gradients, in any format and memory order."""

import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from minidl.nn import functional as F
from tests.nn.functional.geometry import (
    CHANNELS,
    assert_all_close,
    batches,
    conv_arrays,
    geometries,
    incoming_gradient,
    sizes,
    transposed_geometries,
)

pytestmark = pytest.mark.peers
torch = pytest.importorskip("torch")
T = torch.nn.functional
GROUPS = st.integers(1, 3)
SIZE_PAIRS = st.integers(1, 3).flatmap(lambda rank: st.tuples(*[sizes(rank, 1, 9)] * 2))


def run_torch(function, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = function(*tensors)
    result = y.detach().numpy()
    y.backward(torch.tensor(incoming_gradient(result)))
    return [result, *[tensor.grad.numpy() for tensor in tensors]]


def padded(x, pairs, value=0):
    return T.pad(x, [side for pair in reversed(pairs) for side in pair], value=value)


@given(geometries(), batches, GROUPS, CHANNELS)
def test_conv(geometry, batch, groups, filters):
    def theirs(x, weight, bias):
        conv, x = getattr(T, f"conv{geometry.rank}d"), padded(x, geometry.pairs)
        return conv(x, weight, bias, geometry.stride, 0, geometry.dilation, groups)

    arrays = conv_arrays(geometry, batch, groups, filters)
    ours = batch.run(F.conv, *arrays, groups=groups, **geometry.options)
    assert_all_close(ours, run_torch(theirs, *arrays))


@given(transposed_geometries(), batches, GROUPS, CHANNELS)
def test_conv_transpose(drawn, batch, groups, filters):
    geometry, extra = drawn
    crops = geometry.padding
    if crops == "same":
        totals = [span - step for span, step in zip(geometry.spans, geometry.stride, strict=True)]
        crops = [(max(total, 0) // 2, total - max(total, 0) // 2) for total in totals]

    def theirs(x, weight, bias):
        conv = getattr(T, f"conv_transpose{geometry.rank}d")
        y = conv(x, weight, None, geometry.stride, 0, 0, groups, geometry.dilation)
        y = padded(padded(y, [(0, more) for more in extra]), [(-a, -b) for a, b in crops])
        return y + bias.reshape(-1, *[1] * geometry.rank)

    arrays = conv_arrays(geometry, batch, groups, filters, transposed=True)
    options = {"output_padding": extra, "groups": groups, **geometry.options}
    assert_all_close(batch.run(F.conv_transpose, *arrays, **options), run_torch(theirs, *arrays))


@given(geometries(), batches)
def test_im2col_and_col2im(geometry, batch):
    assume(geometry.rank == 2 and batch.count)
    x, window = (
        batch.values(geometry.size),
        (geometry.kernel, geometry.dilation, 0, geometry.stride),
    )
    theirs, image = run_torch(lambda x: T.unfold(padded(x, geometry.pairs, 7), *window), x)

    def in_our_format(cols):
        if batch.data_format == "NCHW":
            return cols
        cols = cols.reshape(batch.count, batch.channels, math.prod(geometry.kernel), -1)
        return cols.transpose(0, 3, 2, 1).reshape(batch.count, cols.shape[-1], -1)

    options = {"kernel_size": geometry.kernel, "data_format": batch.data_format, **geometry.options}
    cols = F.im2col(batch.tensor(x), pad_value=7, **options)
    folded = F.col2im(in_our_format(incoming_gradient(theirs)), geometry.size, **options)
    assert_all_close([cols.numpy(), batch.array(folded)], [in_our_format(theirs), image])


@given(geometries(pooling=True, even=True), batches, st.booleans())
def test_max_pool_with_ties(geometry, batch, ceil_mode):
    x = batch.values(geometry.size).round()
    options = geometry.options | {"kernel_size": geometry.kernel, "ceil_mode": ceil_mode}
    options["padding"] = [before for before, _ in geometry.padding]
    pool = getattr(T, f"max_pool{geometry.rank}d")
    theirs = run_torch(lambda x: pool(x, **options), x)
    assert_all_close(batch.run(F.max_pool, x, **options), theirs)

    options["return_indices"] = True
    _, indices = F.max_pool(batch.tensor(x), **options, data_format=batch.data_format)
    np.testing.assert_array_equal(batch.array(indices), pool(torch.tensor(x), **options)[1])


@given(geometries(pooling=True), batches)
def test_max_pool_with_any_padding(geometry, batch):
    def theirs(x):
        pool, x = getattr(T, f"max_pool{geometry.rank}d"), padded(x, geometry.pairs, -math.inf)
        return pool(x, geometry.kernel, geometry.stride, 0, geometry.dilation)

    x = batch.values(geometry.size)
    ours = batch.run(F.max_pool, x, kernel_size=geometry.kernel, **geometry.options)
    assert_all_close(ours, run_torch(theirs, x))


@given(
    geometries(pooling=True, even=True, dilated=False),
    batches,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, None, 5]),
)
def test_avg_pool(geometry, batch, ceil_mode, exclusive, divisor):
    # PyTorch has no divisor on one axis, and on three it wants the kernel inside the image.
    assume(geometry.rank > 1 or divisor is None)
    assume(geometry.rank < 3 or np.less_equal(geometry.kernel, geometry.size).all())
    options = {"kernel_size": geometry.kernel, "stride": geometry.stride, "ceil_mode": ceil_mode}
    options["padding"] = [before for before, _ in geometry.padding]
    options |= {"divisor_override": divisor} if divisor else {}
    x, pool = batch.values(geometry.size), getattr(T, f"avg_pool{geometry.rank}d")
    theirs = run_torch(lambda x: pool(x, count_include_pad=not exclusive, **options), x)
    assert_all_close(batch.run(F.avg_pool, x, exclusive=exclusive, **options), theirs)


@pytest.mark.parametrize("kind", ["max", "avg"])
@given(SIZE_PAIRS, batches)
def test_adaptive_and_global_pools(kind, size_pair, batch):
    old, new = size_pair
    x, pool = batch.values(old).round(), getattr(T, f"adaptive_{kind}_pool{len(old)}d")
    ours = batch.run(getattr(F, f"adaptive_{kind}_pool"), x, output_size=new)
    assert_all_close(ours, run_torch(lambda x: pool(x, new), x))
    ours = batch.run(getattr(F, f"global_{kind}_pool"), x, keepdims=True)
    assert_all_close(ours, run_torch(lambda x: pool(x, 1), x))


@given(SIZE_PAIRS, batches, st.sampled_from(["nearest", "linear", "corners"]))
def test_interpolate_to_a_size(size_pair, batch, kind):
    old, new = size_pair
    options = {"size": new, "mode": "nearest"}
    if kind != "nearest":
        mode = ["linear", "bilinear", "trilinear"][len(old) - 1]
        options |= {"mode": mode, "align_corners": kind == "corners"}
    x = batch.values(old)
    theirs = run_torch(lambda x: T.interpolate(x, **options), x)
    assert_all_close(batch.run(F.interpolate, x, **options), theirs)


@given(batches, st.data(), st.booleans())
def test_interpolate_by_a_factor(batch, data, is_linear):
    rank = data.draw(st.integers(1, 3))
    factors = data.draw(st.tuples(*[st.sampled_from([2, 1, 3, 0.5, 0.75, 1.5, 2.5])] * rank))
    mode = ["linear", "bilinear", "trilinear"][rank - 1] if is_linear else "nearest"
    x = batch.values(data.draw(sizes(rank, 2, 7)))
    theirs = run_torch(lambda x: T.interpolate(x, scale_factor=factors, mode=mode), x)
    assert_all_close(batch.run(F.interpolate, x, scale_factor=factors, mode=mode), theirs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_factors_that_floats_cannot_hold(mode):
    for length in (2, 7, 28, 50, 100):
        x = np.arange(float(length)).reshape(1, 1, -1)
        for factor in [7 / 3, *(twentieths / 20 for twentieths in range(11, 90))]:
            theirs = T.interpolate(torch.tensor(x), scale_factor=factor, mode=mode)
            ours = F.interpolate(x, scale_factor=factor, mode=mode)
            assert_all_close([ours.numpy()], [theirs.numpy()])
