"""The CUDA kernels, driven by the backend's own launch code, against the reference."""

import re
import tempfile

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn
from minidl.backend import cupy as kernels
from minidl.backend.cupy import channels, launch
from minidl.core import window as windows
from minidl.nn import functional as F
from tests.op_table import CASES, assert_matches_reference

if "cupy" not in minidl.available_backends():
    pytest.skip("needs a GPU, or .ci/cupy", allow_module_level=True)
pytestmark = pytest.mark.usefixtures("both_orders")

INTEGERS = ["uint8", "int8", "int16", "uint32", "int32", "int64", "uint64"]


def on_both(function, *arrays):
    """`function`'s result on the active backend and on the reference, as host arrays."""
    got = function(*map(minidl.tensor, arrays)).numpy()
    with minidl.use_backend("reference"), np.errstate(all="ignore"):
        wanted = function(*map(minidl.tensor, arrays)).numpy()
    assert got.dtype == wanted.dtype
    return got, wanted


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_op_table(case, gpu):
    for dtype in ("float32", "float64"):
        assert_matches_reference(case, gpu, dtype)


def test_the_op_table_and_a_plan_launch_every_kernel(gpu, host):
    for case in CASES:
        assert_matches_reference(case, gpu)
    minidl.compile(nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.BatchNorm1D(2)))(minidl.randn(3, 2))
    sources = "".join(launch.source(file, "float32") for file in launch.FILES)
    names = re.findall(r"^KERNEL (\w+)", sources, re.MULTILINE)
    assert names and [name for name in names if not host.launches[name]] == []


def test_small_grids_blocks_of_one_image_and_long_rows(gpu, monkeypatch):
    monkeypatch.setattr(launch, "THREADS", 3)
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    monkeypatch.setattr(kernels, "COLUMN_BYTES", 1)
    monkeypatch.setattr(channels, "ELEMENTS_PER_PART", 2)
    monkeypatch.setattr(channels, "MAX_PARTS", 5)
    monkeypatch.setattr(launch, "NARROW", 1)  # and indices of 64 bits
    monkeypatch.setattr(kernels, "MAX_CLASSES", 4)
    for case in CASES:
        assert_matches_reference(case, gpu)


def test_columns_stay_under_the_memory_cap(gpu, monkeypatch):
    x, weight = minidl.randn(10, 4, 8, 8, requires_grad=True), minidl.randn(1, 4, 3, 3)
    weight.requires_grad = True
    cap = 3 * (4 * 9 * 6 * 6 * 4)  # three images' columns
    monkeypatch.setattr(kernels, "COLUMN_BYTES", cap)
    sizes, matmul = [], gpu.matmul

    def watched(a, b):
        product = matmul(a, b)
        sizes.extend([a.nbytes, b.nbytes, product.nbytes])
        return product

    monkeypatch.setattr(gpu, "matmul", watched)
    F.conv(x, weight).sum().backward()
    assert max(sizes) == cap


WINDOW_FUNCTIONS = [
    lambda x: F.max_pool(x, 3, 2, 1),
    lambda x: F.max_pool(x, 2, padding=1, return_indices=True)[1],
    lambda x: F.avg_pool(x, 3, 2, 1),
    lambda x: F.avg_pool(x, 2, divisor_override=1),
    lambda x: F.adaptive_avg_pool(x, (2, 3)),
    lambda x: F.adaptive_max_pool(x, (2, 3)),
    lambda x: F.im2col(x, 2, padding=1, pad_value=7),
    lambda x: F.interpolate(x, scale_factor=2),
    lambda x: F.interpolate(x, size=(3, 7)),
    F.relu,
]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_up_to_their_limits(dtype, gpu, rng):
    limits = np.iinfo(dtype)
    x = rng.integers(limits.min, limits.max, (2, 3, 5, 4), dtype, endpoint=True)
    x[0, 0], x[0, 1] = limits.min, limits.max
    for function in [*WINDOW_FUNCTIONS, lambda x: F.col2im(F.im2col(x, 2), (5, 4), 2)]:
        assert_array_equal(*on_both(function, x))


def test_float16(gpu, rng):
    x = rng.uniform(-60000, 60000, (2, 3, 5, 4)).astype("float16")
    for function in WINDOW_FUNCTIONS:
        assert_allclose(*on_both(function, x), rtol=1e-3)
    assert_allclose(*on_both(F.gelu, x / 30000), atol=2e-3)
    assert F.dropout(minidl.tensor(x / 4)).dtype == "float16"


def test_im2col_of_bools(gpu, rng):
    assert_array_equal(*on_both(lambda x: F.im2col(x, 2, padding=1), rng.random((1, 2, 3)) < 0.5))


def test_nan_infinity_and_ties(gpu, rng):
    x = rng.choice([np.nan, -np.inf, np.inf, 0.0, 0.0, 1.0], (4, 3, 5, 4))
    x[0] = -np.inf

    def gradient_of_pooling(x):
        x.requires_grad = True
        return minidl.grad(F.max_pool(F.relu(x), 3, 2, 1).sum(), x)[0]

    for function in [*WINDOW_FUNCTIONS, gradient_of_pooling, F.log_softmax]:
        assert_allclose(*on_both(function, x), rtol=1e-12)
    logits = np.array([[-1000, 1000, 0], [0, -np.inf, 0], [0, -np.inf, 0], [np.nan, 0, 0]])
    losses = F.cross_entropy(minidl.tensor(logits), [0, 0, 1, 1], reduction="none")
    assert_allclose(losses.numpy(), [2000, np.log(2), np.inf, np.nan])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::-1, ::-1, ::-1],
        lambda x: x[1::2, :, 1:, ::2],
        lambda x: x.transpose(3, 1, 0, 2),
        lambda x: x[:1, :, :1].broadcast_to(3, 4, 5, 6),
        lambda x: x[:0],
    ],
    ids=["reversed", "gaps", "permuted", "broadcast", "empty"],
)
def test_any_strides_forward_and_backward(view, gpu, rng):
    def values_and_gradients(x, weight):
        x.requires_grad = weight.requires_grad = True
        images = view(x)
        results = [function(images) for function in WINDOW_FUNCTIONS]
        results += [F.conv(images, weight[::-1], groups=2), F.log_softmax(images)]
        results += [F.conv_transpose(images, weight)]
        results += [F.batch_norm(images, None, None, weight[:, 0, 0, 0], training=True)]
        results = [y for y in results if y.requires_grad]
        grads = minidl.grad(sum((y * y * y).sum() + y.sum() for y in results), [x, weight])
        return minidl.concatenate([y.flatten() for y in [*results, *grads]])

    arrays = rng.normal(size=(4, 4, 5, 6)), rng.normal(size=(4, 2, 2, 3))
    assert_allclose(*on_both(values_and_gradients, *arrays), rtol=1e-9, atol=1e-9)


def test_offsets_beyond_32_bits(gpu, host, monkeypatch):
    """Sparse files stand in for arrays of 16 GiB, and only the last block of threads runs."""
    cuda = gpu.xp.cuda

    def sparse(nbytes):
        with tempfile.TemporaryFile() as file:
            memory = np.memmap(file, np.uint8, "w+", shape=nbytes)
        return cuda.MemoryPointer(cuda.UnownedMemory(memory.ctypes.data, nbytes, memory, 0), 0)

    monkeypatch.setattr(host, "only_the_last_block", True)
    with cuda.using_allocator(sparse):
        x = gpu.xp.empty((5, 1, 2**15, 2**15), np.float32)
        x[-1, 0, -1, -2:].set(np.float32([7, 3]))
        window = windows.sliding("test", x.shape[2:], (1, 2))
        cols = gpu.im2col(x, window)
        assert cols[-1, 0, :, -1, -1].tolist() == [7, 3]
        assert gpu.col2im(cols, window)[-1, 0, -1, -2:].tolist() == [7 + 7, 3]
        assert gpu.max_pool(x, window)[0][-1, 0, -1, -2:].tolist() == [7, 7]
        assert gpu.relu(x)[-1, 0, -1, -2:].tolist() == [7, 3]


def test_dropout_keeps_its_share_and_follows_the_seed(gpu):
    def mask(seed, keep=0.75):
        return gpu.to_host(gpu.dropout_mask((200, 200), keep, "float32", seed))

    first = mask(2**63 - 1)
    assert set(np.unique(first)) == {0, np.float32(1 / 0.75)}
    assert_array_equal(first, mask(2**63 - 1))
    assert abs((first > 0).mean() - 0.75) < 0.01
    for other in (mask(2**63 - 2), np.roll(first, 1)):  # independent of neighbours, in both senses
        assert abs((first == other).mean() - (0.75**2 + 0.25**2)) < 0.01
    assert mask(0, keep=1).all()


@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "uint64"])
def test_repeated_indices_add_in_order(dtype, gpu, rng):
    rows, values = rng.integers(-3, 3, 40), rng.uniform(0, 6, (40, 2)).astype(dtype)
    wanted = np.zeros((3, 2), "float64" if values.dtype.kind == "f" else dtype)
    np.add.at(wanted, rows, values)
    got = gpu.scatter_add(gpu.asarray(values), (gpu.asarray(rows),), (3, 2))
    assert_array_equal(gpu.to_host(got), wanted.astype(dtype), strict=True)


def test_optimiser_steps_write_through_a_strided_view(gpu):
    def stepped(x):
        param, grad, mean, square = (x.data[:, column] for column in range(4))
        x.backend.optimizer_steps("sgd_step", [[param, grad, mean]], 1, 0, 1)
        x.backend.optimizer_steps("adam_step", [[param, grad, mean, square]], (0.5, 0.5), 1, 0, 1)
        return x

    x = np.arange(1.0, 13).reshape(3, 4)
    assert_allclose(*on_both(stepped, x))
    assert_allclose(*on_both(stepped, x[:1]))  # dense, so the kernels get the integer settings


def test_more_parameters_than_one_launch_takes(gpu, rng):
    arrays = [rng.standard_normal(size % 5) for size in range(2 * launch.MOST_PARAMETERS + 9)]

    def stepped(*params):
        for param in params:
            param.requires_grad, param.grad = True, param.detach() * 3 + 1
        minidl.optim.Adam(params).step()
        return minidl.concatenate(params)

    assert_allclose(*on_both(stepped, *arrays))


@pytest.mark.parametrize("key", [(0, 1.9), (slice(None), slice(0.5, 2.5)), "1", 10**30, [0.5]])
def test_a_key_that_numpy_refuses_is_refused(gpu, key):
    x = minidl.ones(3, 3)
    with pytest.raises((IndexError, TypeError)):
        x[key]


def test_far_slices_negative_lengths_and_negative_powers(gpu):
    x = minidl.tensor([1, 2, 3])
    assert x[-(10**30) : 10**30].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="no length may be negative"):
        x.broadcast_to(-1, 3)
    with pytest.raises(ValueError, match="negative integer powers"):
        x**-1


def test_a_large_array_does_not_go_through_asarray(gpu, monkeypatch):
    monkeypatch.setattr("minidl.backend.cupy.arrays.LARGE_BYTES", 10)
    monkeypatch.setattr(gpu.xp, "asarray", None)
    array = np.arange(12).reshape(3, 4).T
    assert_array_equal(gpu.to_host(gpu.asarray(array)), array, strict=True)
