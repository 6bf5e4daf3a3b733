"""Why the backend cannot run, running out of memory, and choosing a GPU."""

import types

import numpy as np
import pytest

import minidl
from minidl.backend.cupy import CupyBackend
from minidl.cli import main

if "cupy" not in minidl.available_backends():
    pytest.skip("needs a GPU, or .ci/cupy", allow_module_level=True)
cupy = pytest.importorskip("cupy")
runtime = cupy.cuda.runtime


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("status", "driver", "message"),
    [
        (35, 0, "found no NVIDIA driver"),
        (35, 11080, r"too old.*supports CUDA 11\.8, and CuPy uses 1\d\.\d"),
        (100, 12090, "driver, but no GPU"),
        (999, 12090, "could not start CUDA: cudaErrorUnknown"),
    ],
)
def test_each_problem_of_the_driver_has_its_message(status, driver, message, monkeypatch):
    monkeypatch.setattr(runtime, "getDeviceCount", raising(runtime.CUDARuntimeError(status)))
    monkeypatch.setattr(runtime, "driverGetVersion", lambda: driver)
    with pytest.raises(RuntimeError, match=message):
        CupyBackend()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        ("cupy.cuda.nvrtc.getVersion", RuntimeError("libnvrtc.so"), "NVRTC.*libnvrtc.*pip install"),
        ("cupy.ones", RuntimeError("no CUDA headers"), r"a test kernel \(no CUDA headers"),
        ("cupy.ones", MemoryError(), "memory is full"),
    ],
)
def test_each_missing_part_is_named(function, error, message, monkeypatch):
    monkeypatch.setattr(function, raising(error))
    with pytest.raises(RuntimeError, match=message):
        CupyBackend()


def test_a_missing_cublas_is_named(host, monkeypatch):
    monkeypatch.setattr(
        "tests.backend.cupy.host.libraries.multiply", raising(ImportError("no .so"))
    )
    with pytest.raises(RuntimeError, match=r"cuBLAS \(no \.so\).*pip install"):
        CupyBackend()


def test_out_of_memory_gives_advice(gpu):
    pool = cupy.get_default_memory_pool()
    pool.set_limit(size=2**30)
    try:
        with pytest.raises(MemoryError, match=r"out of memory: 2,048\.0 MiB.*smaller batch"):
            gpu.dropout_mask((2**29,), 0.5, np.float32, 0)
    finally:
        pool.set_limit(size=0)


def test_a_data_set_may_take_half_of_the_free_memory(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "memGetInfo", lambda: (2**30, 2**33))
    half = (2**30 + cupy.get_default_memory_pool().free_bytes()) // 2
    assert gpu.has_room_for(half) and not gpu.has_room_for(half + 1)


def test_choosing_a_gpu(monkeypatch):
    backend, table, chosen = CupyBackend(), np.arange(3), []
    table.flags.writeable = False
    on_the_first = backend.asarray(table)
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "getDeviceCount", lambda: 2)
        patch.setattr(
            cupy.cuda, "Device", lambda x: types.SimpleNamespace(use=lambda: chosen.append(x))
        )
        backend.select_device(1)
        assert (backend.device_count(), chosen) == (2, [1])
        with pytest.raises(ValueError, match="from 0 to 1, got 2"):
            backend.select_device(2)
    assert backend.asarray(table) is not on_the_first


def test_info_names_the_gpu(host, capsys):
    assert main(["info"]) == 0
    assert "usable: host memory, 8.0 GiB, CUDA 13.0 (driver 13.0)" in capsys.readouterr().out
