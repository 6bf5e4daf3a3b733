"""`minidl train --weights`, and the figures that the command reports."""

import csv
import json
import os
import re
import shlex
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl.cli import main
from minidl.training import CSVLogger, load_run

NETS = """
from minidl import nn
from minidl.nn import functional as F

class Net(nn.Module):
    def __init__(self, input_shape, classes):
        self.scores = nn.Linear(8, classes)  # the last layer need not be made last
        self.conv, self.norm = nn.Conv2D(input_shape[0], 2, 3), nn.BatchNorm2D(2)

    def forward(self, x):
        return self.scores(F.adaptive_avg_pool(F.relu(self.norm(self.conv(x))), 2).flatten(1))

class Counted(Net):
    def forward(self, x):
        with open("seen.txt", "a") as file:
            file.write("x" * len(x))
        return F.log_softmax(super().forward(x))

class Doubled(Net):
    def forward(self, x):
        return 2 * super().forward(x)

class Holder(nn.Module):
    def __init__(self, input_shape, classes):
        self.inner = Net(input_shape, classes)

    def forward(self, x):
        return self.inner(x)

class Centring(Net):
    def forward(self, x):
        return super().forward(x - 0.5)
"""
NET = "--data data.npz --model nets.py:Net"


@pytest.fixture(autouse=True)
def nets(arrays, monkeypatch):
    Path("nets.py").write_text(NETS, "utf-8")
    monkeypatch.setattr(sys, "path", list(sys.path))


def save_start(path="start.safetensors", channels=1, classes=7):
    names = {}
    exec(NETS, names)
    minidl.save(state := names["Net"]((channels, 4, 4), classes).state_dict(), path)
    return values(state)


def values(state):
    return {key: x.tolist() for key, x in state.items()}


def weights_of(folder):
    return values(minidl.load(f"{folder}/model.safetensors"))


def result_of(train, flags):
    status, output, said = train(f"{flags} --json")
    assert status == 0, said
    return json.loads(output), said


def save_folders(arrays, root, parts, names="abc"):
    images = pytest.importorskip("PIL.Image")
    for i, (image, label) in enumerate(zip(arrays["x_train"], arrays["y_train"], strict=True)):
        folder = Path(root, parts[i // 3 % len(parts)], names[label])
        folder.mkdir(parents=True, exist_ok=True)
        images.fromarray(image).resize((20 + i, 30)).save(folder / f"{i}.png")


@pytest.mark.parametrize("source", ["first", "first/model.safetensors"])
def test_a_run_never_ends_worse_than_the_run_that_it_starts_from(train, source):
    first, _ = result_of(train, "--data data.npz --model lenet --patience 9 --seed 3 --out first")
    second, said = result_of(train, f"--data data.npz --weights {source} --lr 9 --epochs 2")
    assert (second["model"], second["epoch_kept"]) == ("lenet", 0) and "fresh" not in said
    assert weights_of("runs/1") == weights_of("first")
    assert second["test_accuracy"] == first["test_accuracy"] is not None
    old, new = (load_run(folder).held_out()[0].images for folder in ("first", "runs/1"))
    assert np.array_equal(old, new)  # whatever the seed
    assert "the weights that it began with" in train("--resume")[1]


def test_images_that_the_weights_were_trained_on_do_not_validate_them(train):
    train(f"{NET} --epochs 1 --out first")
    result, said = result_of(train, f"{NET} --weights first --epochs 1")
    assert (result["train_samples"], result["validation_samples"]) == (33, 12)
    assert "test part serves for validation" in said


def test_all_layers_learn_but_batch_norm(train):
    start = save_start()
    result, said = result_of(train, f"{NET} --weights start.safetensors --out run")
    assert "starts fresh" in said and result["epoch_kept"] > 0
    changed = {key for key, x in weights_of("run").items() if x != start[key]}
    assert changed == {"conv.weight", "conv.bias", "scores.weight", "scores.bias"}


@pytest.mark.parametrize(("flip", "views"), [("", 1), ("--flip", 2), ("--flip both", 4)])
def test_frozen_layers_see_each_image_once(train, flip, views):
    start = save_start()
    flags = "--model nets.py:Counted --weights start.safetensors --freeze --no-compile"
    result, _ = result_of(train, f"--data data.npz {flags} --lr 0.1 --out run {flip}")
    assert len(Path("seen.txt").read_text("utf-8")) == 2 + 30 * views + 3 + 12  # 2 probe the model
    changed = {key for key, x in weights_of("run").items() if x != start[key]}
    assert changed == {"scores.weight", "scores.bias"}
    run = load_run("run", "nets.py:Counted")
    whole = minidl.evaluate(run.model, run.held_out()[0], minidl.training.recipe.smoothed_loss)
    assert whole.loss == pytest.approx(run.history[result["epoch_kept"] - 1]["validation_loss"])


@pytest.mark.parametrize("flags", ["--model nets.py:Doubled", "--model nets.py:Net --shift 1"])
def test_features_that_cannot_be_kept_are_computed_again(train, flags):
    save_start()
    _, said = result_of(train, f"--data data.npz {flags} --weights start.safetensors --freeze")
    assert "run in every epoch" in said


@pytest.mark.parametrize(
    "flags",
    [
        "--weights start.safetensors --freeze --flip",
        "--weights start.safetensors --balance",
        "--balance",
    ],
)
def test_a_resume_is_exact(train, monkeypatch, flags):
    def crash(self, trainer):
        if trainer.steps == len(trainer.loader) + 1:
            raise KeyboardInterrupt

    save_start()
    flags = f"{NET} --epochs 3 --batch-size 16 {flags}"
    train(f"{flags} --out unbroken")
    with monkeypatch.context() as patch:
        patch.setattr(CSVLogger, "on_batch_end", crash)
        assert train(f"{flags} --out run")[0] == 130
    Path("start.safetensors").unlink()
    assert train("--resume --out run --model nets.py:Net")[0] == 0
    assert weights_of("run") == weights_of("unbroken")
    rows = list(csv.DictReader(Path("run/history.csv").read_text("utf-8").splitlines()))
    history = load_run("unbroken", "nets.py:Net").history
    assert [float(row["validation_loss"]) for row in rows] == [
        entry["validation_loss"] for entry in history
    ]


def test_other_class_names_get_a_fresh_last_layer(train, arrays):
    save_folders(arrays, "old", [""])
    save_folders(arrays, "new", [""], names="xyz")
    train("--data old --model lenet --epochs 1 --shape 1,8,8 --resize pad --out first")
    result, said = result_of(train, "--data new --weights first --freeze --epochs 1")
    assert "starts fresh" in said and (result["shape"], result["resize"]) == ([1, 8, 8], "pad")


@pytest.mark.parametrize(("model", "mean"), [("Holder", 0.25), ("Centring", 0)])
def test_a_model_of_ones_own_gets_the_preprocessing_of_timms_weights(train, arrays, model, mean):
    save_folders(arrays, "photos", [""])
    Path("hub").mkdir()
    save_start("hub/model.safetensors", channels=3)
    config = {"input_size": [3, 64, 64], "interpolation": "bicubic", "crop_pct": 0.5}
    config |= {"mean": [0.25] * 3, "std": [0.5] * 3}
    described = {"architecture": "net", "pretrained_cfg": config}
    Path("hub/config.json").write_text(json.dumps(described), "utf-8")
    for start, out in [("hub", "run"), ("run", "next")]:
        flags = f"--weights {start} --out {out} --freeze --epochs 1"
        result_of(train, f"--data photos --model nets.py:{model} {flags}")
        run, file = load_run(out, f"nets.py:{model}"), "photos/a/0.png"
        assert run.model[1].mean.flatten().tolist() == [mean] * 3
        options = {"resize": "crop", "interpolation": "bicubic", "crop_fraction": 0.5}
        expected = minidl.data.images.read_image(file, (3, 64, 64), **options)
        assert np.array_equal(run.read_image(file), expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model deep --weights start.safetensors", r"more. Not in the model: "),
        ("--model nets.py:Net --weights deeper.safetensors", "Not in the model: extra.weight"),
        ("--model nets.py:Net --weights wider.safetensors", "another shape: conv.weight"),
        ("--weights nested.safetensors", "more than a model's state_dict"),
        ("--weights model.pt", "save_file(torch.load("),
        ("--weights runs/7", "No such file"),
        ("--weights first", "name it again with --model"),
    ],
)
def test_weights_that_do_not_fit_get_a_short_answer(train, flags, message):
    start = save_start(classes=3)
    save_start("wider.safetensors", channels=2, classes=3)
    minidl.save(start | {"extra.weight": [1.0]}, "deeper.safetensors")
    minidl.save({"model": start}, "nested.safetensors")
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    train(f"{NET} --epochs 1 --out first")
    status, _, said = train(f"--data data.npz {flags}")
    assert status == 1 and message in said and len(said.splitlines()[-1]) < 400
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.peers
def test_the_line_that_converts_a_pytorch_file_works(train):
    torch = pytest.importorskip("torch")
    torch.save({key: torch.tensor(x) for key, x in save_start().items()}, "model.pth")
    line = train(f"{NET} --weights model.pth")[2].split("state_dict: ")[1]
    subprocess.run([sys.executable, *shlex.split(line)[1:]], check=True)
    result_of(train, f"{NET} --weights model.safetensors --epochs 1")


@pytest.mark.parametrize("flags", ["", "--patience 2"])
def test_the_validation_part_judges_and_the_test_part_is_scored_once(train, arrays, capsys, flags):
    save_folders(arrays, "photos", ["train", "train", "val", "test", "test"])
    result, said = result_of(train, f"--data photos --epochs 2 --out run {flags}")
    assert [result[f"{part}_samples"] for part in ("train", "validation", "test")] == [15, 6, 12]
    assert said.count("validation accuracy") == 2 and "test accuracy" not in said
    assert main(["evaluate", "run", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["part"], report["accuracy"]) == ("test", result["test_accuracy"])


def test_a_validation_part_is_never_called_test(train, arrays, capsys):
    save_folders(arrays, "photos", ["train", "val"])
    _, output, said = train("--data photos --epochs 1 --out run")
    assert main(["evaluate", "run"]) == main(["evaluate", "run", "--data", "photos"]) == 0
    assert not re.search(r"\btest\b", output + said + "".join(capsys.readouterr()))
    result, _ = result_of(train, "--resume --out run")
    assert result["test_accuracy"] == result["validation_accuracy"]


def test_a_rare_class_is_held_out_warned_of_and_learnt_with_balance(train, capsys, rng):
    labels = np.repeat([0, 1], [590, 10])
    images = rng.integers(200, size=(600, 4, 4)) + 50 * labels[:, None, None]
    np.savez("rare.npz", x_train=images.astype("uint8"), y_train=labels)
    flags = "--data rare.npz --model lenet --epochs 2"
    assert "never predicts 1" in train(f"{flags} --out plain")[2]
    assert main(["evaluate", "plain"]) == 0 and "--balance" in capsys.readouterr().err
    assert np.bincount(load_run("plain").held_out()[0].labels).tolist() == [59, 1]
    for more in ("--out balanced", "--weights plain --lr 0.003 --epochs 6 --out mended"):
        assert "never predicts 1" not in train(f"{flags} --balance {more}")[2]


@pytest.mark.slow
def test_many_classes_are_evaluated_in_bounded_memory(train, rng, monkeypatch):
    for plot in ("learning_curves", "worst_mistakes"):  # which are slow to trace, and small
        monkeypatch.setattr(f"minidl.explain.plots.{plot}", lambda *_: None)
    images, labels = rng.integers(256, size=(6000, 2, 2), dtype="uint8"), np.arange(6000)
    np.savez("many.npz", x_train=images[:2], y_train=labels[:2], x_test=images, y_test=labels)
    train("--data many.npz --model lenet --epochs 1 --out run")
    tracemalloc.start()
    try:
        assert main(["evaluate", "run"]) == 0
        assert tracemalloc.get_traced_memory()[1] < 6000 * 6000 * 4  # all the probabilities
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(os.name == "nt", reason="no file's name can hold them there")
def test_a_terminal_gets_no_escape_codes(train, arrays, capsys):
    save_folders(arrays, "photos", [""], names=["\x1b[2Jred", "a\rb", "c"])
    status, *texts = train("--data photos --epochs 1 --out run")
    assert status == main(["evaluate", "run"]) == main(["predict", "run", "photos"]) == 0
    assert main(["predict", "run", "\x1b[2J.png"]) == 1
    shown = "".join([*texts, *capsys.readouterr()])
    assert "\\x1b[2Jred" in shown and "\x1b" not in shown and "\r" not in shown
