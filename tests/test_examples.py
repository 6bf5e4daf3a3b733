"""The example scripts, run as a user runs them, on the built-in sample."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import minidl

EXAMPLES = Path(__file__).parents[1] / "examples"
SCRIPTS = ["mnist_cnn", "lenet5", "autoencoder", "resnet", "saliency", "gradient_penalty"]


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


@pytest.mark.parametrize(("script", "least"), [("mnist_cnn", 93), ("lenet5", 80), ("resnet", 70)])
def test_a_classifier_learns(run, script, least):
    assert percentages(run(script))[-1] > least


def test_the_autoencoder_removes_noise(run, tmp_path):
    pytest.importorskip("matplotlib")
    noisy, denoised = map(float, re.findall(r"error ([\d.]+)", run("autoencoder")))
    assert denoised < noisy / 3
    assert (tmp_path / "denoised.png").read_bytes().startswith(b"\x89PNG")


def test_the_attack_fools_the_model(run, tmp_path):
    pytest.importorskip("matplotlib")
    *_, clean, attacked = percentages(run("saliency"))
    assert clean > 90 and attacked < clean - 10
    assert (tmp_path / "saliency.png").read_bytes().startswith(b"\x89PNG")


def test_the_gradient_penalty_blunts_the_attack(run):
    plain, plain_attacked, penalised, penalised_attacked = percentages(run("gradient_penalty"))
    assert penalised > 80 and penalised - penalised_attacked < plain - plain_attacked


def test_a_wrong_path_is_a_message(run, capsys):
    with pytest.raises(SystemExit):
        run("lenet5", "--data", "nowhere")
    assert "no data at 'nowhere'" in capsys.readouterr().err
