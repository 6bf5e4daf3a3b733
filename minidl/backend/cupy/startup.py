"""Imports CuPy and tries each thing that it needs, so that a failure can name its cause."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from minidl._support.extras import require

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # CUDA's error numbers
_INSTALL = 'In the minidl folder, run: pip install ".[cuda12]" (for CUDA 13, ".[cuda13]")'


def working_cupy() -> Any:
    """The `cupy` module, if it can compute on this machine. Otherwise a RuntimeError says why."""
    cupy = require("cupy", "cuda12", "the cupy backend")
    _check_device(cupy)
    # CuPy loads its libraries on first use, so only using them shows that they are there.
    _check("NVRTC, CUDA's compiler", lambda: cupy.cuda.nvrtc.getVersion())
    _check("a test kernel", lambda: cupy.ones(2, "float32").sum().item())
    _check("cuBLAS", lambda: cupy.ones((2, 2), "float32") @ cupy.ones((2, 2), "float32"))
    if not isinstance(allocator := cupy.cuda.get_allocator(), _ExplainingAllocator):
        cupy.cuda.set_allocator(_ExplainingAllocator(allocator))
    return cupy


def cuda_version(number: int) -> str:
    """CUDA's 12090 as "12.9"."""
    return f"{number // 1000}.{number % 1000 // 10}"


def _check_device(cupy: Any) -> None:
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        if error.status == _INSUFFICIENT_DRIVER:
            raise RuntimeError(_driver_problem(runtime)) from error
        if error.status != _NO_DEVICE:
            raise RuntimeError(f"the cupy backend could not start CUDA: {error}") from error
        count = 0
    if not count:
        raise RuntimeError(
            "the cupy backend found an NVIDIA driver, but no GPU. "
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )


def _driver_problem(runtime: Any) -> str:
    if not (driver := runtime.driverGetVersion()):
        return "the cupy backend found no NVIDIA driver. It needs an NVIDIA GPU and its driver"
    return (
        f"the NVIDIA driver is too old for the cupy backend: it supports CUDA "
        f"{cuda_version(driver)}, and CuPy uses {cuda_version(runtime.runtimeGetVersion())}. "
        "Update the driver, or install the CuPy for that version of CUDA"
    )


def _check(part: str, attempt: Callable[[], object]) -> None:
    try:
        attempt()
    except Exception as error:  # CuPy's loader, compiler and libraries each raise their own kind
        is_full = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
        fix = "The GPU's memory is full: nvidia-smi shows who holds it" if is_full else _INSTALL
        raise RuntimeError(f"the cupy backend could not run {part} ({error}). {fix}") from error


@dataclass
class _ExplainingAllocator:
    """CuPy's allocator, with advice when it fails. Any array call may run out of memory."""

    allocate: Callable[[int], Any]

    def __call__(self, nbytes: int) -> Any:
        try:
            return self.allocate(nbytes)
        except MemoryError as error:
            # The error keeps its class, because CuPy and its users catch it by that.
            error.args = (
                f"the GPU is out of memory: {nbytes / 2**20:,.1f} MiB more did not fit. Use a "
                "smaller batch or model, evaluate under minidl.no_grad(), and see in nvidia-smi "
                "whether another program holds memory",
            )
            raise
