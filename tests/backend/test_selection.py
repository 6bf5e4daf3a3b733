"""Choosing a backend, and what a seed promises across them."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.nn import functional as F


class Counting(minidl.Backend):
    calls = 0

    def col2im(self, cols, window):
        self.calls += 1
        return super().col2im(cols, window)


@pytest.mark.usefixtures("on_cpu")
def test_a_record_keeps_its_backend_for_the_backward_pass():
    x, counting = minidl.randn(1, 1, 4, 4, requires_grad=True), Counting()
    with minidl.use_backend(counting):
        y = F.conv(x, minidl.ones(1, 1, 2, 2))
    y.sum().backward()
    assert counting.calls == 1 and minidl.get_backend() is not counting


def test_set_backend_reaches_every_thread_and_use_backend_only_one():
    minidl.set_backend(counting := Counting())
    with minidl.use_backend("reference"), ThreadPoolExecutor(1) as pool:
        assert minidl.get_backend().name == "reference"
        assert pool.submit(minidl.get_backend).result() is counting


def test_the_environment_names_the_default():
    command = [sys.executable, "-c", "import minidl; print(minidl.get_backend().name)"]
    environment = os.environ | {"MINIDL_BACKEND": "reference"}
    assert subprocess.check_output(command, env=environment, text=True).strip() == "reference"


def test_a_backend_that_cannot_run_is_an_error():
    before = minidl.get_backend()
    assert {"numpy", "reference"} <= set(minidl.available_backends())
    with pytest.raises(ValueError, match="reference"):
        minidl.set_backend("tpu")
    with pytest.raises(TypeError, match="instance"):
        minidl.set_backend(Counting)
    for name in {"numba", "cupy"} - set(minidl.available_backends()):
        with pytest.raises(RuntimeError):
            minidl.set_backend(name)
    assert minidl.get_backend() is before


def test_mixing_devices_names_both():
    class DeviceArray:
        shape, dtype = (2,), np.dtype("float32")

    with pytest.raises(RuntimeError, match="both cpu and cuda"):
        minidl.ones(2, device="cpu") + minidl.Tensor.wrap(DeviceArray())


def test_one_seed_gives_the_same_weights_and_batches_everywhere(backend):
    def draws():
        minidl.manual_seed(3)
        dataset = minidl.data.Dataset(np.arange(9.0))
        batches = [x.tolist() for x, _ in minidl.data.DataLoader(dataset, 4, shuffle=True)]
        return nn.Conv2D(1, 2, 3).weight.tolist(), minidl.rand(2).tolist(), batches

    with minidl.use_backend("numpy"):
        expected = draws()
    assert draws() == expected


def test_the_random_state_can_be_put_back():
    state, first, second = minidl.get_rng_state(), minidl.randn(3), minidl.randn(3)
    minidl.set_rng_state(state)
    assert minidl.randn(3).tolist() == first.tolist() != second.tolist()


def test_plain_is_the_textbook_backend_by_name():
    minidl.set_backend("plain")
    assert type(minidl.get_backend()) is minidl.Backend
    code = "import minidl; assert type(minidl.get_backend()) is minidl.Backend"
    environment = {**os.environ, "MINIDL_BACKEND": "plain"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
