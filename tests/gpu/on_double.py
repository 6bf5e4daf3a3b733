"""A pytest plugin that runs the whole suite as MINIDL_BACKEND=cupy would, but on the double.

Use it with `python -m pytest -p tests.gpu.on_double`. Child processes stay on the CPU.
"""

import contextlib

import minidl
from tests.gpu import cupy_double


def pytest_configure(config):
    stack = contextlib.ExitStack()
    minidl.set_backend(stack.enter_context(cupy_double.installed()))
    config.add_cleanup(stack.close)
