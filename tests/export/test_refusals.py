"""What a file could not repeat is refused by name, and nothing is written."""

import numpy as np
import pytest

import minidl
from minidl import nn
from minidl.core import ops
from minidl.core.ops import elementwise
from minidl.export import ExportError, to_onnx
from minidl.export.rules import RULES


class Square(minidl.Op):
    def forward(self, x):
        return x * x


class CappedReLU(elementwise.ReLU):
    def forward(self, x):
        return x.clip(0, 6)


def assigns(x):
    y = minidl.zeros(x.shape)
    y[:, 0] = x.detach()[:, 0]
    return x + y


def updates_without_gradients(x):
    y = x * 2
    with minidl.no_grad():
        view = y[:, :1]
        view *= 3
    return y


def writes_raw(x):
    y = x * 2
    y.data[:, 0] = 7
    return y + 1


def updates_an_alias(x):
    y = skip = x + 1
    y += 1
    return y * skip


REFUSED = [
    (lambda x: x.apply(Square()), r"Square \(test_refusals.py, line \d+\).*no ONNX rule"),
    (lambda x: x.apply(CappedReLU()), "CappedReLU.*no ONNX rule"),
    (lambda x: x / (1 + x.max().item()), "operand of Divide.*freeze"),
    (lambda x: x + np.sin(x.numpy()), "operand of Add.*freeze"),
    (lambda x: minidl.tensor(x.data * 2), "the output.*freeze"),
    (lambda x: x + minidl.randn(3), "operand of Add.*at random"),
    (nn.functional.dropout, "Dropout.*at random"),
    (lambda x: x ** x.mean().item(), "FixedPower.*freeze"),
    (lambda x: x[x > 0], "Index.*freeze"),
    (lambda x: x[:, x.sum(0).argmax()], "Index.*freeze"),
    (lambda x: x / 255 if x.max() > 1 else x, "freeze"),
    (assigns, "operand of Add.*freeze"),
    (updates_without_gradients, "the output.*changed in place"),
    (writes_raw, "operand of Add.*changed in place"),
    (updates_an_alias, "different under no_grad"),
    (lambda x: x.reshape(1, 3), "fails on a batch of 2: Reshape"),
    (lambda x: x.squeeze(), r"Reshape.*squeeze\(\)"),
    (lambda x: minidl.stack([row * 2 for row in x]), "loops over the batch"),
    (lambda x: x / len(x) ** 0.5, "operand of Divide.*follows the batch size"),
    (lambda x: x + minidl.arange(len(x))[:, None], "operand of Add.*row for each sample"),
    (lambda x: x[np.arange(len(x))], "Index.*batch size"),
    (lambda x: x[:64].mean(0), "Index.*further out"),
    (lambda x: x[::8].mean(0), "Index.*further out"),
    (lambda x: minidl.pad(x, len(x)), "Pad.*batch size"),
]


@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_refusal_names_the_cause_and_keeps_the_old_file(export, path, function, message):
    path.write_bytes(b"old")
    with pytest.raises(ExportError, match=message):
        export(function, minidl.zeros(1, 3))
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


def test_what_no_output_needs_is_left_out(export, path, onnx):
    def logs(x):
        x.apply(Square()).sum().item()
        if x.min() < 0:
            raise ValueError("pixels are not negative")
        return x.sqrt()

    export(logs, minidl.ones(1, 3))
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Sqrt", "Identity"]


@pytest.mark.parametrize(
    ("model", "example", "error", "message"),
    [
        (abs, np.ones((1, 2)), TypeError, "expected a Module"),
        (nn.ReLU(), 1.0, ValueError, "must be a batch"),
        (nn.ReLU(), np.ones((0, 2)), ValueError, "not empty"),
        (nn.ReLU(), (1, 28, 28), ValueError, "must be a batch"),
        (nn.ReLU(), (np.ones((1, 2)), np.ones((2, 2))), ValueError, "one N"),
        (nn.Linear(3, 1), np.ones((1, 2)), ValueError, "takes 3 features"),
    ],
)
def test_bad_arguments(path, model, example, error, message):
    with pytest.raises(error, match=message):
        to_onnx(model, example, path)
    assert not path.exists()


def test_an_output_must_be_a_tensor(export):
    with pytest.raises(TypeError, match="must return Tensors"):
        export(lambda x: x.numpy(), minidl.ones(1, 3))


def test_every_op_has_a_rule_unless_only_gradients_use_it():
    def family(parent):
        return {op for child in parent.__subclasses__() for op in [child, *family(child)]}

    ours = {op for op in family(minidl.Op) if op.__module__.startswith(ops.__name__)}
    assert {op.__name__ for op in ours - set(RULES)} == {
        *("ConvWeightGrad", "MaxPoolGrad", "ReLUGrad", "Resample", "ScatterAdd"),
        *("SumPool", "SumPoolGrad", "BatchNormGrad", "CrossEntropyGrad", "RunKernel"),
        *("Elementwise", "Activation", "Dropout"),  # base classes, and what only training uses
    }


def test_a_constant_may_be_filled_in_place(export, path):
    def masked(x):
        mask = minidl.ones(3) * 2
        mask[0] = 0
        return x * mask

    export(masked, minidl.ones(1, 3))
    assert path.exists()
