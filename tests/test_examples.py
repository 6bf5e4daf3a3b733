"""The example scripts, run as a user runs them, on the built-in sample."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import minidl

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = ["mnist_cnn", "lenet5", "autoencoder", "resnet", "saliency", "gradient_penalty"]
SCRIPTS += ["vae", "dcgan", "diffusion", "unet", "finetune"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        options = "--data", "sample", "--epochs", "1", "--backend", minidl.get_backend().name
        monkeypatch.setattr(sys, "argv", [script, *options, *arguments])
        runpy.run_path(str(EXAMPLES / f"{script}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


@pytest.mark.parametrize("script", SCRIPTS)
def test_help(run, script, capsys):
    with pytest.raises(SystemExit) as stop:
        run(script, "--help")
    assert stop.value.code == 0 and "--backend" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("script", "least"), [("mnist_cnn", 93), ("lenet5", 80), ("resnet", 70)])
def test_a_classifier_learns(run, script, least):
    assert percentages(run(script))[-1] > least


@pytest.mark.slow
def test_the_autoencoder_removes_noise(run, tmp_path):
    pytest.importorskip("matplotlib")
    noisy, denoised = map(float, re.findall(r"error ([\d.]+)", run("autoencoder")))
    assert denoised < noisy / 3
    assert (tmp_path / "denoised.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_attack_fools_the_model(run, tmp_path):
    pytest.importorskip("matplotlib")
    *_, clean, attacked = percentages(run("saliency"))
    assert clean > 90 and attacked < clean - 10
    assert (tmp_path / "saliency.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_gradient_penalty_blunts_the_attack(run):
    plain, plain_attacked, penalised, penalised_attacked = percentages(run("gradient_penalty"))
    assert penalised > 80 and penalised - penalised_attacked < plain - plain_attacked


def test_a_wrong_path_is_a_message(run, capsys):
    with pytest.raises(SystemExit):
        run("lenet5", "--data", "nowhere")
    assert "no data at 'nowhere'" in capsys.readouterr().err


@pytest.fixture
def few(tmp_path):
    """A fifth of the sample, for the examples that take longer."""
    pytest.importorskip("matplotlib")
    train, test = minidl.data.load("sample")
    parts = {"train": train.subset(slice(1000)), "test": test.subset(slice(100))}
    arrays = {
        f"{a}_{name}": b for name, x in parts.items() for a, b in [("x", x.images), ("y", x.labels)]
    }
    np.savez(tmp_path / "few.npz", **arrays)
    return "--data", str(tmp_path / "few.npz")


@pytest.mark.parametrize(
    ("script", "figure", "least", "most"),
    [
        ("vae", r"ELBO ([\d.]+)", 100, 260),  # 543 before training
        ("dcgan", r"loss ([\d.]+)", 0, 1.3),  # 1.39 for a discriminator that guesses
        ("diffusion", r"error ([\d.]+)", 0, 0.85),  # 0.96 for a network that answers zero
        ("unet", r"([\d.]+)%", 3, 100),  # 0 for background everywhere
    ],
)
@pytest.mark.slow
def test_a_model_beyond_classifiers_learns_and_draws(
    run, few, tmp_path, script, figure, least, most
):
    assert least < float(re.findall(figure, run(script, *few, "--epochs", "2"))[-1]) < most
    assert (tmp_path / f"{script}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("script", ["diffusion", "unet"])
@pytest.mark.slow
def test_a_killed_example_goes_on_to_the_same_picture(few, tmp_path, script):
    def start(folder):
        options = "--epochs", "2", "--run", tmp_path / folder, "--out", tmp_path / f"{folder}.png"
        command = [sys.executable, EXAMPLES / f"{script}.py", *few, *options]
        return subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
        )

    with start("killed") as process:
        next(line for line in process.stderr if line.startswith("epoch 1/2"))
        process.kill()
    for folder, epochs in [("killed", 1), ("unbroken", 2)]:
        assert start(folder).communicate()[1].count("epoch") == epochs
    assert (tmp_path / "killed.png").read_bytes() == (tmp_path / "unbroken.png").read_bytes()


@pytest.mark.slow
def test_fine_tuning_on_a_folder(run, tmp_path):
    image_module, _ = pytest.importorskip("PIL.Image"), pytest.importorskip("huggingface_hub")
    train, _ = minidl.data.load("sample")
    for i in np.flatnonzero(train.labels < 2)[:160]:
        (folder := tmp_path / "photos" / str(train.labels[i])).mkdir(parents=True, exist_ok=True)
        image_module.fromarray(train.images[i]).save(folder / f"{i}.jpg")
    accuracy = percentages(run("finetune", "--data", "photos"))[-1]
    model = runpy.run_path(str(EXAMPLES / "finetune.py"))["Classifier"](2)
    model.load_state_dict(minidl.load(tmp_path / "finetune.safetensors"))
    held_out = minidl.data.load("photos", shape=(3, 128, 128))[0].split(0.1)[1]
    assert 100 * minidl.evaluate(model, held_out).accuracy == pytest.approx(accuracy, abs=0.1)
    assert accuracy > 80
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")
