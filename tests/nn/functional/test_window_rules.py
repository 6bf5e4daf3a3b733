"""The rules of the window operators, each on an input small enough to check by eye."""

import inspect

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.nn import functional as F

pytestmark = pytest.mark.usefixtures("backend")
NAN, INF = np.nan, np.inf


def image(cells, dtype="float32"):
    """One channel of one image."""
    array = np.array(cells, dtype)[None, None]
    return minidl.tensor(array, requires_grad=array.dtype.kind == "f")


def assert_cells(tensor, wanted, dtype="float32"):
    np.testing.assert_array_equal(tensor.numpy(), np.array(wanted, dtype)[None, None], strict=True)


def gradient(function, x):
    function(x).sum().backward()
    return x.grad


def test_ceil_mode_adds_no_empty_window():
    assert_cells(F.max_pool(image([1, 2, 3, 4]), 1, 2, ceil_mode=True), [1, 3])
    assert_cells(F.max_pool(image([1, 2, 3]), 2, 2, 1, ceil_mode=True), [1, 3])


def test_a_window_may_overhang_an_input_smaller_than_the_kernel():
    assert_cells(F.max_pool(image([1, 2]), 3, ceil_mode=True), [2])
    assert_cells(F.avg_pool(image([1, 2]), 3, ceil_mode=True, exclusive=False), [1.5])


def test_what_an_average_divides_by():
    x, options = image([1, 2, 3, 4]), {"stride": 2, "padding": 1, "ceil_mode": True}
    assert_cells(F.avg_pool(x, 3, **options), [1.5, 3, 4])
    assert_cells(F.avg_pool(x, 3, **options, exclusive=False), [1, 3, 2])
    assert_cells(F.avg_pool(x, 3, **options, divisor_override=4), [0.75, 2.25, 1])
    assert_cells(F.avg_pool(image([2, 4, 6, 12]), 3, 2, "same"), [4, 9])


def test_padding_never_wins_a_maximum():
    assert_cells(F.max_pool(image([-3, -5]), 2, 1, 1), [-3, -3, -5])
    for lowest, dtype in [(-INF, "float32"), (-128, "int8"), (0, "uint8")]:
        y, indices = F.max_pool(image([[lowest] * 2] * 2, dtype), 2, 2, 1, return_indices=True)
        assert_cells(y, [[lowest] * 2] * 2, dtype)
        assert_cells(indices, [[0, 1], [2, 3]], "int64")
    assert_cells(gradient(lambda x: F.max_pool(x, 2, 1, 1), image([-INF, -INF])), [2, 1])


def test_pools_take_more_padding_than_half_the_kernel():
    assert_cells(F.avg_pool(image([2, 4]), 3, 1, 2), [2, 3, 3, 4])


def test_nan_propagates():
    assert_cells(F.max_pool(image([1, NAN, NAN, NAN]), 2), [NAN, NAN])
    assert_cells(F.max_pool(image([[NAN, 1, 1, 2], [INF, 2, 3, 4]]), 2), [[NAN, 4]])
    assert_cells(F.relu(image([NAN, -1, -INF, INF])), [NAN, 0, 0, INF])


def test_nan_stays_in_its_own_windows():
    assert_cells(F.adaptive_avg_pool(image([1, NAN, 3, 4, 5]), 3), [NAN, NAN, 4.5])
    assert_cells(F.interpolate(image([1, INF, NAN]), scale_factor=2), [1, 1, INF, INF, NAN, NAN])
    assert_cells(F.conv(image([NAN, 1, 2, 3]), image([1, 1])), [NAN, 3, 5])


@pytest.mark.parametrize(
    "pool", [lambda x: F.max_pool(x, 2), lambda x: F.adaptive_max_pool(x, 1), F.global_max_pool]
)
def test_the_first_maximum_takes_the_whole_gradient(pool):
    assert_cells(gradient(pool, image([[0, 0], [0, 0]])), [[1, 0], [0, 0]])
    assert_cells(gradient(pool, image([[0, 1], [1, 0]])), [[0, 1], [0, 0]])
    assert_cells(gradient(pool, image([[INF, NAN], [0, 0]])), [[0, 1], [0, 0]])
    if pool is F.global_max_pool and minidl.get_backend().device == "cuda":
        return  # any of several NaNs may win there, as tests/backend/cupy checks
    assert_cells(gradient(pool, image([[INF, NAN], [NAN, 0]])), [[0, 1], [0, 0]])


def test_an_infinite_gradient_reaches_only_the_winner():
    x = image([[1, 2], [4, 3]])
    F.max_pool(x, 2).backward(np.full((1, 1, 1, 1), INF))
    assert_cells(x.grad, [[0, 0], [INF, 0]])


def test_a_window_of_more_than_256_cells_finds_its_maximum():
    x = image(np.arange(17 * 18).reshape(17, 18))
    y, indices = F.max_pool(x, (17, 18), return_indices=True)
    y.backward()
    assert indices.item() == x.grad.argmax().item() == 17 * 18 - 1


def test_adaptive_windows_round_outwards():
    assert_cells(F.adaptive_avg_pool(image([1, 2, 3, 4, 5]), 3), [1.5, 3, 4.5])
    assert_cells(F.adaptive_max_pool(image([1, 2, 3, 4, 5]), 3), [2, 4, 5])


def test_same_padding():
    x, weight = minidl.ones(1, 1, 7, 9), minidl.ones(1, 1, 3, 2)
    assert F.conv(x, weight, padding="same", dilation=(1, 3)).shape == (1, 1, 7, 9)
    assert F.conv(x, weight, stride=(2, 4), padding="SAME").shape == (1, 1, 4, 3)
    assert F.conv_transpose(x, weight, stride=(2, 4), padding="Same").shape == (1, 1, 14, 36)
    assert_cells(F.conv(image([1, 2, 3]), image([1, 1]), padding="same"), [3, 5, 3])


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        (1, [(1, 1), (1, 1)]),
        (np.int8(1), [(1, 1), (1, 1)]),
        ((1, 2), [(1, 1), (2, 2)]),
        ([(1, 0), (2, 3)], [(1, 0), (2, 3)]),
        (np.array([(1, 0), (2, 3)]), [(1, 0), (2, 3)]),
        ([1, 0, 2, 3], [(1, 0), (2, 3)]),
        ("VALID", [(0, 0), (0, 0)]),
    ],
)
def test_forms_of_padding(padding, pairs):
    cols = F.im2col(image([[1, 2], [3, 4]]), 1, padding=padding, pad_value=9)
    assert_cells(cols, np.pad([[1, 2], [3, 4]], pairs, constant_values=9).ravel())


@pytest.mark.parametrize("size", [(5,), (4, 5), (3, 4, 5)])
def test_the_order_of_columns(rng, size):
    x, rank = rng.standard_normal((2, 3, *size)), len(size)
    spatial, cells = range(2, 2 + rank), range(2 + rank, 2 + 2 * rank)
    view = np.lib.stride_tricks.sliding_window_view(x, (2,) * rank, tuple(spatial))
    first = view.transpose(0, 1, *cells, *spatial).reshape(2, 3 * 2**rank, -1)
    last = view.transpose(0, *spatial, *cells, 1).reshape(2, -1, 3 * 2**rank)
    np.testing.assert_array_equal(F.im2col(x, 2, data_format="channels_first").numpy(), first)
    moved = np.moveaxis(x, 1, -1)
    np.testing.assert_array_equal(F.im2col(moved, 2, data_format="channels_last").numpy(), last)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint8", "int64"])
def test_dtypes_are_kept(dtype):
    x, cols = image([[1, 3], [5, 7]], dtype), F.im2col(image(np.ones((3, 3)), dtype), 2)
    assert_cells(F.col2im(cols, (3, 3), 2), [[1, 2, 1], [2, 4, 2], [1, 2, 1]], dtype)
    assert_cells(F.max_pool(x, 2), [[7]], dtype)
    assert_cells(F.avg_pool(x, 2), [[4]], dtype)
    assert_cells(F.adaptive_max_pool(x, (1, 2)), [[5, 7]], dtype)
    assert_cells(F.adaptive_avg_pool(x, (1, 2)), [[3, 5]], dtype)
    assert_cells(F.global_max_pool(x), 7, dtype)
    assert_cells(F.global_avg_pool(x), 4, dtype)
    assert_cells(nn.UpSampling2D((1, 2))(x), [[1, 1, 3, 3], [5, 5, 7, 7]], dtype)
    assert_cells(F.interpolate(x, (1, 3)), [[1, 1, 3]], dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_plain_array_as_input_keeps_its_dtype(dtype):
    x = np.ones((1, 1, 2), dtype)
    for y in F.conv(x, [[[1, 2]]]), F.linear(x, np.ones((1, 2))), F.mse_loss(x, x), F.relu(x):
        assert y.dtype == dtype


def test_im2col_takes_a_mask():
    assert_cells(F.im2col(image([0, 0], bool), 1, 1, [(1, 0)], pad_value=True), [1, 0, 0], bool)


def test_float16_averages_do_not_overflow():
    x = image(np.full((4, 4), 60000), "float16")
    for y in F.avg_pool(x, 4), F.adaptive_avg_pool(x, 1), F.global_avg_pool(x, keepdims=True):
        assert_cells(y, [[60000]], "float16")
    assert_cells(gradient(lambda x: F.avg_pool(x, 4), x), np.full((4, 4), 1 / 16), "float16")


def test_float16_interpolation_rounds_once(rng):
    x = minidl.tensor(rng.uniform(-60000, 60000, (1, 2, 5, 7)), "float16")
    wanted = F.interpolate(x.astype("float32"), (9, 11), mode="linear").astype("float16")
    got = F.interpolate(x, (9, 11), mode="linear")
    np.testing.assert_array_equal(got.numpy(), wanted.numpy(), strict=True)


def test_integer_averages_round_half_to_even():
    x = image([0, 1, 1, 2, 2, 3, -1, 0, -2, -1, -3, -2], "int8")
    assert_cells(F.avg_pool(x, 2), [0, 2, 2, 0, -2, -2], "int8")
    assert_cells(F.adaptive_avg_pool(x, 6), [0, 2, 2, 0, -2, -2], "int8")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64"])
def test_integer_averages_do_not_overflow(dtype):
    for limit in np.iinfo(dtype).min, np.iinfo(dtype).max:
        x = image([limit] * 3, dtype)
        assert_cells(F.avg_pool(x, 3), [limit], dtype)
        assert_cells(F.global_avg_pool(x), limit, dtype)
        assert_cells(F.avg_pool(x, 3, divisor_override=2), [limit], dtype)  # it saturates


def test_output_padding_is_computed_and_not_filled():
    y = F.conv_transpose(image([1, 2]), image([1, 10, 100]), None, 2, 1, 1)
    assert_cells(y, [10, 102, 20, 200])


def test_upsampling_enlarges_the_spatial_axes():
    x = minidl.randn(1, 2, 3, 5)
    first = nn.UpSampling2D(2, "bilinear")(x)
    last = nn.UpSampling2D(2, "bilinear", data_format="NHWC")(x.transpose(0, 2, 3, 1))
    assert first.shape == (1, 2, 6, 10)
    np.testing.assert_allclose(first.numpy(), last.transpose(0, 3, 1, 2).numpy(), atol=1e-6)


def test_nearest_takes_exact_cells():
    for old, new in [(2, 82), (14, 46), (26, 22), (49, 7)]:
        assert_cells(F.interpolate(image(range(old)), new), [i * old // new for i in range(new)])
    y = F.interpolate(image(range(50)), scale_factor=1.1)
    assert_cells(y, [i * 10 // 11 for i in range(55)])
    assert F.interpolate(image(range(50)), scale_factor=np.uint8(6)).shape == (1, 1, 300)


def test_resizing_shrinks_before_it_enlarges():
    y = F.interpolate(minidl.ones(1, 1, 1, 200_000), (200_000, 1))  # or it would need 160 GB
    assert_cells(y, np.ones((200_000, 1)))


def test_a_stride_or_dilation_far_beyond_the_image():
    far, x = 2**31 - 1, image([[1, 2], [3, 4]])
    assert_cells(gradient(lambda x: F.max_pool(x, 2, far), x), [[0, 0], [0, 1]])
    assert_cells(F.avg_pool(x, 2, far), [[2.5]])
    assert_cells(F.conv(x, image([[2]]), stride=far), [[2]])
    assert_cells(F.conv(x, image([[2]]), dilation=far), [[2, 4], [6, 8]])


def test_a_broadcast_input():
    x = minidl.tensor([1.0, 2.0, 3.0]).broadcast_to(1, 1, 2, 3)
    assert_cells(F.conv(x, minidl.ones(1).broadcast_to(1, 1, 2, 2)), [[6, 10]])
    assert_cells(F.max_pool(x, 2, 1), [[2, 3]])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.im2col(x, 1),
        lambda x: F.col2im(x.reshape(1, 1, 4), (2, 2), 1),
        lambda x: F.max_pool(x, 1),
        lambda x: F.avg_pool(x, 1),
        lambda x: F.interpolate(x, scale_factor=1),
    ],
)
def test_a_window_of_one_cell_still_gives_new_memory(function):
    x = minidl.ones(1, 1, 2, 2)
    function(x)[...] = 7
    assert_cells(x, [[1, 1], [1, 1]])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("conv", {"weight": np.ones((2, 1, 2, 2)), "bias": [1, 2], "groups": 2}),
        ("max_pool", {"kernel_size": 2, "ceil_mode": True}),
        ("avg_pool", {"kernel_size": 2, "ceil_mode": True, "exclusive": False}),
        ("avg_pool", {"kernel_size": 2, "divisor_override": 3}),
    ],
)
def test_the_2d_names_are_the_same_calls(name, options):
    general, special = getattr(F, name), getattr(F, name + "2d")
    assert inspect.signature(special) == inspect.signature(general)
    x = minidl.randn(1, 6, 5, 2)
    options = options | {"stride": 2, "padding": 1, "dilation": (1, 2), "data_format": "NHWC"}
    assert special(x, **options).tolist() == general(x, **options).tolist()
    with pytest.raises(ValueError, match=rf"{name}2d.*\(N, H, W, C\).*\(6, 5, 2\)"):
        special(x[0], **options)
