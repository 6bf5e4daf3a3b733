"""`minidl evaluate` and `minidl predict`."""

import csv
import io
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import minidl
from minidl import cli
from minidl.explain.scorecard import Scorecard

NAMES = ["=1+1", "cost $5$", "plain"]  # a formula and mathematics, if they were not kept as text


@pytest.fixture
def command(capsys):
    def command(*arguments, status=0):
        capsys.readouterr()
        assert cli.main([*map(str, arguments), "--backend", "numpy"]) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return command


def trained(folder, *arguments):
    backend = minidl.get_backend()
    assert cli.main(["train", "--backend", "numpy", "--out", str(folder), *arguments]) == 0
    minidl.set_backend(backend)
    return folder


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("digits"), "--epochs", "1")


def write_stripes(path, classes, labelled=True):
    """8x8 images whose class is the row that is bright."""
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["label"] * labelled + [f"pixel{i}" for i in range(64)])
        for label in classes:
            image = np.zeros((8, 8), int)
            image[3 * label] = 200
            table.writerow([NAMES[label]] * labelled + image.ravel().tolist())
    return path


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stripes")
    data = write_stripes(folder / "train.csv", [0, 1, 2] * 40)
    return trained(folder / "run", "--data", str(data), "--batch-size", "8", "--epochs", "3")


def test_the_scorecard():
    probabilities = np.array([[0.9, 0.1, 0], [0.4, 0.6, 0], [0.2, 0.8, 0], [0.1, 0.9, 0]])
    card = Scorecard(np.array([0, 0, 1, 0]), probabilities, ("a", "b", "c"))
    assert card.accuracy == 0.5 and card.worst_mistakes(5).tolist() == [3, 1]
    assert card.confusion().tolist() == [[1, 2, 0], [0, 1, 0], [0, 0, 0]]
    figures = [(row["samples"], row["precision"], row["recall"]) for row in card.per_class()]
    assert figures == [(3, 1, 1 / 3), (1, 1 / 3, 1), (0, None, None)]


def test_evaluate_repeats_the_accuracy_of_training(command, digits):
    result = json.loads(command("evaluate", digits, "--json"))
    assert result["accuracy"] == minidl.training.load_run(digits).history[-1]["validation_accuracy"]
    assert result["part"] == "test" and sum(row["samples"] for row in result["classes"]) == 1000


def test_evaluate_draws_three_plots(command, stripes, tmp_path):
    pytest.importorskip("matplotlib")
    assert "validation accuracy 100.00%" in command("evaluate", stripes, "--out", tmp_path / "new")
    pictures = {path.name: path.read_bytes()[:4] for path in (tmp_path / "new").iterdir()}
    assert pictures == dict.fromkeys(["curves.png", "confusion.png", "mistakes.png"], b"\x89PNG")


def test_other_data_is_matched_by_class_name(command, stripes, tmp_path):
    lacking_a_class = write_stripes(tmp_path / "more.csv", [1, 2, 2, 1, 2])
    result = json.loads(command("evaluate", stripes, "--data", lacking_a_class, "--json"))
    assert result["accuracy"] == 1 and [row["samples"] for row in result["classes"]] == [0, 2, 3]


def test_an_unlabelled_csv_gives_a_csv_in_which_names_stay_text(command, stripes, tmp_path):
    source, out = write_stripes(tmp_path / "x.csv", [2, 0, 1], labelled=False), tmp_path / "y.csv"
    rows = list(csv.reader(io.StringIO(command("predict", stripes, source))))
    expected = [["ImageId", "Label"], ["1", "plain"], ["2", "'=1+1"], ["3", "cost $5$"]]
    assert [row[:2] for row in rows] == expected and 0.5 < float(rows[1][2]) <= 1

    command("predict", stripes, source, "--kaggle", "--out", out)
    assert "already exists" in command("predict", stripes, source, "--out", out, status=1)
    assert list(csv.reader(io.StringIO(out.read_text()))) == expected


def test_a_large_digit_and_its_negative_get_the_same_prediction(command, digits, tmp_path):
    images = pytest.importorskip("PIL.Image")
    _, test = minidl.data.load("sample")
    large = np.pad(np.kron(test.images[0], np.ones((9, 9), np.uint8)), [(150, 10), (20, 200)])
    images.fromarray(large).save(tmp_path / "light.png")
    images.fromarray(255 - large).save(tmp_path / "dark.png")
    both = json.loads(command("predict", digits, tmp_path, "--json"))["predictions"]
    assert [entry["class"] for entry in both] == ["7", "7"]
    dark, light = (command("predict", digits, tmp_path / f"{ink}.png") for ink in ("dark", "light"))
    assert "dark.png: 7 (" in dark and dark.replace("dark.png", "light.png") == light
    assert "missing.png" in command("predict", digits, tmp_path / "missing.png", status=1)


def test_mistakes_are_named(command, digits, stripes, tmp_path):
    unlabelled = write_stripes(tmp_path / "x.csv", [0, 1], labelled=False)
    assert "no such folder" in command("evaluate", tmp_path / "nothing", status=1)
    assert "no class labels" in command("evaluate", stripes, "--data", unlabelled, status=1)
    assert "class '0'" in command("evaluate", stripes, "--data", "sample", status=1)
    assert "x.csv" in command("predict", digits, unlabelled, status=1)


@pytest.mark.skipif(os.name == "nt", reason="Windows gives another error for a closed pipe")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_is_no_error(stripes, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)  # as `head` does when it has its lines
    table = stripes.with_name("train.csv")
    arguments = [sys.executable, "-m", "minidl", "predict", stripes, table, "--backend", "numpy"]
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with os.fdopen(writer, "wb") as pipe:
        done = subprocess.run(arguments, stdout=pipe, stderr=subprocess.PIPE, env=environment)
    assert done.returncode == 141 and b"Broken pipe" not in done.stderr, done.stderr
