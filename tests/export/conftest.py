import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.export import to_onnx
from minidl.export.probing import named_outputs


class Function(nn.Module):
    def __init__(self, function):
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def as_module(model):
    return model if isinstance(model, nn.Module) else Function(model)


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.fixture
def path(tmp_path, onnx):
    return tmp_path / "model.onnx"


@pytest.fixture
def export(path):
    """Exports a Module or a function to `path`."""
    return lambda model, example, **options: to_onnx(as_module(model), example, path, **options)


@pytest.fixture
def session():
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return lambda path: runtime.InferenceSession(path, options, ["CPUExecutionProvider"])


@pytest.fixture
def check(export, path, onnx, session, rng):
    """Exports, compares with ONNX Runtime at other batch sizes, and returns the kinds of node."""

    def draw(shape, dtype):
        if np.dtype(dtype).kind == "f":
            return rng.standard_normal(shape).astype(dtype)
        limits = np.iinfo(dtype)
        return rng.integers(max(limits.min, -(2**40)), min(limits.max, 2**40), shape, dtype)

    def check(model, shape, dtype="float32", batches=(1, 4, 11)):
        model = as_module(model)
        export(model, draw(shape, dtype))
        onnx.checker.check_model(path, full_check=True)
        runner = session(path)
        for batch in batches:
            x = draw((batch, *shape[1:]), dtype)
            with minidl.no_grad():
                ours = dict(named_outputs(model.eval()(minidl.tensor(x))))
            theirs = runner.run(list(ours), {"input": x.astype("f") if x.dtype.kind == "f" else x})
            for actual, expected in zip(theirs, ours.values(), strict=True):
                if expected.dtype.kind == "f":
                    wanted = expected.numpy().astype("float32")
                    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
                else:
                    np.testing.assert_array_equal(actual, expected.numpy(), strict=True)
        return [node.op_type for node in onnx.load(path).graph.node]

    return check
