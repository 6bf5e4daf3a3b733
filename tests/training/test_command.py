"""minidl train."""

import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import minidl
from minidl.compiler.plan import StagedPlan
from minidl.training.objective import Objective


def test_the_defaults_learn_the_sample(train):
    result = json.loads(train("--json")[1])
    assert result["test_accuracy"] >= 0.97
    assert (result["train_samples"], result["test_samples"]) == (5000, 1000)


def test_flags(train):
    wanted = {"model": "deep", "epochs": 1, "batch_size": 16, "lr": 0.01, "seed": 3, "out": "run"}
    flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in wanted.items())
    _, output, progress = train(f"--data data.npz --json {flags}")
    assert wanted.items() <= json.loads(output).items()
    assert "data data.npz" in progress and "backend numpy" in progress


@pytest.mark.parametrize(("flag", "is_compiled"), [("", True), ("--no-compile", False)])
def test_a_resumed_run_is_compiled_if_it_began_so(train, monkeypatch, flag, is_compiled):
    runs, run = [], StagedPlan.run
    monkeypatch.setattr(StagedPlan, "run", lambda *args: runs.append(1) or run(*args))
    with monkeypatch.context() as patch:
        crash = Mock(side_effect=[minidl.training.Metrics(1.0, 0.5, 12), KeyboardInterrupt])
        patch.setattr(Objective, "measure", crash)
        train(f"--data data.npz --epochs 2 --out run {flag}")
    assert bool(runs) == is_compiled
    runs.clear()
    status, _, notices = train("--resume --out run")
    assert status == 0 and bool(runs) == is_compiled and "bit for bit" not in notices


@pytest.mark.parametrize("test_part", [[], ["x_test"]])
def test_without_test_labels_a_validation_split_is_reported(train, arrays, test_part):
    np.savez("own.npz", **{key: arrays[key] for key in ["x_train", "y_train", *test_part]})
    result = json.loads(train("--data own.npz --epochs 1 --json")[1])
    assert result["test_accuracy"] is None and 0 <= result["validation_accuracy"] <= 1
    assert (result["train_samples"], result["validation_samples"]) == (30, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "1 or more"),
        ("--data missing", "no data at 'missing'"),
        ("--data data.npz --validation 2", "between 0 and 1"),
        ("--data data.npz --batch-size 1 --model deep", "larger batch"),
        ("--data data.npz --batch-size 4 --lr 1e30 --out new/run", "NaN"),
        ("--data data.npz --out data.npz", "is a file"),
        ("--resume", "nothing to resume"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_litter(train, flags, message):
    status, output, error = train(flags)
    assert status in (1, 2) and not output and message in error
    assert [path.name for path in Path().iterdir()] == ["data.npz"]
