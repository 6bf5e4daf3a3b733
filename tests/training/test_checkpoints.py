"""Checkpoints survive interrupts, kills, full disks and mistakes."""

import errno
import json
import multiprocessing
import os
import tarfile
from pathlib import Path

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.nn.serialization import load_with_metadata
from minidl.training import evaluate, fit, load_run
from minidl.training.checkpoints import Checkpoint

FLAGS = "--data data.npz --model lenet --epochs 2 --batch-size 8"
CHECKPOINT = Path("run/checkpoint.safetensors")


def linear_fit(**options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    return fit(model, minidl.data.load("data.npz")[0], out="run", **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "count", "position"),
    [
        ("ctrl-c", 7, (1, 2)),
        ("ctrl-c", 5, (1, 0)),
        ("ctrl-c", 15, (3, 0)),
        ("term", 8, (1, 3)),
        ("kill", 2, (0, 0)),
        ("kill", 8, (1, 0)),
        ("kill-on-epoch", 2, (2, 0)),
        ("kill-write", 6, (1, 0)),
        ("kill-write", 9, (2, 0)),
        ("kill-write", 15, (3, 0)),
    ],
)
def test_resume_is_bit_for_bit(job, event, count, position):
    assert job("run", event, count).returncode != 0
    saved = Checkpoint.read(CHECKPOINT).position
    assert (saved.epoch, saved.batch) == position
    assert len(list(Path("run").glob(".*.tmp"))) == (event == "kill-write")
    assert json.loads(job("run").stdout) == json.loads(job("unbroken").stdout)
    files = {path.name: minidl.load(path) for path in Path("run").iterdir()}
    assert sorted(files) == ["checkpoint.safetensors", "model.safetensors"]
    for key, value in minidl.load("unbroken/model.safetensors").items():
        np.testing.assert_array_equal(files["model.safetensors"][key].numpy(), value.numpy())


def test_full_disk_keeps_the_last_checkpoint(monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    linear_fit()
    before = CHECKPOINT.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*last good checkpoint"):
        linear_fit(epochs=2, resume=True)
    assert CHECKPOINT.read_bytes() == before
    assert len(list(Path("run").iterdir())) == 2


def test_nan_keeps_the_last_checkpoint():
    linear_fit()
    before = CHECKPOINT.read_bytes()
    with pytest.raises(RuntimeError, match=r"NaN or infinite in epoch 2.*last good checkpoint"):
        linear_fit(epochs=2, resume=True, loss=lambda output, _: output.mean() * np.nan)
    assert CHECKPOINT.read_bytes() == before


def test_two_live_runs_cannot_share_a_folder():
    with pytest.raises(FileExistsError, match="another run is training"):
        linear_fit(on_epoch=lambda _: linear_fit(resume=True))


def test_other_threads_warn_and_other_settings_are_refused():
    linear_fit()
    minidl.set_num_threads(minidl.get_num_threads() + 1)
    with pytest.warns(UserWarning, match="bit for bit: threads was"):
        assert len(linear_fit(epochs=2, resume=True)) == 2
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="optimizer was AdamW, and is now SGD"):
        linear_fit(resume=True, optimizer=minidl.optim.SGD(model.parameters(), 0.1))


def test_a_finished_run_is_reported_and_never_overwritten(train):
    first = json.loads(train(f"{FLAGS} --json")[1])
    before = Path("runs/1/checkpoint.safetensors").read_bytes()
    again = json.loads(train("--resume --json")[1])
    assert again == {**first, "data": str(Path("data.npz").resolve())}
    assert "already holds a run" in train(f"{FLAGS} --out runs/1")[2]
    assert "lr was 0.005, and is now 0.1" in train("--resume --lr 0.1")[2]
    assert Path("runs/1/checkpoint.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda content: content[:-9], "not a whole safetensors file"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum does not match"),
        (lambda _: Path("run/model.safetensors").read_bytes(), "not a checkpoint"),
        (lambda content: content.replace(b'version\\": 2', b'version\\": 3'), "newer minidl"),
    ],
)
def test_bad_files_are_named_and_left_alone(train, harm, message):
    train(f"{FLAGS} --out run")
    CHECKPOINT.write_bytes(harmed := harm(CHECKPOINT.read_bytes()))
    status, _, error = train("--out run --resume")
    assert status == 1 and message in error
    assert CHECKPOINT.read_bytes() == harmed


def test_version_1_opens_and_resumes(train):
    """Never write this fixture again. Ctrl-C stopped it in the third of five epochs."""
    Path("run").mkdir()
    with tarfile.open(Path(__file__).parents[1] / "release/version1.tar.xz") as archive:
        for name in ("checkpoint.safetensors", "model.safetensors"):
            Path("run", name).write_bytes(archive.extractfile(name).read())
    document = json.loads(load_with_metadata(CHECKPOINT)[1]["minidl.checkpoint"])
    assert (document["format_version"], document["position"]["batch"]) == (1, 2)
    run = load_run("run")
    assert (run.model_name, run.input_shape, len(run.history)) == ("lenet", (1, 4, 4), 2)
    assert not run.is_finished
    before = evaluate(run.model, run.held_out()[0]).loss
    status, _, said = train("--out run --resume --backend reference")
    assert status == 0 and "bit for bit: backend was numpy, and is now reference" in said
    finished = load_run("run")
    assert finished.is_finished and finished.history[:2] == run.history
    assert evaluate(finished.model, run.held_out()[0]).loss < before


def test_a_change_in_on_epoch_outlives_an_error_in_it():
    def rates(stop, **options):
        model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
        sgd = minidl.optim.SGD(model.parameters(), 0.1)

        def halve(entry):
            sgd.param_groups[0]["lr"] /= 2
            assert entry["epoch"] != stop

        data = minidl.data.load("data.npz")[0]
        return [e["lr"] for e in fit(model, data, sgd, epochs=4, on_epoch=halve, **options)]

    with pytest.raises(AssertionError):
        rates(2, out="run")
    assert rates(2, out="run", resume=True) == rates(None) == [0.1, 0.05, 0.025, 0.0125]


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize(
    "harm", [lambda x: x[:-9], lambda x: x[:20_000] + bytes(12_000) + x[32_000:]]
)
def test_damaged_weights_are_restored_from_the_checkpoint(train, harm, has_checksum):
    train(f"{FLAGS} --out run")
    path, expected = Path("run/model.safetensors"), load_run("run").model.state_dict()
    if not has_checksum:  # as format 1 wrote it
        minidl.save(expected, path)
    path.write_bytes(harm(path.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        used = load_run("run").model.state_dict()
    assert "damaged" in train("--resume --out run")[2]
    for weights in (used, minidl.load(path)):
        assert all((weights[key] == x).all() for key, x in expected.items())


def test_weights_that_their_owner_has_replaced_are_used(train):
    train(f"{FLAGS} --out run")
    doubled = {key: x * 2 for key, x in minidl.load("run/model.safetensors").items()}
    minidl.save(doubled, "run/model.safetensors")
    with pytest.warns(UserWarning, match="differs from the checkpoint"):
        assert load_run("run").model[1].bias.tolist() == doubled["1.bias"].tolist()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_pool_neither_keeps_the_lock_nor_ignores_its_end():
    pools = []
    linear_fit(on_epoch=lambda _: pools.append(multiprocessing.get_context("fork").Pool(1)))
    with pools[0]:
        assert len(linear_fit(epochs=2, resume=True)) == 2
    pools[0].join()
