"""Fixtures for the `cupy` backend, on a GPU or on real CuPy over host memory (`.ci/cupy`)."""

import pytest

import minidl
from tests.backend.cupy.host import device


@pytest.fixture
def gpu():
    with minidl.use_backend("cupy") as backend:
        yield backend


@pytest.fixture
def host(gpu):
    """The pretend GPU behind `gpu`, which counts launches and transfers."""
    if not device.is_installed:
        pytest.skip("needs .ci/cupy")
    device.reset_counts()
    return device


@pytest.fixture(params=["ascending", "descending"])
def both_orders(request, monkeypatch):
    """A missing barrier shows in one order of a block's threads, and may not in the other."""
    monkeypatch.setattr(device, "is_descending", request.param == "descending")
