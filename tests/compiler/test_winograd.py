"""Winograd's convolution and its gradients, against the textbook in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minidl
from minidl import nn
from minidl.nn import functional as F

winograd = pytest.importorskip("minidl.backend.numba.lowering.winograd")
pytestmark = pytest.mark.parametrize("planning", ["numba"], indirect=True)


class Convolution(nn.Module):
    def __init__(self, padding, stride=1):
        self.padding, self.stride = padding, stride

    def forward(self, x, weight, bias):
        return F.conv(x, weight, bias, stride=self.stride, padding=self.padding)


def operands(rng, batch, channels, filters, size, kernel=3):
    shapes = (batch, channels, *size), (filters, channels, kernel, kernel), (filters,)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_gradients(model, arrays, dtype):
    tensors = [minidl.tensor(x, dtype, requires_grad=True) for x in arrays]
    y = model(*tensors)
    y.backward(np.cos(np.arange(y.size) ** 2.0).reshape(y.shape))
    return [y.numpy(), *(x.grad.numpy() for x in tensors)]


def assert_agrees(model, arrays):
    """To within the rounding error that docs/backends.md states."""
    found = with_gradients(minidl.compile(model), arrays, "f4")
    with minidl.use_backend("plain"):
        for ours, exact in zip(found, with_gradients(model, arrays, "f8"), strict=True):
            assert_allclose(ours, exact, 0, 1e-5 * abs(exact).max())


@pytest.fixture
def sides(monkeypatch):
    """The cost model's choices so far."""
    chosen, best_side = [], winograd.best_side
    monkeypatch.setattr(
        winograd, "best_side", lambda *x: chosen.append(best_side(*x)) or chosen[-1]
    )
    return chosen


@pytest.mark.parametrize("seed", range(60))
def test_any_shape(seed, small_chunks, monkeypatch):
    rng = np.random.default_rng(seed)
    minidl.set_num_threads(int(rng.integers(1, 4)))
    side, taps, stride = [(2, 3, 1), (4, 3, 1), (4, 2, 2), (2, 5, 1), (4, 3, 2)][seed % 5]
    monkeypatch.setattr(winograd, "best_side", lambda *_: side)
    monkeypatch.setattr(winograd, "HEAVY", rng.choice([0, 1000]))
    monkeypatch.setattr(winograd, "MOST_BLOCKS", rng.choice([0, 16]))
    padding = rng.integers(0, taps * stride + 1, (2, 2))
    size = stride * (taps + rng.integers(0, [6, 40])) + -padding.sum(axis=1) % stride
    sizes = rng.choice([1, 2, 7]), *rng.choice([2, 16, 21, 70], 2), size, taps * stride
    assert_agrees(Convolution(padding.tolist(), stride), operands(rng, *sizes))


@pytest.mark.parametrize(("channels", "is_used"), [(3, False), (64, True), (256, True)])
def test_it_is_used_where_the_channels_repay_it(rng, sides, channels, is_used):
    assert_agrees(Convolution(1), operands(rng, 8, channels, channels, (16, 16)))
    assert list(map(bool, sides)) == [is_used] * 3


def test_one_op_by_itself_keeps_whole_numbers_whole(rng):
    arrays = [x.round() for x in operands(rng, 4, 64, 64, (16, 16))]
    y = Convolution(1)(*map(minidl.tensor, arrays)).numpy()
    assert_array_equal(y, y.round())


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("kind", ["plain", "relu", "transposed"])
@pytest.mark.parametrize("window", [(3, 1, 1), (4, 2, 1)])
def test_a_pixel_that_is_not_finite_reaches_only_its_windows(rng, sides, value, kind, window):
    layer = (nn.ConvTranspose2D if kind == "transposed" else nn.Conv2D)(128, 130, *window)
    model = nn.Sequential(layer, nn.ReLU() if kind == "relu" else nn.Identity())
    x = minidl.randn(4, 128, 18, 16)
    x[0, 5, 0, 0] = x[1, 63, 7, 8] = x[3, 0, 17, 3] = value
    with minidl.no_grad(), np.errstate(invalid="ignore"):
        ours = minidl.compile(model)(x).numpy()
        with minidl.use_backend("plain"):
            assert_allclose(ours, model(x).numpy(), atol=1e-4)
    assert all(sides)
