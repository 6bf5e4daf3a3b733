"""CuPy over host memory notices the mistakes that it is there to notice."""

import numpy as np
import pytest

import minidl
from minidl.backend.cupy import CupyBackend, launch

if "cupy" not in minidl.available_backends():
    pytest.skip("needs a GPU, or .ci/cupy", allow_module_level=True)
cupy = pytest.importorskip("cupy")

SOURCE = """
struct Large { char bytes[4097]; };
extern "C" __global__ void fill(float* x, int value) { x[threadIdx.x] = value; }
extern "C" __global__ void take(Large large) {}
"""


@pytest.mark.parametrize(
    ("blocks", "threads", "shared_bytes"),
    [
        ((1,), (1025,), 0),
        ((1,), (32, 33), 0),
        ((1,), (1, 1, 65), 0),
        ((1, 65536), (1,), 0),
        ((2**31,), (1,), 0),
        ((1,), (1,), 48 * 1024 + 1),
    ],
)
def test_a_launch_beyond_cudas_limits_is_refused(blocks, threads, shared_bytes, host):
    arguments = cupy.empty(2048, "float32"), np.int32(1)
    with pytest.raises(RuntimeError, match="a GPU refuses fill"):
        cupy.RawKernel(SOURCE, "fill")(blocks, threads, arguments, shared_mem=shared_bytes)


def test_parameters_beyond_cudas_limit_are_refused(host):
    with pytest.raises(RuntimeError, match="a GPU refuses take"):
        cupy.RawKernel(SOURCE, "take")((1,), (1,), (np.zeros(1, "V4097"),))


def test_arguments_of_the_wrong_type_are_refused(host):
    x, one = cupy.empty(1, "float32"), np.int32(1)
    for arguments in [(x, 1), (x, np.float32(1)), (x.view("int32"), one), (one, x), (x,)]:
        with pytest.raises(TypeError, match="fill takes"):
            cupy.RawKernel(SOURCE, "fill")((1,), (1,), arguments)


def test_an_element_that_no_thread_writes_is_nan(host):
    cupy.zeros(3, "float32")  # whose memory the pool hands out again
    x = cupy.empty(3, "float32")
    cupy.RawKernel(SOURCE, "fill")((1,), (2,), (x, np.int32(7)))
    np.testing.assert_array_equal(x.get(), [7, 7, np.nan])


def test_launches_and_transfers_are_counted(host):
    x = cupy.asarray(np.ones((2, 2), "float32"))
    assert (x @ x).sum().item() == 8
    cupy.cuda.runtime.deviceSynchronize()
    assert host.launches == {"gemm": 1, "cupy_sum": 1}
    assert host.transfers == {"to_device": 1, "to_host": 1, "wait": 1}


@pytest.mark.parametrize("has_barriers", [True, False])
def test_a_missing_barrier_shows_in_one_of_the_orders(has_barriers, host, monkeypatch, rng):
    source = launch.source
    if not has_barriers:
        monkeypatch.setattr(launch, "source", lambda *x: source(*x).replace("__syncthreads();", ""))
    backend, x, is_right = CupyBackend(), rng.random((100, 3), "float32"), []
    for is_descending in (False, True):
        monkeypatch.setattr(host, "is_descending", is_descending)
        is_right.append(np.allclose(backend.sum(backend.asarray(x), (0,)).get(), x.sum(0)))
    assert all(is_right) == has_barriers
