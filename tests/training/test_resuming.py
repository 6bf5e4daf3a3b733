"""A resume loses nothing, also when the second call of `fit` differs from the first."""

import errno
import functools
import os
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn, optim
from minidl.data import DataLoader, Dataset
from minidl.nn import functional as F
from minidl.training import Callback, CSVLogger, EarlyStopping, evaluate, fit
from minidl.training.checkpoints import Checkpoint

X = np.linspace(-1, 1, 40, dtype="f4").reshape(20, 2)
DATA = Dataset(X, (X[:, 0] > 0).astype(int))


def network(seed=0):
    minidl.manual_seed(seed)
    return nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1D(4), nn.ReLU(), nn.Linear(4, 2))


def run(model, epochs, *callbacks, out="run", **options):
    options |= {"batch_size": 10, "out": out, "resume": True, "callbacks": callbacks}
    fit(model, DATA, epochs=epochs, **options)
    return values(model.state_dict())


def values(state):
    return {key: x.tolist() for key, x in state.items()}


class OwnAverage(Callback):
    def __init__(self, model):
        self.start = model.state_dict()

    def on_train_end(self, trainer):
        trainer.model.load_state_dict(self.start)


@pytest.mark.parametrize("first", [lambda _: [], lambda model: [optim.EMA(model, 0.9)]])
@pytest.mark.parametrize("second", [optim.EMA, OwnAverage, lambda _: Callback()])
def test_other_callbacks_leave_a_finished_runs_weights_alone(first, second):
    model, other = network(), network(seed=1)
    result = run(model, 2, *first(model))
    assert run(other, 2, second(other)) == result == values(minidl.load("run/model.safetensors"))


def test_a_new_average_starts_from_the_restored_model():
    trained, model = run(network(), 2), network(seed=1)
    assert run(model, 3, optim.EMA(model, decay=1))["0.weight"] == trained["0.weight"]


def test_early_stopping_forgets_another_run():
    stopping = EarlyStopping("loss", 9)
    run(network(), 9, stopping, out="other")
    run(network(), 1)
    run(network(), 2, stopping)
    assert stopping.best_epoch == 2


@pytest.mark.parametrize(
    ("before", "change"),
    [
        (lambda model: model[:2].freeze(), lambda trainer: trainer.model.unfreeze()),
        (lambda model: None, lambda trainer: trainer.model[1].freeze()),
        (lambda model: model[1].freeze().eval(), lambda trainer: trainer.model[1].unfreeze()),
        (
            lambda model: model[:2].freeze(),
            lambda trainer: trainer.optimizer.add_param_group(
                {"params": trainer.model[0].unfreeze().parameters(), "lr": 0.1}
            ),
        ),
    ],
)
def test_what_a_callback_freezes_or_unfreezes_stays_so(before, change):
    class AfterOneEpoch(Callback):
        def on_epoch_end(self, trainer, entry):
            if entry["epoch"] == 1:
                change(trainer)

    def sitting(epochs, out):
        before(model := network())
        sgd = optim.SGD(model[1:].parameters(), 0.1)
        return run(model, epochs, AfterOneEpoch(), out=out, optimizer=sgd)

    assert [sitting(epochs, "run") for epochs in (1, 2, 3)][-1] == sitting(3, "unbroken")


def test_the_caller_may_unfreeze_before_resuming():
    model = network()
    model[0].freeze()
    assert run(model, 1)["0.weight"] != run(network(), 2)["0.weight"]


def test_other_validation_data():
    other = DATA.subset(slice(10))
    run(network(), 1, EarlyStopping(), validation=DATA)
    with pytest.raises(ValueError, match=r"validation data was 20 images .* now 10 images"):
        run(network(), 2, EarlyStopping(), validation=other)
    with pytest.warns(UserWarning, match="validation data was 20 images"):
        run(network(), 2, validation=other)


def test_a_lock_file_does_not_keep_a_run_out_where_there_is_no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    run(network(), 1)
    Path("run/.lock").write_text("1\nanother-host\n", "utf-8")
    run(network(), 2)
    assert Checkpoint.read("run/checkpoint.safetensors").position.epoch == 2


BACKENDS = """
import minidl
from minidl.training.checkpoints import Checkpoint

def sitting(out, epochs, **options):
    data = minidl.data.Dataset([[0.0], [1.0]], [0, 1])
    minidl.fit(minidl.nn.Linear(1, 2), data, epochs=epochs, out=out, resume=True, **options)
    environment = Checkpoint.read(f"{out}/checkpoint.safetensors").environment
    print(environment["backend"], environment["compiled"])

with minidl.use_backend("numpy"):
    sitting("old", 1, compile=False)
sitting("new", 1)
sitting("old", 2)
minidl.set_backend("plain")
sitting("new", 2, compile=False)
"""


@pytest.mark.slow
def test_a_run_takes_numba_unless_it_began_otherwise_or_a_backend_is_chosen(python, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.delenv("MINIDL_BACKEND", raising=False)
    found = python("-c", BACKENDS).stdout.splitlines()
    assert found == ["numpy False", "numba True", "numpy False", "plain False"]


@pytest.mark.parametrize(
    ("ignored", "options"),
    [
        (-100, {}),
        (255, {"loss": functools.partial(F.cross_entropy, ignore_index=255)}),
        (0, {"loss": lambda y, labels: F.cross_entropy(y, labels, ignore_index=0)}),
        (-100, {"step": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])}),
    ],
)
def test_a_batch_of_ignored_labels_has_no_weight(ignored, options):
    def outcome(rows):
        minidl.manual_seed(0)
        model, loader = nn.Linear(2, 3), DataLoader(data.subset(rows), 2)
        losses = [entry["loss"] for entry in fit(model, loader, epochs=2, **options)]
        return losses, evaluate(model, loader, **options).loss, model.weight.tolist()

    data = Dataset(X[:6], [ignored, ignored, 1, 2, 2, 1])
    if ignored == 0 and minidl.get_backend().device == "cuda":  # as gpu.md says
        with pytest.raises(RuntimeError, match="the loss became NaN"):
            outcome(slice(6))
        return
    assert outcome(slice(6)) == outcome(slice(2, 6))
    assert np.isnan(outcome(slice(2))[1])


def test_nan_scores_are_not_taken_for_ignored_labels():
    data = Dataset(np.float32([[np.nan, 0], [1, 0]]), [1, 1])
    assert np.isnan(evaluate(nn.Identity(), data, batch_size=1).loss)


def test_training_outlasts_a_locked_history(monkeypatch):
    def locked(_):
        raise PermissionError(errno.EACCES, "cannot write history.csv")

    monkeypatch.setattr("minidl.training.callbacks.atomic_write", locked)
    with pytest.warns(UserWarning, match="history.csv. Training goes on"):
        assert len(fit(network(), DATA, epochs=2, callbacks=[CSVLogger("history.csv")])) == 2
