"""fit, evaluate, predict, and the built-in models."""

import io
import sys

import numpy as np
import pytest

import minidl
from minidl import models, nn, optim
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.training import evaluate, fit, predict


@pytest.fixture
def data():
    return minidl.data.load("data.npz")[0]


@pytest.fixture
def model():
    return nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.BatchNorm1D(3))


def test_last_batch_of_one_modes_and_a_line_an_epoch(model, data, capsys):
    model[1].eval()
    history = fit(model, DataLoader(data, 8), epochs=2, validation=data)
    assert history[-1]["validation_loss"] == evaluate(model, data).loss
    assert [module.training for module in model.modules()] == [True, True, False, True]
    output, lines = capsys.readouterr()
    assert not output and [line[:15] for line in lines.splitlines()] == [
        "epoch 1/2: loss",
        "epoch 2/2: loss",
    ]
    fit(model, data, progress=False)
    assert capsys.readouterr() == ("", "")


def test_evaluate_weighs_uneven_batches(model, data):
    scores, metrics = predict(model, data), evaluate(model, DataLoader(data, 10))
    assert metrics.loss == pytest.approx(F.cross_entropy(scores, data.labels).item(), rel=1e-5)
    assert (metrics.accuracy, metrics.samples) == ((scores.argmax(1) == data.labels).mean(), 33)


def test_regression(rng):
    x, model = rng.normal(size=(64, 2)).astype("float32"), nn.Linear(2, 1)
    data, sgd = Dataset(x, x[:, :1] - 2 * x[:, 1:]), optim.SGD(model.parameters(), 0.3)
    assert fit(model, data, sgd, epochs=40, loss=F.mse_loss)[-1]["accuracy"] is None
    np.testing.assert_allclose(model.weight.numpy(), [[1, -2]], atol=1e-3)


def test_unlabelled_data(model, data):
    bare = Dataset(data.images)
    assert predict(model, bare).shape == (33, 3)
    for function in (fit, evaluate, lambda model, bare: fit(model, data, validation=bare)):
        with pytest.raises(ValueError, match="no labels"):
            function(model, bare)


def test_bar_on_a_terminal(model, data, monkeypatch):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 120))
    with io.FileIO(reader) as screen, io.TextIOWrapper(io.FileIO(writer, "w")) as terminal:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", terminal)
            fit(model, data)
        print("END", file=terminal, flush=True)
        shown = b""
        while b"END" not in shown:
            shown += screen.read(4096)
    assert all(word in shown for word in (b"epoch 1/1", b"loss", b"accuracy", b"images/s"))


@pytest.mark.parametrize("name", models.MODELS)
@pytest.mark.parametrize(("shape", "classes"), [((1, 1, 1), 2), ((2, 5, 7), 26), ((3, 64, 48), 3)])
def test_models_adapt(name, shape, classes, rng):
    data = Dataset(rng.integers(256, size=(3, *shape[1:], shape[0]), dtype="uint8"), [0, 1, 1])
    model = models.build(name, shape, classes)
    model[0].adapt(data)
    assert np.isfinite(fit(model, DataLoader(data, 2))[0]["loss"])
    assert predict(model, data).shape == (3, classes)
