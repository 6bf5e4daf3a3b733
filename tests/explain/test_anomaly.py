import numpy as np
import pytest

import minidl
import minidl.nn.functional as F
from minidl import nn
from minidl.explain import detect_anomaly


def test_names_the_first_op_and_its_line(backend):
    x = minidl.tensor([1.0, -1.0, -2.0])
    with pytest.raises(RuntimeError) as caught, detect_anomaly():
        y = (x * 2).log()
        y.exp()
    headline, line, operand = str(caught.value).splitlines()
    assert headline == "Log made NaN in the forward pass: 2 of 3 elements, the first at index (1,)"
    assert "test_anomaly.py:" in line and line.endswith("y = (x * 2).log()")
    assert operand == "  input 0: shape (3,), from -4 to 2"


def test_backward_names_the_forward_line(backend):
    x = minidl.tensor([1.0, 0.0], requires_grad=True)
    with pytest.raises(RuntimeError) as caught, detect_anomaly():
        root = (x * x).sqrt()
        root.sum().backward()
    assert str(caught.value).startswith("Sqrt made infinity in the backward pass")
    assert "root = (x * x).sqrt()" in str(caught.value)
    assert x.grad is None


def test_backward_alone_names_the_op():
    root = minidl.tensor(0.0, requires_grad=True).sqrt()
    with pytest.raises(RuntimeError, match=r"Sqrt made.*\n.*ran outside"), detect_anomaly():
        root.backward()


def test_a_bad_weight_is_not_blamed_on_the_op():
    layer = nn.Linear(2, 2)
    layer.weight.data[0, 0] = np.nan
    with pytest.raises(RuntimeError, match="Linear passed on NaN") as caught, detect_anomaly():
        layer(minidl.ones(1, 2))
    assert "input 1 was not finite to begin with" in str(caught.value)


def test_infinity_can_be_allowed():
    x = minidl.tensor([1.0, 0.0])
    with pytest.raises(RuntimeError, match="Log made infinity"), detect_anomaly():
        x.log()
    with detect_anomaly(allow_infinity=True):
        assert F.softmax(x.log()).tolist() == [1, 0]
        with pytest.raises(RuntimeError, match="Multiply made NaN"):
            x.log() * 0


def test_a_sound_step_is_left_alone_and_the_checks_end_with_the_block(backend):
    model = nn.Sequential(nn.Conv2D(1, 2, 3), nn.MaxPool2D(3, padding=1), nn.Flatten())
    with detect_anomaly():
        F.cross_entropy(model(minidl.randn(2, 1, 6, 6)), [0, 1]).backward()
    assert model[0].weight.grad.numpy().any()
    assert np.isnan((minidl.tensor(np.nan) + 1).item())
