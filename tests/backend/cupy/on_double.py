"""A pytest plugin that runs the suite with MINIDL_BACKEND=cupy, but on the double.

Use it with `python -m pytest -p tests.backend.cupy.on_double`. Child processes get the double too.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent

STAND_IN = """
import sys
from tests.backend.cupy.cupy_double import make_module
sys.modules["cupy"] = make_module()
"""


def pytest_load_initial_conftests(early_config):
    folder, patch = tempfile.mkdtemp(), pytest.MonkeyPatch()
    early_config.add_cleanup(lambda: shutil.rmtree(folder))
    early_config.add_cleanup(patch.undo)
    Path(folder, "cupy.py").write_text(STAND_IN)
    patch.setattr(sys, "path", [folder, *sys.path])
    patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{HERE.parents[2]}", prepend=os.pathsep)
    patch.setenv("MINIDL_BACKEND", "cupy")


def pytest_ignore_collect(collection_path):
    """The tests in this folder would take the double for the real CuPy."""
    return collection_path == HERE or None
