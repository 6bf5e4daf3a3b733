"""Each test runs in an empty folder that holds a tiny data set, data.npz."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from minidl.cli import main


@pytest.fixture(autouse=True)
def arrays(tmp_path, monkeypatch):
    """Arithmetic, not a random generator, makes the data: the version-1 run was trained on it."""
    monkeypatch.chdir(tmp_path)
    labels = np.arange(45) % 3
    images = (np.arange(45 * 16).reshape(45, 4, 4) ** 2 % 97).astype(np.uint8)
    images[np.arange(45), labels] += 150
    parts = dict(x_train=images[:33], y_train=labels[:33], x_test=images[33:], y_test=labels[33:])  # noqa: C408
    np.savez("data.npz", **parts)
    return parts


@pytest.fixture
def train(capsys):
    """Runs `minidl train` in this process, and returns (status, stdout, stderr)."""

    def run(flags):
        try:
            status = main(["train", "--backend", "numpy", *flags.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def python():
    """Runs Python in a new process, or under mpiexec."""

    def run(*args, ranks=None):
        command = [sys.executable, *map(str, args)]
        if ranks:
            pytest.importorskip("mpi4py")
            path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
            mpiexec = shutil.which("mpiexec", path=path)
            if mpiexec is None:
                pytest.skip("needs mpiexec: pip install mpich")
            command = [mpiexec, "-n", str(ranks), *command]
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120
        )

    return run


@pytest.fixture
def job(python):
    """Runs job.py."""
    return lambda *args, **options: python(Path(__file__).with_name("job.py"), *args, **options)
