"""Runs that commit cf04b09 left unfinished resume, and end as they would have ended there.

Never write version2.tar.xz again. It holds two interrupted runs, `run` from the command and `fit`
from Python, and the final weights of the same two runs without the interruption.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from minidl.serialization import load_with_metadata
from numpy.testing import assert_allclose

import minidl
from minidl import nn, optim
from minidl.cli import main
from minidl.training import EarlyStopping, load_run

pytestmark = pytest.mark.filterwarnings("ignore:.*bit for bit")


@pytest.fixture(autouse=True)
def _released_folders(tmp_path, monkeypatch, on_cpu):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(Path(__file__).with_name("version2.tar.xz")) as archive:
        for name in archive.getnames():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_bytes(archive.extractfile(name).read())
    labels = np.arange(45) % 3
    images = (np.arange(45 * 16).reshape(45, 4, 4) ** 2 % 97).astype(np.uint8)
    images[np.arange(45), labels] += 150
    train = {"x_train": images[:33], "y_train": labels[:33]}
    np.savez("data.npz", **train, x_test=images[33:], y_test=labels[33:])


def assert_same_weights(folder, unbroken):
    weights, expected = (minidl.load(f"{name}/model.safetensors") for name in (folder, unbroken))
    assert weights.keys() == expected.keys()
    for name in expected:
        # A bias before BatchNorm has a gradient of pure rounding error, which Adam magnifies.
        is_noise = folder == "fit" and name in ("0.bias", "1.running_mean")
        tolerance = 0.02 if is_noise else 1e-4
        assert_allclose(weights[name].numpy(), expected[name].numpy(), atol=tolerance, err_msg=name)


def test_a_run_of_the_command():
    metadata = load_with_metadata("run/checkpoint.safetensors")[1]
    assert json.loads(metadata["minidl.checkpoint"])["format_version"] == 2
    run = load_run("run")
    assert (run.model_name, len(run.history), run.is_finished) == ("lenet", 2, False)
    assert main(["train", "--resume", "--out", "run", "--data", "data.npz"]) == 0
    assert load_run("run").history[:2] == run.history
    assert_same_weights("run", "unbroken")


def test_a_run_of_fit_with_callbacks():
    layers = nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.ReLU(), nn.Dropout(0.1)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))
    train, test = minidl.data.load("data.npz")
    callbacks = [optim.EMA(model, 0.5), EarlyStopping()]
    options = {"epochs": 4, "batch_size": 8, "validation": test, "callbacks": callbacks}
    assert len(minidl.fit(model, train, out="fit", resume=True, **options)) == 4
    assert_same_weights("fit", "fit-unbroken")
