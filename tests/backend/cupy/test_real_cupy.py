"""What the real CuPy can confirm without a GPU: the kernels compile, and the double is honest."""

import inspect
import operator
import types

import pytest

from minidl.backend.cupy import CupyBackend, launch
from tests.backend.cupy import cupy_double, host_kernels, strict_array

cupy = pytest.importorskip("cupy")

PROGRAMS = [(file, dtype) for file, dtypes in launch.FILES.items() for dtype in dtypes]


@pytest.mark.parametrize(("file", "dtype"), PROGRAMS)
def test_nvrtc_compiles_every_kernel_without_a_warning(file, dtype):
    nvrtc, source = cupy.cuda.nvrtc, launch.source(file, dtype)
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
