"""What the file holds, and what exporting leaves alone."""

import json
import subprocess
import sys

import numpy as np
import pytest

import minidl
from minidl import cli, nn
from minidl.export import ExportError
from minidl.training import load_run


class Restless(nn.Module):
    """Changes itself in every way that a forward pass can."""

    def __init__(self, noisy):
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1D(3), nn.Dropout().eval())
        self.calls, self.shapes, self.noisy = minidl.zeros(1), [], noisy

    def forward(self, x):
        self.calls += 1
        self.shapes.append(x.shape)
        self.noise = minidl.rand(3)
        return self.layers(x + self.noise if self.noisy else x)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_alone(export, fails):
    model, example = Restless(fails), minidl.ones(1, 3)

    def state():
        weights = {name: x.tolist() for name, x in model.state_dict().items()}
        modes = [(module.training, module._hooks) for module in model.modules()]
        return weights, modes, list(model.shapes), minidl.get_rng_state(), example.requires_grad

    before = state()
    if fails:
        with pytest.raises(ExportError):
            export(model, example)
    else:
        export(model, example)
    assert state() == before


def test_initializers_are_the_state_dict_in_float32(export, path, onnx):
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.BatchNorm2D(2), nn.Flatten(), nn.Linear(8, 5))
    with minidl.no_grad():
        export(model.astype("float64"), np.zeros((2, 1, 4, 4), "float32"))
    graph = onnx.load(path).graph
    saved = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    for name, x in model.state_dict().items():
        if not name.endswith("num_batches_tracked"):
            np.testing.assert_array_equal(saved[name], x.numpy().astype("float32"), strict=True)
    shapes = [
        [axis.dim_param or axis.dim_value for axis in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    ]
    assert shapes == [["batch", 1, 4, 4], ["batch", 5]]


def test_every_backend_writes_the_same_file(export, path, backend):
    model = nn.Sequential(nn.Conv2D(1, 2, 2), nn.AvgPool2D(2, 2, 1, exclusive=False), nn.Flatten())
    export(model, np.ones((1, 1, 4, 4)))
    content = path.read_bytes()
    with minidl.use_backend(minidl.Backend()):
        export(model.to("cpu"), np.zeros((3, 1, 4, 4)))
    assert path.read_bytes() == content


def test_onnx_is_imported_on_first_use(tmp_path):
    code = """
import sys, minidl.export
assert "onnx" not in sys.modules
sys.modules["onnx"] = None
minidl.export.to_onnx(minidl.nn.ReLU(), minidl.ones(1, 2), "model.onnx")
"""
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert 'pip install ".[onnx]"' in ran.stderr


@pytest.fixture
def run_folder(tmp_path, rng):
    images = rng.integers(256, size=(20, 12, 12), dtype="uint8")
    np.savez(tmp_path / "data.npz", images=images, labels=np.arange(20) % 3)
    options = ["--data", str(tmp_path / "data.npz"), "--epochs", "1", "--backend", "numpy"]
    assert cli.main(["train", "--model", "small", *options, "--out", str(tmp_path / "run")]) == 0
    return tmp_path / "run"


@pytest.mark.peers
def test_command(run_folder, onnx, session):
    assert cli.main(["export", str(run_folder)]) == 0
    runner, x = session(run_folder / "model.onnx"), minidl.rand(5, 1, 12, 12)
    expected = load_run(run_folder).model(x).numpy()
    np.testing.assert_allclose(runner.run(None, {"input": x.numpy()})[0], expected, atol=1e-5)
    metadata = runner.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == ["0", "1", "2"]
    assert metadata["input"] == "float32 (batch, 1, 12, 12), channels first, from 0 to 1"


def test_command_with_out(run_folder, path, capsys):
    assert cli.main(["export", str(run_folder), "--out", str(path)]) == 0
    assert path.exists() and not (run_folder / "model.onnx").exists()
    for out, message in [("model.safetensors", "for weights"), ("no/x.onnx", "cannot write")]:
        assert cli.main(["export", str(run_folder), "--out", str(run_folder / out)]) == 1
        assert message in capsys.readouterr().err
