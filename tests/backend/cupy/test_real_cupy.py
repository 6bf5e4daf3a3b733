"""What the real CuPy can confirm without a GPU: the kernels compile, and the double is honest."""

import inspect
import operator
import types

import numpy as np
import pytest

from minidl.backend.cupy import CupyBackend, launch
from minidl.backend.cupy.arrays import checked_key
from tests.backend.cupy import cupy_double, host_kernels, strict_array

cupy = pytest.importorskip("cupy")

PROGRAMS = [(file, dtype) for file, dtypes in launch.FILES.items() for dtype in dtypes]


@pytest.mark.parametrize("is_narrow", [True, False])
@pytest.mark.parametrize(("file", "dtype"), PROGRAMS)
def test_nvrtc_compiles_every_kernel_without_a_warning(file, dtype, is_narrow):
    nvrtc, source = cupy.cuda.nvrtc, launch.source(file, dtype, is_narrow)
    program = nvrtc.createProgram(source, f"{file}.cu", [], [])
    try:  # with the options that CuPy adds, down to a GPU's machine code
        nvrtc.compileProgram(program, ["-arch=sm_90", "--std=c++17", "-ftz=true"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log, machine_code = nvrtc.getProgramLog(program), nvrtc.getCUBIN(program)
    nvrtc.destroyProgram(program)
    assert not log.strip("\0 \n")
    names = host_kernels.signatures(source)
    assert names and all(f".text.{name}\0".encode() in machine_code for name in names)


def test_the_backend_starts_or_says_why_not():
    if cupy.cuda.is_available():
        assert CupyBackend().device_count() > 0
    else:
        with pytest.raises(RuntimeError, match=r"no NVIDIA driver|too old|no GPU"):
            CupyBackend()


def test_the_double_has_nothing_that_cupy_lacks():
    def names(space, prefix):
        for name, value in vars(space).items():
            if not name.startswith("_"):
                yield prefix + name
                if isinstance(value, types.SimpleNamespace):
                    yield from names(value, f"{prefix}{name}.")

    assert all(operator.attrgetter(name)(cupy) for name in names(cupy_double.make_module(), ""))
    ours = set(vars(strict_array.ndarray)) - {"memory", "__weakref__"}
    assert ours <= set(dir(cupy.ndarray))


def test_the_double_takes_no_argument_that_cupy_lacks():
    for name, keywords in cupy_double.KEYWORDS.items():
        for keyword in keywords.split():
            assert keyword in inspect.signature(getattr(cupy, name)).parameters
    for name, keywords in strict_array.METHODS.items():
        signature = getattr(cupy.ndarray, name).__doc__.partition("\n")[0]  # as Cython writes it
        assert all(keyword in signature for keyword in keywords.split()), signature


VIEWS = [
    *("x[1]", "x[-1, 2, 3]", "x[..., None, ::-2]", "x[:, 5:]", "x[:, 1:2]", "x[None, -9:9, 1]"),
    *("x.T", "x.swapaxes(0, 1)", "x.transpose(2, 0, 1)[1:]", "x[:1].squeeze(0)", "x.view('i4')"),
    *("x.reshape(6, -1)", "x.swapaxes(0, 1).reshape(3, 2, 2, 2)", "x[:, 1:].reshape(2, 8)"),
    *("x.ravel()", "x.astype('f4', copy=False)", "xp.broadcast_to(x[:, :1], (5, 2, 3, 4))"),
    *("x[checked_key((slice(-10**30, 10**30),))]", "x[checked_key((np.int8(1), ...))]"),
    *("x[2]", "x[0, 0, 0, 0]", "x[::0]", "x.reshape(5, -1)", "x.transpose(0, 1)"),  # errors
]


@pytest.mark.parametrize("text", VIEWS)
def test_the_double_makes_the_views_that_cupy_makes(text):
    """Over memory that is not there, which no view ever touches."""

    def described(xp, x):
        try:
            view = eval(text, {"x": x, "xp": xp, "np": np, "checked_key": checked_key})
        except (IndexError, ValueError) as error:
            return isinstance(error, IndexError)
        steps = [step for step, length in zip(view.strides, view.shape, strict=True) if length > 1]
        place = (steps, view.data.ptr - x.data.ptr, view.flags.c_contiguous) if view.size else None
        return view.shape, view.dtype, view is x or view.base is x, place

    memory = cupy.cuda.UnownedMemory(1 << 20, 96, None, device_id=0)
    real = cupy.ndarray((2, 3, 4), "f4", cupy.cuda.MemoryPointer(memory, 0))
    double = strict_array.ndarray(np.zeros((2, 3, 4), "f4"))
    assert described(cupy_double.make_module(), double) == described(cupy, real)
