"""The pages' data, arguments and command. test_pages_browser.py checks what is displayed."""

import base64
import html
import json
import re

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.cli import main
from minidl.explain import pages
from minidl.nn import functional as F


def data_of(text):
    return json.loads(re.search(r'id="data">(.*?)</script>', text, re.DOTALL)[1])


def examples_of(page):
    return [
        example for example in data_of(page.html)["examples"].values() if "error" not in example
    ]


def first_example(text):
    data = data_of(text)
    return data["examples"][";".join(s["choices"][s["start"]] for s in data["settings"])]


def array(entry):
    if "base64" in entry:
        return np.frombuffer(base64.b64decode(entry["base64"]), "<f4").reshape(entry["shape"])
    return np.array(entry["values"], float).reshape(entry["shape"])


def rows(entry):
    return array(entry).reshape(entry["shape"][0], -1)


def check_index_map(example):
    """The map must take x to cols, and add dcols up to dx, as the page claims."""
    x, sources = array(example["x"]).ravel(), example["sources"]
    np.testing.assert_array_equal(x[sources], array(example["cols"]).ravel())
    added = np.bincount(sources, array(example["dcols"]).ravel(), len(x)) * example["isReal"]
    np.testing.assert_allclose(added, array(example["dx"]).ravel(), rtol=1e-4)


def test_every_conv_example_shows_true_equations(rng):
    x, bias = rng.integers(-9, 9, (2, 4, 6)), [1, 2, 3]
    examples = examples_of(pages.conv(x, None, bias, kernel_size=(2, 3), padding=(0, 1, 2, 0)))
    assert len(examples) > 100
    for example in examples:
        check_index_map(example)
        w, cols, dy = rows(example["w"]), rows(example["cols"]), rows(example["dy"])
        np.testing.assert_array_equal(w @ cols + np.c_[bias], rows(example["y"]))
        np.testing.assert_array_equal(w.T @ dy, rows(example["dcols"]))
        np.testing.assert_array_equal(dy @ cols.T, rows(example["dw"]))


def test_every_pool_example_shows_true_equations(rng):
    examples = examples_of(
        pages.pool(rng.integers(-4, 0, (2, 4, 5)))
    )  # ties, and all below padding
    assert {example["mode"] for example in examples} == {"max", "average"}
    for example in examples:
        check_index_map(example)
        y = rows(example["y"])
        parts = np.multiply(example["cols"]["values"], example["takesPart"]).reshape(
            2, -1, y.shape[1]
        )
        np.testing.assert_allclose(parts.sum(1).ravel() / example["counts"], y.ravel(), rtol=1e-5)


def test_every_upsample_example_shows_true_equations(rng):
    examples = examples_of(pages.upsample(rng.uniform(1, 2, (2, 3, 4)), scale_factor=(2, 3)))
    assert len(examples) == 12
    for example in examples:
        shares = rows(example["shares"])
        np.testing.assert_allclose(rows(example["x"]) @ shares, rows(example["y"]), rtol=1e-4)
        np.testing.assert_allclose(rows(example["dy"]) @ shares.T, rows(example["dx"]), rtol=1e-4)


def test_a_page_leaves_the_weights_and_the_seed_alone():
    layer, state = nn.Conv2D(2, 3, 2), minidl.get_rng_state()
    with minidl.no_grad():
        example = first_example(pages.conv(None, layer.weight, layer.bias).html)
    np.testing.assert_allclose(array(example["w"]), layer.weight.numpy(), rtol=1e-5)
    assert layer.weight.grad is None
    assert minidl.get_rng_state() == state


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (pages.conv, {"x": np.broadcast_to(0.0, (10**5, 10**5))}, r"up to shape \(1, 4, 8, 8\)"),
        (pages.conv, {"x": [1, 2, 3]}, r"got shape \(3,\)"),
        (pages.conv, {"weight": np.ones((5, 1, 3, 3))}, "weight up to shape"),
        (pages.conv, {"weight": np.ones((2, 2)), "kernel_size": 3}, "the weight's is"),
        (pages.conv, {"x": np.ones((2, 4, 4)), "weight": np.ones((2, 2))}, "channels"),
        (pages.conv, {"padding": 10**9}, "padding up to 5"),
        (pages.conv, {"padding": 0, "dilation": 3}, "no window fits"),
        (pages.pool, {"mode": "median"}, "max"),
        (pages.pool, {"x": np.ones((2, 1, 4, 4))}, "up to shape"),
        (pages.upsample, {"scale_factor": 1e9}, "scale_factor up to 4"),
        (pages.upsample, {"mode": "cubic"}, "mode must be"),
    ],
)
def test_bad_arguments_are_refused(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(**arguments)


def test_a_notebook_gets_the_page_in_a_frame():
    page = pages.upsample()
    assert html.unescape(re.search('srcdoc="([^"]*)"', page._repr_html_())[1]) == page.html


class Residual(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2D(2, 2, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x)


def test_model_page_holds_the_models_numbers_and_leaves_it_as_it_was(rng):
    start = nn.Sequential(nn.Conv2D(3, 2, 3), nn.BatchNorm2D(2), Residual())
    model = nn.Sequential(start, nn.Dropout(), nn.Flatten(), nn.Linear(24, 4))
    image = rng.integers(0, 256, (5, 6, 3), dtype=np.uint8)
    data = data_of(pages.model(model, image, target=2).html)
    assert all(module.training and not module._hooks for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not start[1].running_mean.numpy().any()

    layers = {layer["name"]: layer for layer in data["layers"]}
    assert list(layers) == ["input", "0.0", "0.1", "0.2.conv", "0.2", "2", "3"]
    x = minidl.tensor(image.transpose(2, 0, 1)[None] / 255, "float32", requires_grad=True)
    scores = model.eval()(x)
    scores[0, 2].backward()
    for found, expected in [
        (data["probabilities"], F.softmax(scores, -1)[0]),
        (array(layers["0.0"]["filters"]), start[0].weight),
        (array(layers["0.2"]["values"]), start(x)[0]),
        (array(layers["input"]["gradient"]), x.grad[0]),
        (array(layers["2"]["gradient"]), model[3].weight[2]),
    ]:
        np.testing.assert_allclose(found, expected.numpy(), atol=1e-5)


def test_model_page_follows_channels_last_and_cuts_wide_layers(rng):
    layers = nn.Conv2D(3, 70, 2, data_format="NHWC"), nn.ReLU(), nn.Flatten(), nn.Linear(840, 2)
    data = data_of(pages.model(nn.Sequential(*layers), rng.random((4, 5, 3))).html)
    shapes = [layer["values"]["shape"] for layer in data["layers"]]
    assert shapes == [[3, 4, 5], [64, 3, 4], [64, 3, 4], [512], [2]]


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((1, 300, 300), {}, "1 to 256"),
        ((1, 1, 2, 2), {}, "one image"),
        ((1, 2, 2), {"target": 4}, "from 0 to 3"),
        ((1, 2, 2), {"class_names": ["a"]}, "1 class names for 4"),
    ],
)
def test_bad_model_arguments_are_refused(shape, arguments, message):
    with pytest.raises(ValueError, match=message):
        pages.model(nn.Flatten(), np.ones(shape), **arguments)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("conv --kernel 2,3 --stride 2 --padding same", "stride=2, padding='same', dilation=1"),
        ("pool --mode average --kernel-size 4 --padding 0", "avg_pool(x, kernel_size=4, stride=2"),
        ("upsample --mode bilinear --scale 3 --align-corners", "align_corners=True"),
    ],
)
def test_flags_choose_the_first_setting(line, code, tmp_path):
    assert main(["explain", *line.split(), "--out", str(tmp_path / "page.html")]) == 0
    assert code in first_example((tmp_path / "page.html").read_text("utf-8"))["code"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convolution", "conv, pool, upsample or a run's folder"),
        ("upsample --stride 2", "not --stride"),
        ("pool --kernel 1 --padding 2", "only padding"),
        ("upsample --out missing/page.html", "cannot write"),
        ("upsample --out notes.txt", "is not a page"),
    ],
)
def test_the_command_explains_a_mistake(line, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main(["explain", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.fixture
def run(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    images = rng.integers(0, 256, (20, 28, 28), dtype=np.uint8)
    np.savez("set.npz", x_train=images, y_train=[0, 1] * 10, x_test=images[:2], y_test=[0, 1])
    line = "train --data set.npz --epochs 1 --backend numpy --out run"
    assert main(line.split()) == 0
    return tmp_path / "run"


def test_the_command_explains_a_held_out_image(run, capsys):
    assert main(["explain", "run", "--index", "1", "--target", "0"]) == 0
    data = data_of((run / "explain.html").read_text("utf-8"))
    assert (data["label"], data["target"]) == (1, 0)
    with np.load("set.npz") as saved:
        np.testing.assert_allclose(array(data["layers"][0]["values"])[0] * 255, saved["x_test"][1])
    assert main(["explain", "run", "--index", "2"]) == 1
    assert "from 0 to 1" in capsys.readouterr().err


def test_a_run_without_its_data_asks_for_an_image(run, capsys):
    pillow = pytest.importorskip("PIL.Image")
    (run.parent / "set.npz").unlink()
    assert main(["explain", "run"]) == 1
    assert "--image" in capsys.readouterr().err
    pillow.fromarray(np.eye(40, dtype=np.uint8) * 255).save("mine.png")
    assert main(["explain", "run", "--image", "mine.png"]) == 0
    assert "on mine.png</h1>" in (run / "explain.html").read_text("utf-8")


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_class_activation_maps_sum_all_channels(data_format, rng):
    conv = nn.Conv2D(1, 70, 2, data_format=data_format)
    model = nn.Sequential(conv, nn.Flatten(), nn.Linear(70 * 12, 3))
    image = rng.random((1, 4, 5) if data_format == "NCHW" else (4, 5, 1), dtype=np.float32)
    layers = data_of(pages.model(model, image, target=2).html)["layers"]
    maps = conv(image[None]).numpy()[0]
    grads, axes = model[2].weight.numpy()[2].reshape(maps.shape), data_format[1:].lower()
    expected = {
        "Grad-CAM": np.einsum(f"{axes},c->hw", maps, np.einsum(f"{axes}->c", grads) / 12),
        "HiResCAM": np.einsum(f"{axes},{axes}->hw", maps, grads),
    }
    for name, evidence in expected.items():
        np.testing.assert_allclose(array(layers[1]["cams"][name])[0], evidence.clip(0), atol=1e-6)
    assert layers[2]["cams"] == {}
