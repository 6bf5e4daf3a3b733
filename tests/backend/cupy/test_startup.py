"""Why the backend cannot run, running out of memory, choosing a GPU, and `minidl info`."""

import sys

import numpy as np
import pytest

import minidl
from minidl.backend.cupy import CupyBackend
from minidl.cli import main
from tests.backend.cupy.cupy_double import CUDARuntimeError, backend_on, make_module


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_without_cupy_the_message_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RuntimeError, match=r'needs cupy.*pip install "\.\[cuda12\]"'):
        CupyBackend()


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "found no NVIDIA driver"),
        (35, 11080, r"too old.*supports CUDA 11\.8, and CuPy uses 12\.9"),
        (100, 12090, "driver, but no GPU"),
        (999, 12090, "could not start CUDA: CUDA error 999"),
    ],
)
def test_each_problem_of_the_driver_has_its_message(status, driver, message):
    cupy = make_module()
    cupy.cuda.runtime.getDeviceCount = raising(CUDARuntimeError(status))
    cupy.cuda.runtime.driverGetVersion = lambda: driver
    with pytest.raises(RuntimeError, match=message):
        backend_on(cupy)


def test_each_missing_library_is_named(monkeypatch):
    cupy = make_module()
    monkeypatch.setattr(cupy.ndarray, "__matmul__", raising(ImportError("libcublas.so.12")))
    with pytest.raises(RuntimeError, match=r"cuBLAS \(libcublas.so.12\).*pip install"):
        backend_on(cupy)
    cupy.ones = raising(RuntimeError("Failed to find CUDA headers"))
    with pytest.raises(RuntimeError, match=r"a test kernel \(Failed to find CUDA headers"):
        backend_on(cupy)
    cupy.ones = raising(MemoryError())
    with pytest.raises(RuntimeError, match="memory is full"):
        backend_on(cupy)
    cupy.cuda.nvrtc.getVersion = raising(RuntimeError("libnvrtc.so.12"))
    with pytest.raises(RuntimeError, match=r"NVRTC.*libnvrtc.*pip install"):
        backend_on(cupy)


def test_out_of_memory_gives_advice():
    cupy = make_module()
    cupy.cuda.set_allocator(raising(MemoryError("Out of memory allocating 2,097,152 bytes")))
    backend = backend_on(cupy)
    with pytest.raises(MemoryError, match=r"GPU is out of memory: 2\.0 MiB.*smaller batch"):
        backend.dropout_mask((2**19,), 0.5, np.float32, 0)


def test_a_data_set_may_take_half_of_the_free_memory():
    backend = backend_on(make_module())
    assert backend.has_room_for(2**29) and not backend.has_room_for(2**29 + 1)


def test_choosing_a_gpu():
    cupy = make_module()
    cupy.cuda.runtime.getDeviceCount = lambda: 2
    backend, host = backend_on(cupy), np.arange(3)
    host.flags.writeable = False
    on_the_first = backend.asarray(host)
    backend.select_device(1)
    assert (backend.device_count(), cupy.cuda.runtime.getDevice()) == (2, 1)
    assert backend.asarray(host) is not on_the_first
    with pytest.raises(ValueError, match="from 0 to 1, got 2"):
        backend.select_device(2)


def test_info_says_why_a_backend_is_not_usable(capsys):
    assert main(["info"]) == 0
    rows = dict(
        line.split(None, 1) for line in capsys.readouterr().out.splitlines() if "  " in line
    )
    assert rows["minidl"] == minidl.__version__
    assert rows["threads"] == str(minidl.get_num_threads())
    assert rows["blas"]
    for name in ("numpy", "numba", "cupy", "reference"):
        state, reason = rows[name].split(": ", 1)
        assert state == ("usable" if name in minidl.available_backends() else "not usable")
        assert reason


def test_info_names_the_gpu(double, capsys):
    assert main(["info"]) == 0
    assert "usable: test double, 1.0 GiB, CUDA 12.9 (driver 12.9)" in capsys.readouterr().out
