"""Each solution passes and trains the CNN, and each prepared file is reported as not started."""

import re
import runpy
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import minidl
from minidl.course import engine, kernels, learning, network, ops, pictures, training
from minidl.data import Dataset

METHODS = {
    "descend": ["descend"],
    "softsign": ["forward", "backward"],
    "scale": ["forward", "backward"],
    "im2col": ["im2col"],
    "receptive_field": [],
    "col2im": ["col2im"],
    "max_pool": ["max_pool", "max_pool_grad"],
    "backpropagate": ["backpropagate"],
    "matmul": ["forward", "backward"],
    "cross_entropy": ["forward", "backward"],
    "kaiming": ["kaiming_std"],
    "batch_norm": ["forward", "backward"],
    "adam": ["update"],
    "dropout": ["dropout"],
    "shift": ["shift"],
    "residual": ["residual"],
    "network": ["step"],
    "blocked_conv": ["conv"],
    "fold": ["fold"],
}


@pytest.fixture
def few_digits(monkeypatch):
    train, test = minidl.data.load("sample")
    parts = [Dataset(part.images[:n], part.labels[:n]) for part, n in [(train, 600), (test, 200)]]
    monkeypatch.setattr(minidl.data, "load", lambda _: parts)
    monkeypatch.setattr(training, "POINTS", 2)
    return parts


def accuracy_in(output):
    return float(re.search(r"unseen digits: ([\d.]+)%", output)[1])


def pixels_in(svg):
    return sum(path.get("d").count("M") for path in svg.findall(".//{*}path"))


def test_every_exercise_is_tested_here(course):
    for folder in ("exercises", "solutions"):
        assert {path.stem for path in (course / folder).glob("*.py")} == set(METHODS)
    assert list(minidl.course.EXERCISES) == list(METHODS)


@pytest.mark.slow
@pytest.mark.parametrize("name", METHODS)
def test_a_solution_passes_and_trains(name, run, course, few_digits, tmp_path, monkeypatch):
    monkeypatch.setitem(learning.OVERFITTING, "epochs", 4)
    monkeypatch.setattr(minidl.course.exercise, "RANDOM_TRIES", 25)  # the notebooks' tests try all
    status, output = run(name, course / "solutions" / f"{name}.py")
    assert status == 0, output
    assert accuracy_in(output) > (15 if name == "residual" else 65)  # 24 steps are few for it
    assert pixels_in(ElementTree.parse(tmp_path / f"{name}-trained.svg")) > 1000
    is_trained_with = bool(METHODS[name])  # and not only drawn
    assert ("with your code" in output) == is_trained_with
    assert ("with your code" in (tmp_path / f"{name}-trained.svg").read_text()) == is_trained_with
    least = {"descend": 1, "kaiming": 3, "fold": 1}.get(name, 24)  # once a layer, or once a step
    for method in METHODS[name]:
        assert int(re.search(rf"Your {method} ran (\d+) time", output)[1]) >= least


@pytest.mark.parametrize("name", METHODS)
def test_a_prepared_file_is_not_started(name, run):
    status, output = run(name)
    assert status == 1
    assert output.startswith("Not started")
    assert f"{name}.py, line" in output


@pytest.mark.parametrize(
    ("exercise", "name", "old", "new"),
    [
        (learning.DESCEND, "descend", "return w", "return 0 * w"),
        (network.NETWORK, "network", "weight -= self.lr", "weight += self.lr"),
        (kernels.IM2COL, "im2col", "return cols", "return np.zeros_like(cols)"),
        (engine.BACKPROPAGATE, "backpropagate", "{loss: grad}", "{loss: -grad}"),
        (ops.MATMUL, "matmul", "grad @ w.T, x.T @ grad", "0 * x, 0 * w"),
        (ops.CROSS_ENTROPY, "cross_entropy", "(p - one_hot)", "(one_hot - p)"),
        (learning.KAIMING, "kaiming", "math.sqrt(2 / fan_in)", "0.0"),
        (learning.ADAM, "adam", "data -=", "data +="),
        (learning.FOLD, "fold", "return weight *", "return 0 * weight *"),
    ],
)
def test_training_uses_what_the_answer_returns(exercise, name, old, new, edited, few_digits):
    spoilt = runpy.run_path(str(edited(name, old, new)))[exercise.answer_name]
    assert training.Run(training.Parts(**exercise.parts(spoilt)), *few_digits).accuracy < 0.25


@pytest.mark.slow
def test_the_network_overfits_and_both_remedies_help(course, monkeypatch):
    monkeypatch.setattr(training, "POINTS", 5)

    def losses(parts):
        """For each point of the curves, on unseen digits and on those that were trained on."""
        run = training.Run(training.Parts(**parts), *training.sample())
        return np.array([*run.curves.values()])[:, :, 0].T

    unseen, seen = losses(learning.OVERFITTING)
    assert seen[-1] < 0.01 and unseen[-1] > 1.2 * unseen.min()
    for name, exercise in [("dropout", learning.DROPOUT), ("shift", learning.SHIFT)]:
        answer = runpy.run_path(str(course / "solutions" / f"{name}.py"))[name]
        assert losses(exercise.parts(answer))[0, -1] < 0.8 * unseen[-1]


@pytest.mark.slow
def test_the_digit_and_its_network_leave_chance_alone():
    state = minidl.core.rng.get_rng_state()
    first, second = minidl.course.cnn(trained=False), minidl.course.cnn(trained=False)
    assert minidl.core.rng.get_rng_state() == state
    assert first[0].weight.tolist() == second[0].weight.tolist()
    assert not np.shares_memory(first[0].weight.data, second[0].weight.data)
    assert minidl.course.digit().shape == (1, 1, 28, 28)
    assert minidl.course.cnn()(minidl.course.digit()).argmax().item() == 7


def test_a_map_is_drawn_pixel_by_pixel():
    svg = minidl.course.show(**{"a_<b> é": np.array([[0, -1.0, 0], [0.5, 0, np.nan]])}).svg()
    root = ElementTree.fromstring(svg)
    strokes = {
        x.get("d"): (x.get("stroke"), x.get("stroke-opacity")) for x in root.iterfind(".//{*}path")
    }
    assert strokes == {"M1 0h1": (pictures.ORANGE, "1.00"), "M0 1h1": (pictures.BLUE, "0.50")}
    assert svg.isascii() and root.find("{*}text").text == "a <b> é"


@pytest.mark.parametrize("values", [[3, 3, 3], [0.001, 0.002, np.nan], [-5, 2e6, np.inf]])
def test_a_curve_stays_inside_its_chart(values):
    svg = pictures.Picture().chart("loss", "step", range(3), {"line": values}).svg()
    *grid, curve = (
        np.array([point.split(",") for point in line.get("points").split()], float)
        for line in ElementTree.fromstring(svg).iterfind("{*}polyline")
    )
    grid = np.concatenate(grid)
    assert (grid.min(0) <= curve).all() and (curve <= grid.max(0)).all()
    assert np.sign(curve[0, 1] - curve[1, 1]) == np.sign(values[1] - values[0])  # y points down


def test_training_gives_up_on_a_slow_answer(run, course, monkeypatch):
    monkeypatch.setattr(training, "PATIENCE", 0)
    status, output = run("softsign", course / "solutions" / "softsign.py")
    assert status == 0
    assert "too slow to train with: stopped at step 1" in output
    assert "Accuracy" not in output


@pytest.mark.slow
def test_the_command_needs_no_extra_and_prints_what_the_course_shows(course, tmp_path):
    for extra in ("numba", "matplotlib", "PIL", "hypothesis", "pytest", "torch", "onnx"):
        (tmp_path / f"{extra}.py").write_text("raise ImportError")
    # With -c, the current folder comes first on the path, so those files hide the real packages.
    launch = f"import runpy; runpy.run_path({str(course / 'check.py')!r}, run_name='__main__')"
    command = [sys.executable, "-c", launch, "col2im", course / "solutions" / "col2im.py"]
    output = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    readme = (course.parents[1] / "docs" / "course" / "README.md").read_text("utf-8")
    assert output[: output.index("Accuracy")] in readme
    assert accuracy_in(output) == pytest.approx(accuracy_in(readme), abs=2)


def test_the_last_solution_runs_without_minidl(course, tmp_path):
    program = f"""import runpy, sys, numpy as np
sys.modules["minidl"] = None
rng = np.random.default_rng(0)
weights = [rng.normal(size=shape) for shape in [(4, 1, 3, 3), 4, (3, 16), 3]]
model = runpy.run_path({str(course / "solutions" / "network.py")!r})["Network"](weights, 0.1)
images, labels = rng.normal(size=(6, 1, 6, 6)), np.arange(6) % 3
for _ in range(50):
    model.step(images, labels)
assert (model.logits(images).argmax(1) == labels).all()"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_other_digits_can_be_trained_on(run, course, tmp_path, capsys):
    digits = minidl.data.load("sample")[0]
    np.savez(tmp_path / "few.npz", images=digits.images[:500], labels=digits.labels[:500])
    np.savez(tmp_path / "cut.npz", images=digits.images[:50, :20], labels=digits.labels[:50])
    solution = course / "solutions" / "kaiming.py"
    assert "on 450 digits" in run("kaiming", solution, "--data", tmp_path / "few.npz")[1]
    with pytest.raises(SystemExit):
        run("kaiming", solution, "--data", tmp_path / "cut.npz")
    assert "28x28 grey images" in capsys.readouterr().err
