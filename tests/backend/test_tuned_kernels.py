"""The tuned kernels at sizes that need several blocks, threads and tiles, against the textbook."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl.backend.numpy import blocks, convolution
from minidl.core import window as windows
from minidl.core.backends import load_backend
from minidl.core.ops import activations

PLAIN = minidl.Backend()
TUNED = [name for name in ("numpy", "numba") if name in minidl.available_backends()]
each_backend = pytest.mark.parametrize("name", TUNED)


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch, small_chunks):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1 << 15)
    monkeypatch.setattr(blocks, "THREAD_BYTES", 1 << 13)
    minidl.set_num_threads(3)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_close(actual, expected):
    """`expected` is in float64. Rounding errors scale with the largest sum."""
    assert actual.dtype == np.float32
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    assert_allclose(actual, expected, rtol=0, atol=1e-5 * scale)


def assert_kernel_agrees(name, kernel, *arguments):
    wide = [a.astype("f8") if getattr(a, "dtype", None) == "f4" else a for a in arguments]
    with np.errstate(invalid="ignore"):
        actual = getattr(load_backend(name), kernel)(*arguments)
        expected = getattr(PLAIN, kernel)(*wide)
    pairs = zip(actual, expected, strict=True) if type(actual) is tuple else [(actual, expected)]
    for ours, theirs in pairs:
        assert_close(ours, theirs)


def assert_convolution_agrees(name, x, weight, grad, window, groups=1):
    assert_kernel_agrees(
        name, "conv", x, weight, np.arange(len(weight), dtype="f4"), window, groups
    )
    assert_kernel_agrees(name, "conv_input_grad", grad, weight, window, groups)
    assert_kernel_agrees(name, "conv_weight_grad", x, grad, window, groups)


def random_convolution(seed):
    """The input, the weight, the output's gradient, the window and the groups."""
    rng = np.random.default_rng(seed)
    rank, groups = rng.choice([1, 2, 2, 2, 3]), int(rng.choice([1, 1, 1, 1, 2, 19]))
    channels, filters = (
        rng.choice([1, 2] if groups == 19 else [1, 3, 6, 16, 21, 32, 70], 2) * groups
    )
    kernel = rng.integers(1, [None, 8, 6, 4][rank], rank)
    dilation = rng.choice([1, 1, 1, 2], rank)
    size = (kernel - 1) * dilation + rng.integers(1, [None, 500, 24, 6][rank], rank)
    padding = [0, "same", rng.integers(0, 4, (rank, 2))][rng.integers(3)]
    stride = rng.integers(1, 4, rank) if rng.random() < 0.3 else 1
    window = windows.sliding("conv", tuple(size), kernel, stride, padding, dilation)
    batch = rng.integers(1, 8)
    grad = normal(rng, batch, filters, *window.output_size)
    grad *= rng.random(grad.shape) < rng.choice([0.1, 1])
    x, weight = (
        normal(rng, batch, channels, *size),
        normal(rng, filters, channels // groups, *kernel),
    )
    return x, weight, grad, window, groups


@each_backend
@settings(max_examples=120)
@given(st.integers(0, 2**32))
def test_convolution(name, seed):
    assert_convolution_agrees(name, *random_convolution(seed))


@pytest.mark.parametrize("is_narrow", [False, True])
@given(st.integers(0, 2**32))
def test_rows_are_multiplied_one_by_one_or_joined_on_any_shape(is_narrow, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_is_narrow", lambda *_: is_narrow)
        assert_convolution_agrees("numpy", *random_convolution(seed))


@each_backend
@pytest.mark.parametrize("spoilt", [0, 1, 2], ids=["x", "weight", "grad"])
@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_one_nan_goes_where_it_goes_in_the_textbook_on_any_shape(name, spoilt, seed):
    arguments = random_convolution(seed)
    arguments[spoilt].flat[seed % arguments[spoilt].size] = np.nan
    x, weight, grad, window, groups = arguments
    assume(not (window.is_padded and 1 < groups == x.shape[1] == len(weight)))  # see backends.md
    assert_convolution_agrees(name, x, weight, grad, window, groups)


@pytest.mark.parametrize("item_bytes", [1, 700, 1 << 20])
def test_blocks_cover_each_item_once(item_bytes):
    for count in [1, 2, 3, 5, 16, 17, 100]:

        def mark(part, count=count):
            assert part.start < part.stop
            return np.bincount(np.arange(count)[part], minlength=count)

        assert_array_equal(blocks.in_blocks(mark, count, item_bytes), np.ones(count))


@each_backend
@pytest.mark.parametrize(("size", "stride"), [((40,), 1), ((9, 12), 2), ((4, 5, 1), 1)])
def test_depthwise_convolution(name, rng, size, stride):
    window = windows.sliding("conv", size, 3, stride, padding=1)
    x, weight = normal(rng, 9, 19, *size), normal(rng, 19, 1, *window.kernel_size)
    assert_convolution_agrees(name, x, weight, normal(rng, 9, 19, *window.output_size), window, 19)


@each_backend
@pytest.mark.parametrize("density", [0.2, 1])
def test_convolution_of_many_small_images(name, rng, density):
    window = windows.sliding("conv", (12, 12), 5)
    grad = normal(rng, 70, 32, 8, 8) * (rng.random((70, 32, 8, 8)) < density)
    x, weight = normal(rng, 70, 24, 12, 12), normal(rng, 32, 24, 5, 5)
    assert_convolution_agrees(name, x, weight, grad, window)


@each_backend
@pytest.mark.parametrize(("batch", "stride", "padding"), [(1, 1, 0), (5, 1, 1), (21, 2, 1)])
def test_convolution_whose_weight_outweighs_its_images(name, rng, batch, stride, padding):
    window = windows.sliding("conv", (5, 4), 3, stride, padding)
    x, grad = normal(rng, batch, 130, 5, 4), normal(rng, batch, 117, *window.output_size)
    assert_convolution_agrees(name, x, normal(rng, 117, 130, 3, 3), grad, window)


@each_backend
@pytest.mark.parametrize("filters", [5, 16, 21])
def test_threads_share_the_convolution_of_one_image(name, rng, filters):
    window = windows.sliding("conv", (31, 29), 3, padding=1)
    x, weight = normal(rng, 1, 6, 31, 29), normal(rng, filters, 6, 3, 3)
    assert_convolution_agrees(name, x, weight, normal(rng, 1, filters, 31, 29), window)


@each_backend
@pytest.mark.parametrize("spoilt", ["x", "weight", "grad"])
def test_nan_spreads_as_far_as_in_the_textbook_even_where_the_gradient_is_zero(name, rng, spoilt):
    arrays = {"x": normal(rng, 4, 32, 9, 9), "weight": normal(rng, 20, 32, 3, 3)}
    arrays["grad"] = normal(rng, 4, 20, 7, 7) * (rng.random((4, 20, 7, 7)) < 0.1)
    arrays[spoilt][2, 5, 1, 2] = np.nan
    assert_convolution_agrees(name, *arrays.values(), windows.sliding("conv", (9, 9), 3))


@each_backend
def test_nan_reaches_the_gradient_of_one_filter_on_one_window(name, rng):
    x, window = normal(rng, 1, 2, 3, 3), windows.sliding("conv", (3, 3), 3)
    x[0, 1, 2, 0] = np.nan
    assert_kernel_agrees(name, "conv_weight_grad", x, np.zeros((1, 1, 1, 1), "f4"), window, 1)


@each_backend
@given(st.integers(0, 2**32))
def test_pooling(name, seed):
    rng = np.random.default_rng(seed)
    kernel = rng.integers(1, 5, 2)
    size, stride = kernel + rng.integers(0, 20, 2), [kernel, rng.integers(1, 5, 2)][rng.integers(2)]
    padding = kernel // 2 * rng.integers(2)
    window = windows.pooling("pool", tuple(size), kernel, stride, padding, 1, rng.random() < 0.3)
    x = normal(rng, rng.integers(1, 9), rng.choice([1, 6, 8, 19, 32]), *size).round()  # many ties
    x[rng.random(x.shape) < rng.choice([0, 0, 0.05])] = rng.choice([np.nan, -np.inf])
    grad = normal(rng, *x.shape[:2], *window.output_size)

    backend = load_backend(name)
    (y, winners), (expected, first) = backend.max_pool(x, window), PLAIN.max_pool(x, window)
    assert_array_equal(y, expected)
    assert_array_equal(winners, first)
    assert_close(
        backend.max_pool_grad(grad, winners, window), PLAIN.max_pool_grad(grad, first, window)
    )
    assert_kernel_agrees(name, "sum_pool", x, window)
    assert_kernel_agrees(name, "spread", grad, window)


@each_backend
@pytest.mark.parametrize("shape", [(9000, 3), (33, 19, 15, 13), (2, 32, 70, 70), (50, 1, 200)])
def test_batch_norm_sums_and_relu(name, rng, shape):
    x, grad = (np.moveaxis(normal(rng, shape[0], *shape[2:], shape[1]), -1, 1) for _ in "xg")
    mean, scale, bias = normal(rng, 3, shape[1])
    assert_kernel_agrees(name, "channel_moments", x + 3)
    assert_kernel_agrees(name, "batch_norm", x, mean, scale, bias)
    assert_kernel_agrees(name, "batch_norm_grad", grad, x, mean, scale, bias)
    assert_kernel_agrees(name, "sum", x, (0, *range(2, x.ndim)))
    assert_kernel_agrees(name, "reshape", x, (len(x), -1))
    x[0, 0], grad[-1] = np.nan, np.nan
    assert_kernel_agrees(name, "relu", x)
    assert_kernel_agrees(name, "relu_grad", grad.copy(), PLAIN.relu(x))


@each_backend
@pytest.mark.parametrize(
    "sizes",
    [(64, 3000, 40), (900, 70, 90), (90, 70, 900), (1, 5000, 500), (9, 5000, 3), (700, 40, 24)],
)
def test_matrix_products_split_along_each_axis(name, rng, sizes):
    a, b = normal(rng, *sizes[:2]), normal(rng, *sizes[1:])
    for left, right in [(a, b), (a, np.asfortranarray(b)), (np.asfortranarray(a), b)]:
        assert_kernel_agrees(name, "matmul", left, right)


@each_backend
def test_optimiser_steps(name, rng):
    start = np.abs(normal(rng, 4, 30_001))
    results = []
    for backend, dtype in [(load_backend(name), "f4"), (PLAIN, "f8")]:
        state = start.astype(dtype)
        backend.optimizer_steps("adam_step", [list(state)], (0.9, 0.99), 0.01, 1e-8, 0.999)
        backend.optimizer_steps("sgd_step", [list(state[:3])], 0.1, 0.9, 0.8)
        results.append(state)
    assert_close(*results)


SETTINGS = {"LeakyReLU": [0.2], "ELU": [1.5], "Softplus": [2.0, 3.0], "Huber": [0.7]}


@each_backend
@pytest.mark.parametrize("kind", activations.Activation.__subclasses__())
@pytest.mark.parametrize(("dtype", "error"), [("f4", 2e-6), ("f8", 1e-14)])
def test_activations(name, rng, kind, dtype, error):
    formula, backend = kind(*SETTINGS.get(kind.__name__, [])), load_backend(name)
    x, grad = (3 * normal(rng, 2, 7, 31, 33)).astype(dtype).swapaxes(1, 3)
    x[0, 0] = np.nan, 0, 3, -3, 6, 200, -200
    for kernel, arrays in [("activation", [x]), ("activation_grad", [grad, x])]:
        ours = getattr(backend, kernel)(*arrays, formula)
        expected = getattr(PLAIN, kernel)(*[a.astype("f8") for a in arrays], formula)
        assert ours.dtype == dtype
        assert_allclose(ours, expected, rtol=error, atol=10 * error)


@each_backend
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (2, 1, 3, 0)])
@pytest.mark.parametrize("shape", [(11, 6, 9, 13), (3, 6, 50, 50), (200, 6, 1, 2)])
def test_group_norm(name, rng, shape, order):
    x, grad = (
        normal(rng, *shape).transpose(order).copy().transpose(np.argsort(order)) for _ in "xg"
    )
    weight, bias = normal(rng, 2, 6)
    assert_kernel_agrees(name, "group_norm", x + 5, weight, bias, 2, 1e-5)
    assert_kernel_agrees(name, "group_norm_grad", grad, x + 5, weight, 2, 1e-5)


def scores(rng, samples, classes):
    """The first rows are far from zero, rule a class out, or have no softmax at all."""
    x = 4 * normal(rng, samples, classes)
    x[0] += 1e4
    x[1] -= 1e4
    x[2:5, -1], x[5] = (-np.inf, np.inf, np.nan), -np.inf
    return x


@each_backend
@pytest.mark.parametrize("length", [1, 3, 8, 16, 49, 2048, 2049])
def test_softmax(name, rng, length):
    x = scores(rng, 6 + 9000 // length, length)
    for array, axis in [(x, 1), (x[None], -1), (x.T, 0), (np.asfortranarray(x), 1)]:
        assert_kernel_agrees(name, "softmax", array, axis)


@each_backend
@pytest.mark.parametrize("shape", [(9, 1), (13, 10), (64, 64), (64, 65), (5003, 4)])
@pytest.mark.parametrize("has_labels", [True, False])
def test_cross_entropy(name, rng, shape, has_labels):
    logits, labels = scores(rng, *shape), np.arange(shape[0]) % 2
    targets = PLAIN.one_hot(labels, shape[1], "f4") if has_labels else abs(normal(rng, *shape))
    targets[6], logits[6, 0] = 0, np.nan  # an ignored sample
    for rows in (slice(None), slice(7, None)):  # the others are finite
        arrays = logits[rows], targets[rows]
        assert_kernel_agrees(name, "cross_entropy", *arrays)
        assert_kernel_agrees(name, "cross_entropy_grad", normal(rng, len(arrays[0])), *arrays)
