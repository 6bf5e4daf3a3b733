"""The least that must work on every platform. CI runs this first under Wine and QEMU."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim
from minidl.nn import functional as F

TUNED = [name for name in ("numpy", "numba", "cupy") if name in minidl.available_backends()]


@pytest.mark.parametrize("name", TUNED)
def test_a_compiled_network_trains_as_on_the_textbook_kernels(name):
    digits = minidl.data.load("sample")[1].subset(slice(32))
    with minidl.use_backend("plain"):
        layers = nn.Conv2D(1, 8, 5), nn.MaxPool2D(2), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10)
        textbook = nn.Sequential(*layers)

    def losses(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            for x, y in minidl.data.DataLoader(digits, 32):
                loss = F.cross_entropy(model(x), y)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                yield loss.item()

    minidl.set_num_threads(2)
    with minidl.use_backend(name) as backend:
        fast = minidl.compile(copy.deepcopy(textbook).to(backend.device))
        found = np.fromiter(losses(fast), float)
    assert not fast.plan.reason and found[-1] < 0.7 * found[0]
    with minidl.use_backend("plain"):
        assert_allclose(found, list(losses(textbook)), rtol=1e-3)
