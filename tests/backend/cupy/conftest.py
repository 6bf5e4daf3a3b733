"""Fixtures that make the `cupy` backend the active one."""

import shutil

import pytest

import minidl
from tests.backend.cupy import cupy_double


@pytest.fixture
def double():
    """The backend on the strict double, with its kernels built for the host."""
    if not shutil.which("g++"):
        pytest.skip("building the CUDA kernels for the host needs g++")
    with cupy_double.installed() as backend, minidl.use_backend(backend):
        yield backend


@pytest.fixture(params=["double", *["real"] * ("cupy" in minidl.available_backends())])
def gpu(request):
    """Runs a test on the double, and on a real GPU too if there is one."""
    choice = request.getfixturevalue("double") if request.param == "double" else "cupy"
    with minidl.use_backend(choice) as backend:
        yield backend
