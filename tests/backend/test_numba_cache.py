"""Whatever is wrong with Numba's cache or its settings costs only time, and is explained."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import minidl

pytest.importorskip("numba")
pytestmark = pytest.mark.slow  # each compiles afresh

POOL = """
import minidl
y = minidl.nn.functional.max_pool(minidl.arange(16.0).reshape(1, 1, 4, 4), 2)
assert y.flatten().tolist() == [5, 7, 13, 15]
"""


def notices(cache, before="", cwd=None, **variables):
    """The lines on standard error of a process that pools an image on the numba backend."""
    variables |= {"NUMBA_CACHE_DIR": str(cache), "MINIDL_BACKEND": "numba"}
    command = [sys.executable, "-c", before + POOL]
    done = subprocess.run(
        command, env=os.environ | variables, cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


def test_compiling_is_announced_once_and_a_damaged_cache_mends_itself(tmp_path):
    [notice] = notices(tmp_path)
    assert "compiling" in notice
    first, second, *_ = sorted(tmp_path.rglob("*.nbi"))
    first.write_bytes(b"")
    next(second.parent.glob(f"{second.stem}.*.nbc")).write_bytes(b"half a fi")
    assert notices(tmp_path) == [notice]
    assert notices(tmp_path) == []


def test_a_change_to_a_file_of_helpers_compiles_everything_again(tmp_path):
    shutil.copytree(Path(minidl.__file__).parent, tmp_path / "minidl")
    notices(tmp_path / "cache", cwd=tmp_path)
    with (tmp_path / "minidl/backend/numba/lanes.py").open("a") as file:
        file.write("# another release\n")
    [notice] = notices(tmp_path / "cache", cwd=tmp_path)
    assert "compiling" in notice


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
def test_a_full_disk_is_explained(tmp_path):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert ["NUMBA_CACHE_DIR" in line for line in notices(tmp_path, full)] == [False, True]


def test_having_no_folder_for_the_cache_is_explained(tmp_path):
    (tmp_path / "file").touch()
    only_there = "UserProvidedCacheLocator"
    [notice] = notices(tmp_path / "file", NUMBA_CACHE_LOCATOR_CLASSES=only_there)
    assert "NUMBA_CACHE_DIR" in notice


def test_with_the_jit_disabled_numpy_runs_and_says_so(tmp_path):
    train = """
import minidl
x, y = minidl.randn(8, 1, 28, 28), minidl.tensor([0, 1] * 4)
model = minidl.compile(minidl.models.build("small", (1, 28, 28), 10))
minidl.nn.functional.cross_entropy(model(x), y).backward()
minidl.optim.Adam(model.parameters()).step()
"""
    [notice] = notices(tmp_path, train, NUMBA_DISABLE_JIT="1")
    assert "NUMBA_DISABLE_JIT" in notice
