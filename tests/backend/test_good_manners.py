"""Speed must cost nothing else: not repeatability, memory safety, threads, fork or Ctrl-C."""

import gc
import multiprocessing
import os
import subprocess
import sys
import threading
import time
import tracemalloc
import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import minidl
from minidl import nn
from minidl._support.containers import Cache
from minidl.backend.cpu import memory, threads
from minidl.backend.numba import NumbaBackend
from minidl.backend.numpy import blas, layout
from minidl.compiler import compiled
from minidl.core.window import Window
from minidl.nn import functional as F

TUNED = [name for name in ("numpy", "numba") if name in minidl.available_backends()]


@pytest.fixture(params=TUNED)
def name(request):
    minidl.set_backend(request.param)
    minidl.set_num_threads(2)
    return request.param


def gradients(seed=0):
    """A pass that is large enough for threads and for the pool of buffers."""
    rng = np.random.default_rng(seed)
    shapes = (32, 8, 20, 20), (32, 8, 3, 3), (32, 32, 3, 3), (300, 2048)
    x, *weights = [minidl.tensor(rng.normal(size=s), "float32", requires_grad=True) for s in shapes]
    hidden = F.max_pool(F.conv(F.relu(F.conv(x, weights[0])), weights[1]), 2)
    grads = minidl.grad(F.linear(hidden.flatten(1), weights[2]).sin().sum(), [x, *weights])
    return [zlib.crc32(grad.numpy()) for grad in grads]


def test_results_repeat_bit_for_bit_also_from_several_threads(name):
    expected = [gradients(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(gradients, [0, 1, 2] * 3)) == expected * 3


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_computes_the_same(name):
    expected = gradients()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(gradients).get(60) == expected


def test_blas_gets_its_threads_back_also_after_ctrl_c(name):
    def interrupt(part):
        raise KeyboardInterrupt

    with threadpool_limits(2, "blas"):
        expected, before = gradients(), threadpool_info()
        with pytest.raises(KeyboardInterrupt), blas.limited(1):
            threads.run_parts(interrupt, 2)
        assert gradients() == expected
        assert threadpool_info() == before


@pytest.mark.parametrize("count", [1, 2])
def test_blas_keeps_to_its_limit_in_every_thread_that_multiplies(count):
    def counts(part):
        with blas.limited(count):
            return [library.get_num_threads() for library in blas.libraries()]

    with ThreadPoolExecutor(2) as pool:
        before = threadpool_info()
        assert all(n <= count for seen in pool.map(counts, range(4)) for n in seen)
        assert threadpool_info() == before


def test_images_of_ever_new_sizes_leave_a_bounded_number_of_bytes_behind(name, monkeypatch):
    monkeypatch.setattr(memory, "POOL_BYTES", 0)
    backend = minidl.get_backend()
    if name == "numba":
        monkeypatch.setattr(backend, "_programs", Cache(512, most_bytes=1 << 22))
    monkeypatch.setattr(compiled, "MOST_BYTES", 1 << 22)
    model = nn.Sequential(nn.Conv2D(1, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2D(2))
    fast = minidl.compile(model)

    def run(height):
        for each in (model, fast, fast):
            each(minidl.ones(1, 1, height, 256)).sum().backward()

    run(190)
    tracemalloc.start()
    for height in range(192, 252, 2):
        run(height)
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 3 << 22


def test_an_error_in_any_part_reaches_the_caller():
    assert threads.run_parts(lambda part: part * part, 5) == [0, 1, 4, 9, 16]
    with pytest.raises(ZeroDivisionError):
        threads.run_parts(lambda part: 1 / (part - 3), 5)


@pytest.mark.parametrize(
    "hold", [lambda y: y.data[3, ::2], np.asarray, np.from_dlpack, lambda y: memoryview(y.data)]
)
def test_memory_that_a_user_can_reach_is_never_reused(name, hold):
    layer = nn.Conv2D(4, 16, 3)
    held = hold(layer(minidl.randn(16, 4, 30, 30)))
    snapshot = np.array(held)
    for _ in range(3):
        layer(minidl.randn(16, 4, 30, 30))
    assert (np.asarray(held) == snapshot).all()


def test_arrays_of_near_sizes_share_one_buffer(monkeypatch):
    monkeypatch.setattr(memory, "_loans", {})
    monkeypatch.setattr(memory, "_ended", defaultdict(list))
    for mebibytes in (66, 79, 72):
        assert memory.empty((mebibytes << 18,), "f4").nbytes == mebibytes << 20
    assert len(memory._loans) == 1


def test_plans_with_large_workspaces_of_any_size_share_one(monkeypatch):
    linker = pytest.importorskip("minidl.backend.numba.linker")
    sizes = []

    def empty(shape, dtype):
        sizes.append(np.prod(shape))
        return memory.empty(shape, dtype)

    monkeypatch.setattr(linker, "empty", empty)
    minidl.set_backend("numba")
    for channels in (16, 48):
        layers = nn.Conv2D(1, channels, 3), nn.BatchNorm2D(channels), nn.MaxPool2D(8)
        with minidl.no_grad():
            minidl.compile(nn.Sequential(*layers))(minidl.randn(64, 1, 66, 66))
    assert [size for size in sizes if size >= 1 << 20] == [linker.SHARED] * 2


def test_memory_that_nobody_holds_is_reused_and_the_pool_is_bounded(monkeypatch):
    monkeypatch.setattr(memory, "_loans", {})
    monkeypatch.setattr(memory, "_ended", defaultdict(list))
    monkeypatch.setattr(memory, "POOL_BYTES", 1 << 23)
    assert len({memory.empty((1 << 18,), "f4").ctypes.data for _ in range(5)}) == 1
    held = [memory.empty((size,), "f4") for size in range(1 << 16, 1 << 19, 1 << 13)]
    assert not any(np.shares_memory(held[0], other) for other in held[1:])
    assert sum(len(loan.memory) for loan in memory._loans.values()) <= 1 << 23


def test_the_workspace_of_im2col_does_not_grow_with_the_images(name, monkeypatch):
    monkeypatch.setattr(memory, "POOL_BYTES", 0)  # so that each array is seen to come and go
    minidl.set_num_threads(1)
    weight = minidl.randn(8, 8, 5, 5)

    def workspace(batch, height):
        x = F.conv(minidl.randn(batch, 8, height, 16), weight, padding=2)  # in the backend's order
        tracemalloc.start()
        y = F.conv(x, weight, padding=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak - y.data.nbytes

    # A block is some whole images on numba, and some rows of all the images on numpy.
    sizes = [(64, 16), (640, 16)] if name == "numba" else [(64, 32), (64, 320)]
    assert workspace(*sizes[1]) < 1.5 * workspace(*sizes[0])


def test_many_filters_on_tiny_images_need_no_gradient_for_each_image(name, monkeypatch):
    monkeypatch.setattr(memory, "POOL_BYTES", 0)
    x, weight = minidl.randn(200, 3, 9, 9), minidl.randn(128, 3, 9, 9, requires_grad=True)
    F.conv(x, weight).sum().backward()
    tracemalloc.start()
    F.conv(x, weight).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * weight.data.nbytes


def test_a_view_of_windows_cannot_reach_outside_the_images():
    too_many = Window((4,), (2,), (1,), ((0, 0),), (1,), output_size=(9,))
    with pytest.raises(ValueError, match="strides"):
        layout.slide(np.zeros((1, 1, 4, 1)), layout.with_rows(too_many))


def test_importing_changes_no_setting_and_loads_no_extra():
    code = """
import os, signal, sys, threading, warnings, numpy, threadpoolctl
def settings():
    return (dict(os.environ), threadpoolctl.threadpool_info(), numpy.geterr(), warnings.filters[:],
            numpy.get_printoptions(), threading.active_count(), signal.getsignal(signal.SIGINT),
            sys.getrecursionlimit(), sys.getswitchinterval())
before = settings()
import minidl
assert settings() == before
assert not {"numba", "cupy", "tqdm", "matplotlib", "PIL", "onnx", "mpi4py"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_old_numba_is_refused_with_the_fix(monkeypatch):
    numba = pytest.importorskip("numba")
    monkeypatch.setattr(numba, "version_info", numba.version_info._replace(short=(0, 60)))
    with pytest.raises(RuntimeError, match=r"not 0\.60.*pip install"):
        NumbaBackend()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_is_forked_while_another_thread_adds_gradients_computes(name):
    is_inside = threading.Event()

    class Slow(minidl.Backend):
        def copy(self, x):
            is_inside.set()
            time.sleep(0.2)
            return super().copy(x)

    def backward():
        with minidl.use_backend(Slow()):
            minidl.ones(1, requires_grad=True).backward()

    with ThreadPoolExecutor(1) as executor:
        executor.submit(backward)
        assert is_inside.wait(60)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(gradient_of_square, [3.0]).get(20) == 6


def gradient_of_square(value):
    x = minidl.tensor(value, requires_grad=True)
    (x * x).backward()
    return x.grad.item()


def test_other_peoples_numba_code_is_untouched(capsys):
    numba, names = pytest.importorskip("numba"), {}
    minidl.available_backends()
    exec("def twice(x): return 2 * x", names)
    assert numba.njit(names["twice"])(4) == 8 and not capsys.readouterr().err


def test_submodules_are_there_after_a_bare_import():
    code = "import minidl as m; m.explain.pages.conv; m.data.images.read_image; m.data.digits"
    code += "; m.backend.reference; assert not hasattr(m.explain, 'nothing')"
    subprocess.run([sys.executable, "-c", code], check=True)
