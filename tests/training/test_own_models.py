"""The commands with a model of the user's own, with ResNet-18, and with unusual classes."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.cli import main
from minidl.training import load_run

NETS = """
from pathlib import Path
from minidl import nn

Path("imported").touch()

class Net(nn.Module):
    def __init__(self, input_shape, classes):
        self.conv, self.scores = nn.Conv2D(input_shape[0], 2, 3), nn.Linear(8, classes)

    def forward(self, x):
        return self.scores(self.conv(x).flatten(1))

class Pair(Net):
    def forward(self, x):
        return super().forward(x), x

def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3))

def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 10))

def needy(width):
    pass
"""


@pytest.fixture(autouse=True)
def nets(arrays, monkeypatch):
    Path("nets.py").write_text(NETS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "nets", raising=False)


@pytest.mark.parametrize("model", ["nets.py:Net", "nets:plain", "nets.py:Pair"])
@pytest.mark.parametrize(
    "command",
    [
        "evaluate run",
        "predict run data.npz",
        "explain run",
        "export run",
        "train --resume --out run",
    ],
)
def test_each_command_asks_for_the_model_again(train, capsys, model, command):
    if command.startswith("export"):
        pytest.importorskip("onnx")
    assert train(f"--data data.npz --epochs 1 --out run --model {model}")[0] == 0
    Path("imported").unlink()
    sys.modules.pop("nets", None)
    assert main(command.split()) == 1 and "--model" in capsys.readouterr().err
    assert not Path("imported").exists()
    assert main([*command.split(), "--model", model]) == 0, capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model missing.py:Net", "no file missing.py"),
        ("--model missing:Net", "no module missing"),
        ("--model nets.py:Other", "defines no Other"),
        ("--model nets.py", "FILE.py:NAME"),
        ("--model nets.py:needy", "'width'"),
        ("--model nets.py:Path", "must make a minidl.nn.Module"),
        ("--model nets.py:wide", "must give scores (N, 3)"),
        ("--freeze", "give --weights"),
        ("--scale 2", "scale must lie"),
    ],
)
def test_mistakes(train, flags, message):
    status, _, error = train(f"--data data.npz {flags}")
    assert status and message in error and not Path("runs").exists()


def test_early_stopping_reports_the_weights_that_it_keeps(train):
    flags = "--data data.npz --model nets.py:Net --epochs 60 --lr 9 --patience 2 --flip --shift 1"
    result = json.loads(train(f"{flags} --json")[1])
    assert result["epochs_trained"] == result["epoch_kept"] + 2 < 60
    run = load_run("runs/1", "nets.py:Net")
    assert run.is_finished and run.held_out_name == "validation"
    loss = minidl.evaluate(run.model, run.held_out()[0], minidl.training.recipe.smoothed_loss).loss
    assert loss == pytest.approx(min(entry["validation_loss"] for entry in run.history))


def test_a_model_that_fails_to_load_leaves_the_random_state(train):
    def broken():
        minidl.nn.Linear(16, 3)
        raise RuntimeError("half built")

    assert train("--data data.npz --epochs 1 --out run --model nets.py:Net")[0] == 0
    state = minidl.get_rng_state()
    with pytest.raises(RuntimeError, match="half built"):
        load_run("run", broken)
    assert minidl.get_rng_state() == state


def test_a_frozen_resnet_trains_only_its_last_layer(train):
    before = minidl.models.resnet18(7).state_dict()
    minidl.save(before, "start.safetensors")
    flags = "--model resnet18 --weights start.safetensors --freeze"
    assert train(f"--data data.npz --epochs 1 --out run {flags}")[0] == 0
    Path("start.safetensors").unlink()
    model = load_run("run").model
    after = model[2].state_dict()
    frozen = [key for key in before if not key.startswith("fc")]
    assert all(np.array_equal(after[key].numpy(), before[key].numpy()) for key in frozen)
    assert model[1].mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert train("--resume --out run")[0] == 0


def test_large_labels_are_names(train, arrays, capsys):
    np.savez("ids.npz", **{k: (x + 1) * 10001 if k[0] == "y" else x for k, x in arrays.items()})
    accuracy = json.loads(train("--data ids.npz --epochs 1 --out run --json")[1])["test_accuracy"]
    assert load_run("run").class_names == ("10001", "20002", "30003")
    assert main(["evaluate", "run", "--data", "ids.npz", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == accuracy


def test_names_that_the_output_cannot_encode(python, monkeypatch, arrays):
    image_module, _ = pytest.importorskip("PIL.Image"), pytest.importorskip("onnx")
    root = Path(os.fsdecode(b"f\xf6lder"))
    for i, image in enumerate(arrays["x_train"][:12]):
        folder = root / ["кот", os.fsdecode(b"caf\xe9")][i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        image_module.fromarray(image).save(folder / os.fsdecode(b"%d\xe9.png" % i))
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    for command in [
        f"train --data {root} --epochs 1 --out run",
        "evaluate run",
        f"predict run {root}",
        f"predict run {root} --out found.csv",
        f"explain run --image {next(folder.iterdir())}",
        "export run",
    ]:
        result = python("-m", "minidl", *command.split())
        assert result.returncode == 0, result.stderr
