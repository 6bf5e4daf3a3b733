"""Long sums do not drift, and no kernel reads memory of another dtype."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn
from minidl.core import window as windows
from minidl.nn import functional as F

LONG_SUMS = {
    "global pool": F.global_avg_pool,
    "adaptive pool": lambda x: F.adaptive_avg_pool(x, 1),
    "mean": lambda x: x.mean(),
    "channel means": lambda x: x.mean((0, 2, 3)),
    "column means": lambda x: x.reshape(-1, 3).mean(0),
    "batch statistics": lambda x: x.wrap(x.backend.channel_moments(x.data)[0]),
}


@pytest.mark.parametrize("name", LONG_SUMS)
@pytest.mark.parametrize("shape", [(1, 3, 700, 700), (40_000, 3, 2, 2)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (2, 3, 1, 0)])
def test_a_long_sum_in_any_memory_order(backend, name, shape, order):
    x = minidl.full([shape[axis] for axis in order], 0.7).transpose(np.argsort(order))
    assert_allclose(LONG_SUMS[name](x).numpy(), 0.7, rtol=1e-6)


def test_long_sums_in_pools_gradients_and_the_softmax(backend):
    x = minidl.full((1, 64, 64, 2), 0.7)
    assert_allclose(F.avg_pool(x, 64, data_format="NHWC").numpy(), 0.7, rtol=1e-6)
    bias = minidl.zeros(2, requires_grad=True)
    for y in (minidl.zeros(100_000, 2) + bias, bias[np.tile([0, 1], (100_000, 1))]):
        assert_allclose(minidl.grad((y * 0.7).sum(), [bias])[0].numpy(), 70_000, rtol=1e-6)
    scores = minidl.concatenate([minidl.ones(1, 2), minidl.zeros(100_000, 2)])
    assert_allclose(F.softmax(scores, 0)[0].numpy(), np.e / (np.e + 100_000), rtol=2e-6)


@pytest.mark.parametrize("number", [np.float64, np.float16, np.array])
@pytest.mark.parametrize("training", [True, False])
def test_numpy_numbers_as_settings(backend, number, training):
    x = minidl.arange(8).reshape(4, 2)
    layer = nn.BatchNorm1D(2, eps=number(1e-5), momentum=number(0.5)).train(training)
    y = layer(x)
    expected = [-1.342, -0.447, 0.447, 1.342] if training else [0, 2, 4, 6]
    assert y.dtype == layer.running_var.dtype == np.float32
    assert_allclose(y.numpy()[:, 0], expected, atol=1e-3)


@pytest.mark.parametrize("name", sorted({"numpy", "numba"} & {*minidl.available_backends()}))
def test_a_kernel_that_is_handed_mixed_dtypes_gives_the_textbooks_result(name, rng):
    def single(*shape):
        return rng.standard_normal(shape, np.float32)

    x, y, window = single(4, 8, 12, 12), single(4, 8, 10, 10), windows.sliding("conv", (12, 12), 3)
    weight, (a, b, c) = single(8, 8, 3, 3), single(3, 8)
    calls = {
        "conv": (x, weight, a, window, 1),
        "conv_input_grad": (y, weight, window, 1),
        "conv_weight_grad": (x, y, window, 1),
        "batch_norm": (x, a, b, c),
        "batch_norm_grad": (x * 2, x, a, b, c),
        "relu_grad": (x * 2, np.maximum(x, 0)),
    }
    with minidl.use_backend(name) as tuned:
        for kernel, arguments in calls.items():
            for index in [i for i, value in enumerate(arguments) if hasattr(value, "dtype")]:
                mixed = [*arguments[:index], arguments[index].astype("f8"), *arguments[index + 1 :]]
                ours, plain = (getattr(b, kernel)(*mixed) for b in (tuned, minidl.Backend()))
                assert_allclose(ours[0], plain[0], atol=1e-3, err_msg=kernel)
