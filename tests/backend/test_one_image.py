"""The `numpy` backend's kernels for one image, against the textbook."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn

LAYERS = {
    "padded": lambda: nn.Conv2D(4, 4, 3, padding=1),
    "strided": lambda: nn.Conv2D(4, 6, (2, 3), (2, 1), ((0, 1), (2, 0)), (1, 2), groups=2),
    "pointwise": lambda: nn.Conv2D(4, 4, 1),
    "pointwise with gaps": lambda: nn.Conv2D(4, 4, 1, 2),
    "transposed": lambda: nn.ConvTranspose2D(4, 4, 4, 2, 1),
    "max of 2": lambda: nn.MaxPool2D(2),
    "max of 2, dilated": lambda: nn.MaxPool2D(2, (1, 3), dilation=(3, 2)),
    "max of 2, overhanging": lambda: nn.MaxPool2D(2, ceil_mode=True),
    "max of 3": lambda: nn.MaxPool2D(3, 2, 1),
    "average of 2": lambda: nn.AvgPool2D(2),
    "average of 3": lambda: nn.AvgPool2D(3, 1, 1),
    "average of 7": lambda: nn.AvgPool2D(7),
    "upsampling": lambda: nn.UpSampling2D((2, 3)),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LAYERS)
def test_each_call_gives_its_own_result(name, dtype):
    model = nn.Sequential(nn.Conv2D(2, 4, 3, padding=1), LAYERS[name](), nn.ReLU()).astype(dtype)
    images = [minidl.randn(1, 2, 9, 11, dtype=dtype) for _ in range(3)]
    with minidl.no_grad(), minidl.use_backend("numpy"):
        results = list(map(minidl.compile(model), images))
    with minidl.use_backend("plain"):
        for x, y in zip(images, results, strict=True):
            assert_allclose(y.numpy(), model(x).numpy(), atol=1e-5, strict=True)


def test_threads_share_no_buffer():
    model = nn.Sequential(nn.Conv2D(8, 8, 3, padding=1), nn.Conv2D(8, 8, 3, padding=1))
    fast, images, errors = minidl.compile(model), minidl.randn(4, 1, 8, 40, 40), []

    def serve(x):
        with minidl.no_grad(), minidl.use_backend("numpy"):
            errors.extend(abs(fast(x) - model(x)).max().item() for _ in range(30))

    threads = [threading.Thread(target=serve, args=[x]) for x in images]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(errors) == 120 and np.max(errors) < 1e-5
