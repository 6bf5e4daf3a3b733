"""fit beyond classification: other losses, metrics and samples, callbacks and schedules."""

import csv
import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.training import Callback, CSVLogger, EarlyStopping, TensorBoard, evaluate, fit, predict

X = np.linspace(-1, 1, 40, dtype="f4").reshape(20, 2)
LABELS = (X[:, 0] > 0).astype(int)
DATA = Dataset(X, LABELS)


class Function(nn.Module):
    def __init__(self, function):
        self.function, self.linear = function, nn.Linear(2, 2)

    def forward(self, *inputs):
        return self.function(self.linear, *inputs)


def test_metrics_are_means_over_samples_whatever_the_batches():
    model, metrics = (
        nn.Linear(2, 2),
        {"first": lambda y, _: y[:, 0].mean(), "n": lambda y, _: len(y)},
    )
    history = fit(model, DATA, batch_size=8, metrics=metrics, validation=DATA)
    found = evaluate(model, DATA, batch_size=3, metrics=metrics)
    assert history[0]["n"] == (8 * 8 + 8 * 8 + 4 * 4) / 20 and history[0]["lr"] == 0.001
    expected = pytest.approx(predict(model, DATA)[:, 0].mean())
    assert history[0]["validation_first"] == expected and found["first"] == expected


def test_default_metrics():
    scores = np.array([[2, -1], [-3, -1]], "f4")
    ones = Dataset(scores, np.array([[1, 1], [0, 0]], "f4"))
    assert evaluate(nn.Identity(), ones, F.binary_cross_entropy_with_logits).metrics == {
        "binary_accuracy": 0.75
    }
    assert evaluate(nn.Identity(), ones, F.mse_loss).metrics == {"mae": 7 / 4}


@pytest.mark.parametrize("ignored", [255, -100, 0])
def test_ignored_pixels_do_not_count(ignored):
    masks = np.ones((4, 2, 2), int)
    masks[:, 0] = ignored
    scores = np.zeros((4, 2, 2, 2), "f4") + np.float32([0, 1])[:, None, None]
    loss = functools.partial(F.cross_entropy, ignore_index=ignored)
    assert evaluate(nn.Identity(), list(zip(scores, masks, strict=True)), loss).accuracy == 1


@pytest.mark.parametrize("pack", [lambda a, b: (a, b), lambda a, b: {"scores": a, "other": b}])
def test_several_outputs(pack):
    model = Function(lambda linear, x: pack(linear(x), x * 2))
    first, second = (0, 1) if isinstance(pack(0, 0), tuple) else ("scores", "other")
    history = fit(model, DATA, loss=lambda y, t: F.cross_entropy(y[first], t), validation=DATA)
    outputs = predict(model, DATA, batch_size=7)
    assert history[0]["validation_accuracy"] == (outputs[first].argmax(1) == LABELS).mean()
    assert (outputs[second] == X * 2).all()
    with pytest.raises(TypeError, match="several outputs"):
        fit(model, DATA)


@pytest.mark.parametrize(
    ("sample", "unpack"),
    [
        (lambda x, y: (x, -x, y), lambda batch: batch),
        (lambda x, y: ((x, -x), y), lambda batch: (*batch[0], batch[1])),
        (lambda x, y: {"a": x, "b": -x.astype("f8"), "y": y}, dict.values),
    ],
)
def test_a_step_with_several_inputs(sample, unpack):
    def step(model, batch):
        a, b, y = unpack(batch)
        scores = model(a, b)
        return F.cross_entropy(scores, y), scores, y

    model, data = Function(lambda linear, a, b: linear(a - b)), list(map(sample, X, LABELS))
    history = fit(model, data, optim.SGD(model.parameters(), 1), epochs=20, step=step)
    assert history[-1]["accuracy"] == evaluate(model, data, step=step).accuracy == 1


def test_a_step_on_unlabelled_data_may_report_more():
    def step(model, batch):
        return {"loss": F.mse_loss(model(batch[0]), batch[0]), "size": abs(batch[0]).mean()}

    model, bare = nn.Linear(2, 2), Dataset(X)
    last = fit(
        model, bare, optim.SGD(model.parameters(), 0.5), epochs=50, step=step, validation=bare
    )[-1]
    assert last["validation_loss"] < 1e-3 and last["size"] == pytest.approx(abs(X).mean())


def test_metrics_beside_a_step_that_returns_only_its_loss():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    model = nn.Linear(2, 2)
    found = evaluate(model, DATA, step=step, metrics={"mean": lambda y, _: y.mean()})
    assert found["mean"] == pytest.approx(predict(model, DATA).mean())


def test_a_frozen_layer_in_inference_mode_stays_so():
    norm = nn.BatchNorm1D(1).eval()
    norm.weight.requires_grad = norm.bias.requires_grad = False
    fit(nn.Sequential(norm, nn.Linear(1, 2)), Dataset(np.array([[9.0], [11.0]]), [0, 1]))
    assert norm.running_mean.item() == 0


def test_schedules_in_a_list_and_for_each_batch():
    model = nn.Linear(2, 2)
    sgd = optim.SGD(model.parameters(), 1.0)
    both = [optim.ExponentialLR(sgd, 0.5), optim.StepLR(sgd, 2, 0.25)]
    options = {"schedule": both, "schedule_interval": "batch", "step_losses": True}
    history = fit(model, DATA, sgd, epochs=2, batch_size=10, **options)
    assert [entry["lr"] for entry in history] == [0.5, 0.5**3 * 0.25]
    assert np.mean(history[1]["step_losses"]) == pytest.approx(history[1]["loss"])


class Scripted(Callback):
    """Adds a figure to each entry, and counts steps."""

    def __init__(self, values=(5, 3, 4, 3, 9, 1), stop_at=None, fail_at=None):
        self.values, self.stop_at, self.fail_at, self.steps, self.weights = (
            values,
            stop_at,
            fail_at,
            0,
            [],
        )

    def on_batch_end(self, trainer):
        self.steps += 1
        assert self.steps == trainer.steps != self.fail_at and trainer.loss > 0
        if self.steps == self.stop_at:
            trainer.stop()

    def on_epoch_end(self, trainer, entry):
        entry["=error"] = float(self.values[entry["epoch"] - 1])
        self.weights.append(trainer.validated_model.weight.tolist())

    def state_dict(self):
        return {"steps": self.steps, "weights": self.weights}

    def load_state_dict(self, saved):
        vars(self).update(saved)


def run(*callbacks, model=None, epochs=6):
    minidl.manual_seed(0)
    model = model or nn.Linear(2, 2)
    options = {"batch_size": 10, "out": "run", "resume": True}
    return fit(model, DATA, epochs=epochs, callbacks=callbacks, **options), model.weight.tolist()


def test_early_stopping_keeps_the_best_weights_across_a_crash():
    with pytest.raises(AssertionError):
        run(Scripted(fail_at=8), EarlyStopping("=error", 3), CSVLogger("logs/history.csv"))
    for _ in range(2):  # the second time, the run has already stopped
        script, stopping = Scripted(), EarlyStopping("=error", 3)
        history, weights = run(script, stopping, CSVLogger("logs/history.csv"))
        assert (len(history), stopping.best_epoch, weights) == (5, 2, script.weights[1])
        assert minidl.load("run/model.safetensors")["weight"].tolist() == weights
    rows = list(csv.DictReader(Path("logs/history.csv").read_text().splitlines()))
    assert [(row["epoch"], float(row["'=error"])) for row in rows] == list(
        zip("12345", [5, 3, 4, 3, 9], strict=True)
    )
    assert len(run(Scripted())[0]) == 6


def test_a_stop_within_an_epoch_ends_it():
    script = Scripted(stop_at=3)
    assert (len(run(script)[0]), script.steps) == (2, 3)


def test_the_average_is_validated_and_is_the_result():
    model, script = nn.Linear(2, 2), Scripted()
    ema = optim.EMA(model, 0.9)
    assert run(ema, script, model=model)[1] == ema.model.weight.tolist() == script.weights[-1]
    assert minidl.load("run/checkpoint.safetensors")["model.weight"].tolist() != script.weights[-1]


def test_tensorboard_gets_each_step_once():
    pytest.importorskip("tensorboardX")
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    with pytest.raises(AssertionError):
        run(TensorBoard("board", every=1), Scripted(fail_at=6), epochs=4)
    history, _ = run(TensorBoard("board", every=1), Scripted(), epochs=4)
    events = reading.EventAccumulator("board").Reload()
    assert [event.step for event in events.Scalars("step/loss")] == list(range(1, 9))
    assert [x.value for x in events.Scalars("loss")] == pytest.approx([e["loss"] for e in history])


def test_a_notebook_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("minidl.training.progress.is_notebook", lambda: True)
    fit(nn.Linear(2, 2), DATA)
    assert "%|" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("fit(model, X, LABELS)", r"Dataset\(x, y\)"),
        ("fit(model, DataLoader(DATA, 4), batch_size=8)", "batch_size is 8"),
        ("fit(model, DATA, metrics=['accuracy'])", "dict of functions"),
        ("fit(model, DATA, metrics={'loss': len})", "cannot be called 'loss'"),
        ("fit(model, DATA, metrics={'each': lambda y, t: y})", "one mean for the batch"),
        ("fit(model, DATA, loss=F.nll_loss, step=len)", "either step or loss"),
        ("fit(model, [(x, x, 0) for x in X])", "pass step="),
        ("fit(model, DATA, callbacks=[print])", "on_epoch"),
        ("fit(model, DATA, callbacks=[EarlyStopping()])", "Pass validation="),
        ("EarlyStopping('wobble')", "mode"),
        ("fit(nn.Linear(2, 1), Dataset(X, X[:, :1]))", "loss=F.mse_loss"),
        ("fit(model, Dataset(X, (X > 0).astype(int)))", "binary_cross_entropy_with_logits"),
    ],
)
def test_a_mistake_is_answered_with_its_fix(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        eval(call, globals() | {"model": nn.Linear(2, 2), "DataLoader": DataLoader})


WITHOUT_THREADS = """import sys, threading

def refuse(_):
    raise RuntimeError("can't start new thread")

threading.Thread.start, sys.modules["safetensors"] = refuse, None
import minidl
from minidl import nn

minidl.manual_seed(0)
minidl.set_num_threads(2)
data = minidl.data.load("sample")[1]
model = nn.Sequential(nn.Conv2D(1, 16, 5), nn.MaxPool2D(4), nn.Flatten(), nn.Linear(576, 10))
minidl.fit(model, data, minidl.optim.Adam(model.parameters(), 0.01), epochs=2)
assert minidl.evaluate(model, data).accuracy > 0.8
assert list(minidl.data.lazy.read_ahead(str, [1, 2, 3])) == ["1", "2", "3"]
"""


@pytest.mark.parametrize("name", sorted({"numpy", "numba"} & set(minidl.available_backends())))
def test_fit_needs_neither_threads_nor_safetensors(name):
    environment = {**os.environ, "MINIDL_BACKEND": name}
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THREADS], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
